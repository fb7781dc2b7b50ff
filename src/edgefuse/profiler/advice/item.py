"""One piece of advice, and what each kind is worked out from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from edgefuse.machine import probe
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case
from edgefuse.machine.stored import MachineProfile
from edgefuse.machine.workloads import power_near
from edgefuse.profiler.recording.steps import Site, Step, Tally

LEAST_GAIN = 0.05  # of a step; less would be lost in noise


@dataclass(frozen=True)
class Advice:
    kind: str
    finding: str
    change: str
    seconds_saved: float  # predicted, for each step; negative where memory is bought with time
    speed_up: float
    bytes_saved: float = 0
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evidence:
    step: Step
    profile: MachineProfile
    bench: Bench
    memory_budget: int | None

    def costly(self, wanted: Callable[[Site, Tally], object]) -> Iterator[tuple[Site, Tally]]:
        """The ops on this device whose change could matter."""
        for site, tally in self.step.tallies.items():
            here = site.device.startswith(self.bench.device.type)
            if here and tally.seconds > self.step.seconds / 1000 and wanted(site, tally):
                yield site, tally

    def seconds(self, case: Case) -> float | None:
        """Of one call."""
        (figure,) = probe.figures_for(self.profile, self.bench, case)
        return figure.seconds if figure else None

    def ratio(self, after: Case, before: Case) -> float:
        """Of their times. Infinite if the first cannot run here."""
        new, old = probe.figures_for(self.profile, self.bench, after, before)
        return new.seconds / old.seconds if new and old else math.inf

    def advice(self, kind: str, finding: str, change: str, saved: float, *modules: str) -> list[Advice]:
        """The item, if it is worth giving."""
        if not saved > LEAST_GAIN * self.step.seconds:
            return []
        return [
            Advice(kind, finding, change, saved, self.step.seconds / (self.step.seconds - saved), 0, modules)
        ]


def like_product(rows: int, depth: int, width: int) -> tuple[int, int, int]:
    """As `like_graph`."""
    sides = [min(power_near(side), 1 << 14) for side in (rows, depth, width)]
    while math.prod(sides) > 1 << 28:
        sides[sides.index(max(sides))] //= 2
    return sides[0], sides[1], sides[2]


def like_elements(tally: Tally, bench: Bench) -> int:
    """For each of the three tensors of an addition with this op's working set."""
    return min(power_near(tally.held / tally.calls / 12, 4), 1 << 24, bench.largest // 16)
