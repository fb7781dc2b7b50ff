"""What is kept of one recorded step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.places import Place
from edgefuse.profiler.recording.work import Work


class Site(NamedTuple):
    """Calls that are summed together. They are of like size, so that one roof serves them all."""

    place: Place
    phase: str  # forward, backward or recomputed
    op: str
    dtype: str
    device: str
    size_class: int


@dataclass(slots=True)
class Tally:
    example: Work
    calls: float = 0
    seconds: float = 0
    in_flight: float = (
        0  # a collective's whole duration, of which `seconds` is the part that nothing overlapped
    )
    flops: float = 0
    read: float = 0
    written: float = 0
    held: float = 0

    def add(self, other: "Tally | Work", calls: float, seconds: float, scale: float = 1) -> None:
        self.calls += calls * scale
        self.seconds += seconds * scale
        self.flops += other.flops * scale
        self.read += other.read * scale
        self.written += other.written * scale
        self.held += other.held * scale


@dataclass
class Step:
    tallies: dict[Site, Tally] = field(default_factory=dict)
    wall: float = 0
    own_cost: float = 0  # the recorder's part of the wall time
    importing: float = 0
    page_faults: float = 0
    threads: int = 1
    lifetimes: Lifetimes | None = None

    @property
    def seconds(self) -> float:
        return self.wall - self.own_cost - self.importing


def combined(steps: list[Step], scale: float) -> Step:
    """The sum of the steps, times `scale`."""
    total = Step(
        threads=steps[-1].threads, lifetimes=max(steps[::-1], key=lambda s: len(s.tallies)).lifetimes
    )
    for step in steps:
        for name in ("wall", "own_cost", "importing", "page_faults"):
            setattr(total, name, getattr(total, name) + getattr(step, name) * scale)
        for site, tally in step.tallies.items():
            into = total.tallies.setdefault(site, Tally(tally.example))
            into.add(tally, tally.calls, tally.seconds, scale)
            into.example = tally.example if tally.example.gather else into.example
            into.in_flight += tally.in_flight * scale
    return total
