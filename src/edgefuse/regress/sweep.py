"""Runs a sweep of workloads and sizes into records: of one environment, or of several that take turns."""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgefuse.regress import control
from edgefuse.regress.environment import BUILT_IN, Environment, RegressError, Sampler, Workload
from edgefuse.regress.inside.phases import PASSES
from edgefuse.regress.record import COLD, TIMED_PASSES, Record, Sample

# Enough for the tuner to try one challenger. With more, what it compiles would depend on who won.
_STEPS = 4
_ROUNDS_PER_INTERPRETER = 4  # importing torch takes as long as a round
_FACTS = ("packages", "settings", "sources", "entries")


@dataclass(frozen=True)
class Sweep:
    workloads: tuple[Workload, ...] = BUILT_IN
    sizes: tuple[int, ...] = (32, 64, 128)
    rounds: int = 7
    warm: bool = False
    fork: bool = sys.platform == "linux"
    log: Callable[[str], None] = lambda _: None


@dataclass
class Measurement:
    """One environment's part of a sweep. Its "entries", where it keeps each package, must stay out of its record."""

    sweep: Sweep
    environment: Environment
    sampler: Sampler
    facts: dict[str, dict[str, Any]] = field(default_factory=lambda: {name: {} for name in _FACTS})
    unmeasured: set[str] = field(default_factory=set)
    first_counts: dict[tuple[str, int], dict[str, int]] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def warm_up(self, workload: Workload, size: int) -> None:
        """An untimed run, which learns the facts and brings the libraries' files into memory."""
        found = self.sampler.sample(workload, size, _STEPS, facts=True)
        for name in _FACTS:
            self.facts[name] |= found[name]
        if more := [name for name in found["preload"] if name not in self.sampler.preload]:
            self.sampler.preload += more
            self.sampler.stop()
        self.unmeasured |= set(found["unmeasured"])
        self.first_counts[workload.name, size] = found["counts"]
        tree = self.environment.tree
        for file in found["files"] if tree else ():
            if tree and Path(file).is_relative_to(tree.origin) and not Path(file).is_relative_to(tree.folder):
                raise RegressError(
                    f"{file} was imported from the checkout, not from revision {tree.commit[:10]}; "
                    "commit it, or put its package's folder on PYTHONPATH"
                )

    def _cache_state(self) -> str:
        if self.sweep.warm:
            return "warm, as --warm asked"
        if hits := max(sample.cache_hits for sample in self.samples):
            return f"warm: the workload brought a cache of its own, with up to {hits} hits a run"
        for (workload, size), counts in self.first_counts.items():
            later = [each.counts for each in self.samples if (each.workload, each.size) == (workload, size)]
            for name, count in counts.items():
                if all(each.get(name, 0) < count for each in later):
                    return f"warm: only the first run of {workload} had {count} {name}, so something kept its work"
        return COLD

    @functools.cached_property
    def record(self) -> Record:
        method = {
            "process": "forked after the imports" if self.sweep.fork else "a new interpreter",
            "steps": str(_STEPS),
            "imports": "not timed",
            "phases without a hook": ", ".join(sorted(self.unmeasured - set(PASSES))) or "none",
            TIMED_PASSES: ", ".join(name for name in PASSES if name not in self.unmeasured),
        }
        return Record(
            time=time.time(),
            method=method,
            cache=self._cache_state(),
            hardware=control.hardware(),
            control=control.identity(),
            commit=self.environment.tree.commit if self.environment.tree else None,
            samples=self.samples,
            **{name: self.facts[name] for name in ("packages", "settings", "sources")},
        )


def measure(sweep: Sweep, *environments: Environment) -> list[Measurement]:
    if len({workload.name for workload in sweep.workloads}) < len(sweep.workloads):
        raise RegressError("two workloads have the same name")
    cases = list(itertools.product(sweep.workloads, sweep.sizes))
    with contextlib.ExitStack() as stack:
        fork = sweep.fork and hasattr(os, "fork")
        sides = [
            Measurement(sweep, each, stack.enter_context(Sampler(each, fork, sweep.warm)))
            for each in environments
        ]
        sweep.log("warming up")
        for side, (workload, size) in itertools.product(sides, cases):
            if sweep.warm or size == min(sweep.sizes):
                side.warm_up(workload, size)
        for at in range(sweep.rounds):
            sweep.log(f"round {at + 1} of {sweep.rounds}")
            for side in sides:
                if at and at % _ROUNDS_PER_INTERPRETER == 0:
                    side.sampler.stop()
                side.sampler.start()
            before = control.measure()
            for (workload, size), side in itertools.product(cases, sides[:: -1 if at % 2 else 1]):
                found = side.sampler.sample(workload, size, _STEPS)
                after = control.measure()
                around: dict[str, Any] = {name: (before[name] + after[name]) / 2 for name in after}
                side.samples.append(Sample(workload.name, size, at, **found, **around))
                before = after
    return sides
