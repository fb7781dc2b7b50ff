"""`Advice`, and the `Evidence` that every adviser works from: a recorded step and the machine's measurements."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from edgefuse.machine import probe
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case
from edgefuse.machine.roofs import Roofs
from edgefuse.machine.workloads import power_near
from edgefuse.profiler.recording.steps import Site, Step, Totals

MIN_GAIN_SHARE = 0.05  # of a step; less would be lost in noise


@dataclass(frozen=True)
class Advice:
    """One change to the program, and what it is predicted to gain."""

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
    roofs: Roofs
    bench: Bench
    memory_budget: int | None

    def matters(self, totals: Totals) -> bool:
        return totals.seconds > self.step.seconds / 1000

    def costly(self, wanted: Callable[[Site, Totals], object]) -> Iterator[tuple[Site, Totals]]:
        """The ops on this device whose change could matter."""
        for site, totals in self.step.totals_by_site.items():
            here = site.device.startswith(self.bench.device.type)
            if here and self.matters(totals) and wanted(site, totals):
                yield site, totals

    def seconds(self, case: Case) -> float | None:
        """The measured time of one call, or None if the case cannot run here."""
        (figure,) = probe.figures_for(self.roofs.profile, self.bench, case)
        return figure.seconds if figure else None

    def ratio(self, case_for: Callable[[Any], Case], after: object, before: object) -> float:
        """The time of the case for `after` over that for `before`. It is infinite if either cannot run here."""
        new, old = probe.figures_for(self.roofs.profile, self.bench, case_for(after), case_for(before))
        return new.seconds / old.seconds if new and old else math.inf

    def advice(self, kind: str, finding: str, change: str, saved: float, *modules: str) -> list[Advice]:
        """One piece of advice, or none if it saves too little."""
        if not saved > MIN_GAIN_SHARE * self.step.seconds:
            return []
        speed_up = self.step.seconds / (self.step.seconds - saved)
        return [Advice(kind, finding, change, saved, speed_up, 0, modules)]


def proxy_product(rows: int, depth: int, width: int) -> tuple[int, int, int]:
    """The shape of a product that is quick to measure, and runs at about the same rate as this one."""
    sides = [min(power_near(side), 1 << 14) for side in (rows, depth, width)]
    while math.prod(sides) > 1 << 28:
        sides[sides.index(max(sides))] //= 2
    return sides[0], sides[1], sides[2]


def proxy_elements(totals: Totals, bench: Bench) -> int:
    """The length of the three tensors of an addition that has this op's working set."""
    return min(power_near(totals.working_set / totals.calls / 12, 4), 1 << 24, bench.largest // 16)
