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
from edgefuse.profiler.advice.whole_run import Outcomes, Run, Saving, rounded_outwards
from edgefuse.profiler.recording.steps import Site, Step, Totals
from edgefuse.profiler.recording.work import Kind

MIN_GAIN_SHARE = 0.05  # of a long run; less would be lost in noise


@dataclass(frozen=True)
class Advice:
    """One change to the program, and what it is predicted to gain."""

    kind: str
    finding: str
    change: str
    seconds_saved: float  # predicted, for each step; negative where memory is bought with time
    speed_up: float  # the likeliest, for the whole run as it was profiled
    speed_up_range: tuple[float, float]  # the least and the most to expect of that
    long_run_range: tuple[float, float]  # the same for a run so long that start-up and compiling do not count
    bytes_saved: float = 0
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evidence:
    step: Step
    run: Run
    roofs: Roofs
    bench: Bench
    memory_budget: int | None

    def matters(self, totals: Totals) -> bool:
        return totals.seconds > self.step.seconds / 1000

    def costly(self, wanted: Callable[[Site, Totals], object]) -> Iterator[tuple[Site, Totals]]:
        """The ops on this device whose change could matter."""
        for site, totals in self.step.totals_by_site.items():
            here = site.device.startswith(self.bench.device.type) and totals.example.kind is not Kind.LOADING
            if here and self.matters(totals) and wanted(site, totals):
                yield site, totals

    def seconds(self, case: Case) -> float | None:
        """The measured time of one call, or None if the case cannot run here."""
        (figure,) = probe.figures_for(self.roofs.profile, self.bench, case)
        return figure.seconds if figure else None

    def least_seconds(self, case: Case) -> float:
        """Its best time, or 0 if the case cannot run here."""
        (figure,) = probe.figures_for(self.roofs.profile, self.bench, case)
        return figure.least_seconds if figure else 0

    def ratio(self, case_for: Callable[[Any], Case], after: object, before: object) -> float:
        """The time of the case for `after` over that for `before`. It is infinite if either cannot run here."""
        new, old = probe.figures_for(self.roofs.profile, self.bench, case_for(after), case_for(before))
        return new.seconds / old.seconds if new and old else math.inf

    def advice(self, kind: str, finding: str, change: str, saved: float, *modules: str) -> list[Advice]:
        """One piece of advice, or none if it saves too little."""
        if not saved > 0:
            return []
        return self.advice_for(kind, finding, change, self.outcomes_near(saved), *modules)

    def advice_for(
        self, kind: str, finding: str, change: str, outcomes: Outcomes, *modules: str
    ) -> list[Advice]:
        """The same, for a change with bounds of its own."""
        if not self.run.seconds_saved(outcomes.likely) > MIN_GAIN_SHARE * self.run.steady_seconds:
            return []
        return [self.prediction(kind, finding, change, outcomes, 0, modules)]

    def outcomes_near(self, saved: float) -> Outcomes:
        """Neither the time that a step saves nor the time that it has left is known to better than a third or so."""
        left = max(self.step.seconds - saved, 0)
        worst = saved - min(0.5 * abs(saved), 0.6 * left)
        best = saved + min(0.35 * abs(saved), 0.35 * left)
        return Outcomes(Saving(worst), Saving(saved), Saving(best))

    def prediction(
        self,
        kind: str,
        finding: str,
        change: str,
        outcomes: Outcomes,
        bytes_saved: float,
        modules: tuple[str, ...],
    ) -> Advice:
        run = self.run
        worst, likely, best = outcomes
        return Advice(
            kind,
            finding,
            change,
            seconds_saved=self.step.seconds * run.seconds_saved(likely) / run.steady_seconds,
            speed_up=run.speed_up(likely),
            speed_up_range=rounded_outwards(run.speed_up(worst), run.speed_up(best, True)),
            long_run_range=rounded_outwards(run.long_run_speed_up(worst), run.long_run_speed_up(best, True)),
            bytes_saved=bytes_saved,
            modules=modules,
        )


def proxy_product(rows: int, depth: int, width: int) -> tuple[int, int, int]:
    """The shape of a product that is quick to measure, and runs at about the same rate as this one."""
    sides = [min(power_near(side), 1 << 14) for side in (rows, depth, width)]
    while math.prod(sides) > 1 << 28:
        sides[sides.index(max(sides))] //= 2
    return sides[0], sides[1], sides[2]


def proxy_elements(totals: Totals, bench: Bench) -> int:
    """The length of the three tensors of an addition that has this op's working set."""
    return min(power_near(totals.working_set / totals.calls / 12, 4), 1 << 24, bench.largest // 16)
