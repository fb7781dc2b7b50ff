"""A plan's latency: predicted from its counts, or measured."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefuse.core.units import as_time, count_of
from edgefuse.frozen import calibration, loads
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.stages import Group, StagePlan
from edgefuse.frozen.text import title
from edgefuse.ir.expressions import Expr
from edgefuse.machine.roofs import Roofs

NOISY = (
    "The machine was busy when it was measured, so this may be far off. Run `edgefuse probe` when it is idle."
)


@dataclass(frozen=True)
class StepEstimate:
    """The predicted time of one step of a plan."""

    name: str
    stage: int
    seconds: float  # on the slowest thread of its stage
    by_thread: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class Estimate:
    """The predicted latency of one call of a plan. `seconds` is the sum of the steps' and of `call_seconds`."""

    seconds: float
    low: float  # eight in ten of the calibration's samples fell between this and `high`
    high: float
    threads: int
    call_seconds: float
    steps: tuple[StepEstimate, ...]
    noisy: bool  # whether the machine was busy when it was measured

    def __repr__(self) -> str:
        rows = [(step.seconds, step.name) for step in self.steps] + [
            (self.call_seconds, "the call and its barriers")
        ]
        band = f"{as_time(self.low)} to {as_time(self.high)}"
        head = f"{as_time(self.seconds)} predicted ({band}), on {count_of(self.threads, 'thread')}"
        return "\n".join(
            [
                head,
                *(f"{as_time(seconds):>10} {seconds / self.seconds:4.0%}  {name}" for seconds, name in rows),
                *([NOISY] if self.noisy else []),
            ]
        )


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The measured latency of a plan's calls, in seconds."""

    p50: float
    p99: float
    max: float
    runs: int
    threads: int

    def __repr__(self) -> str:
        times = ", ".join(f"{name} {as_time(getattr(self, name))}" for name in ("p50", "p99", "max"))
        return f"{times}, over {count_of(self.runs, 'run')} on {count_of(self.threads, 'thread')}"


def estimate(run: FullRun, offered: int) -> Estimate:
    threads = run.threads_of(offered)

    def shares(group: Group, step: Expr, roofs: Roofs) -> list[loads.Load]:
        bounds = itertools.pairwise(run.bounds(group, threads))
        return [loads.of_step(run, group, step, range(*each), roofs) for each in bounds]

    return priced(run.stages, threads, shares, loads.of_call(run.stages, threads))


def priced(
    stages: StagePlan,
    threads: int,
    shares: Callable[[Group, Expr, Roofs], list[loads.Load]],
    of_call: loads.Load,
) -> Estimate:
    """`shares` gives a step's load on each thread."""
    prices = calibration.prices()
    steps = []
    crowding = max(1, threads / prices.roofs.profile.identity["cores"])

    def seconds(load: loads.Load) -> float:
        return crowding * sum(count * prices.seconds[unit] for unit, count in load.items())

    for at, stage in enumerate(stages.groups):
        times = [
            (step, tuple(map(seconds, shares(group, step, prices.roofs))))
            for group in stage.values()
            for step in group.tiled + group.steps
        ]
        slowest = int(np.sum([each for _, each in times], axis=0).argmax())
        steps += [StepEstimate(title(step), at + 1, each[slowest], each) for step, each in times]
    call = seconds(of_call)
    total = call + sum(step.seconds for step in steps)
    low, high = (total * ratio for ratio in prices.range)
    return Estimate(total, low, high, threads, call, tuple(steps), prices.noisy)


def benchmark(call: Callable[[], object], runs: int, threads: int) -> Benchmark:
    """One run first binds the schedule and touches the arena. Every run after it counts."""
    if type(runs) is not int or runs < 1:
        raise ValueError(f"runs must be a whole number, 1 or more, but is {runs!r}")
    call()
    times = np.empty(runs)
    for at in range(runs):
        started = time.perf_counter()
        call()
        times[at] = time.perf_counter() - started
    p50, p99, most = np.percentile(times, (50, 99, 100), method="higher").tolist()
    return Benchmark(p50, p99, most, runs, threads)
