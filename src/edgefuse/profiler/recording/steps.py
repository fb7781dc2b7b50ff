"""What the recorder keeps of one step: the totals of its ops, by call site."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.work import Kind, Work

_BRIEF_SECONDS = 50e-6  # for which an op runs on the caches that the recorder has left it
_MAX_HIDDEN_SHARE = 0.8


class Site(NamedTuple):
    """The key under which calls are summed. They are of similar size, so that one roof serves them all."""

    scope: Scope
    phase: str  # forward, backward, recomputed, optimiser, loading or evaluation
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
    is_patched: bool = False
    lifetimes: Lifetimes | None = None

    @property
    def seconds(self) -> float:
        return self.wall - self.overhead - self.import_seconds

    @property
    def op_seconds(self) -> float:
        return sum(totals.seconds for totals in self.totals_by_site.values())

    def add(self, other: "Step", scale: float = 1, moved: Callable[[Site], Site] | None = None) -> None:
        """Adds the other's times and counts. `moved` gives each of its sites another name."""
        for name in ("wall", "overhead", "import_seconds", "page_faults"):
            setattr(self, name, getattr(self, name) + getattr(other, name) * scale)
        for site, totals in other.totals_by_site.items():
            into = self.totals_by_site.setdefault(moved(site) if moved else site, Totals(totals.example))
            into.add(totals, totals.calls, totals.seconds, scale)
            into.example = totals.example if totals.example.gather else into.example

    def hide_overhead(self, seconds: float) -> None:
        """Takes more of the recorder's time out: from between the ops, and from the first moments of each."""
        brief = {
            site: min(each.seconds, each.calls * _BRIEF_SECONDS) for site, each in self.totals_by_site.items()
        }
        affected = sum(brief.values()) + max(self.seconds - self.op_seconds, 0)
        share = min(seconds / max(affected, 1e-9), _MAX_HIDDEN_SHARE)
        for site, totals in self.totals_by_site.items():
            totals.seconds -= share * brief[site]
        self.overhead += share * affected

    def add_loading(self, name: str, op: str, seconds: float) -> None:
        """Counts time that a loader took outside any op as an op of its own. It does not change the wall time."""
        if seconds > 0:
            site = Site(Scope(name), "loading", op, "float32", "cpu", 0)
            self.totals_by_site[site] = Totals(Work(Kind.LOADING), 1, seconds)


def combined(steps: list[Step], scale: float) -> Step:
    """The sum of the steps, times `scale`."""
    total = Step(
        threads=steps[-1].threads,
        is_patched=any(step.is_patched for step in steps),
        lifetimes=max(steps[::-1], key=lambda s: len(s.totals_by_site)).lifetimes,
    )
    for step in steps:
        total.add(step, scale)
    return total
