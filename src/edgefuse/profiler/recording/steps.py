"""What the recorder keeps of one step: the totals of its ops, by call site."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.work import Work


class Site(NamedTuple):
    """The key under which calls are summed. They are of similar size, so that one roof serves them all."""

    scope: Scope
    phase: str  # forward, backward or recomputed
    op: str
    dtype: str
    device: str
    size_class: int


@dataclass(slots=True)
class Totals:
    example: Work
    calls: float = 0
    seconds: float = 0
    in_flight: float = 0  # a collective's whole duration; `seconds` is the part that nothing overlapped
    flops: float = 0
    read: float = 0
    written: float = 0
    working_set: float = 0

    def add(self, other: "Totals | Work", calls: float, seconds: float, scale: float = 1) -> None:
        self.calls += calls * scale
        self.seconds += seconds * scale
        self.in_flight += other.in_flight * scale
        self.flops += other.flops * scale
        self.read += other.read * scale
        self.written += other.written * scale
        self.working_set += other.working_set * scale


@dataclass
class Step:
    totals_by_site: dict[Site, Totals] = field(default_factory=dict)
    wall: float = 0
    overhead: float = 0  # the recorder's part of the wall time
    import_seconds: float = 0
    page_faults: float = 0
    threads: int = 1
    lifetimes: Lifetimes | None = None

    @property
    def seconds(self) -> float:
        return self.wall - self.overhead - self.import_seconds

    @property
    def op_seconds(self) -> float:
        return sum(totals.seconds for totals in self.totals_by_site.values())


def combined(steps: list[Step], scale: float) -> Step:
    """The sum of the steps, times `scale`."""
    total = Step(
        threads=steps[-1].threads, lifetimes=max(steps[::-1], key=lambda s: len(s.totals_by_site)).lifetimes
    )
    for step in steps:
        for name in ("wall", "overhead", "import_seconds", "page_faults"):
            setattr(total, name, getattr(total, name) + getattr(step, name) * scale)
        for site, totals in step.totals_by_site.items():
            into = total.totals_by_site.setdefault(site, Totals(totals.example))
            into.add(totals, totals.calls, totals.seconds, scale)
            into.example = totals.example if totals.example.gather else into.example
    return total
