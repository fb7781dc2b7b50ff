"""What the workers agree on after a fault: who trains, with how many rows, over which links, and from which state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


def place_of(numbers: Iterable[int]) -> str:
    """A worker as "2", and a link as "0-2"."""
    return "-".join(map(str, sorted(numbers)))


def numbers_in(place: str) -> list[int]:
    return [int(part) for part in place.split("-") if part]


@dataclass
class Decree:
    """It travels as JSON. Of two, the one with the higher `rank` holds."""

    epoch: int
    members: list[int]  # in rank order
    call: int = 0  # the one to make next
    donor: int = 0  # who has the state for it
    behind: dict[str, int] = field(
        default_factory=dict
    )  # who needs that state, and from which call the results
    shares: dict[str, float] = field(default_factory=dict)  # of workers with fewer rows than the others
    # By place: the fault, and when its probation may end. They are avoided links, relieved workers and outsiders.
    sentences: dict[str, dict[str, Any]] = field(default_factory=dict)
    offences: dict[str, int] = field(default_factory=dict)
    strikes: dict[str, list[int]] = field(
        default_factory=dict
    )  # by fault and place: the calls that it spoilt
    seen: dict[str, dict[str, int]] = field(
        default_factory=dict
    )  # each worker's counters, as far as they were judged
    nan: dict[str, Any] = field(default_factory=dict)  # how far a search for the source of a NaN has come
    events: list[dict[str, Any]] = field(default_factory=list)
    retried: list[dict[str, Any]] = field(default_factory=list)  # events that hold if the call now succeeds
    juniors: list[int] = field(default_factory=list)  # whose scripts have run through calls that they missed
    half: str = (
        ""  # marks the checkpoints, once a larger group, or an equal one with a lower worker, is cut off
    )
    stop: str = ""  # why training cannot go on

    @property
    def rank(self) -> tuple[int, int, int]:
        """Within an epoch, one that lacks a worker was made after that worker fell silent."""
        return self.epoch, -len(self.members), -min(self.members, default=0)

    @property
    def first(self) -> int | None:
        return min(self.members, key=lambda number: (number in self.juniors, number), default=None)

    @property
    def avoided(self) -> list[list[int]]:
        return [numbers_in(place) for place in self.sentences if "-" in place]

    def dealing(self) -> tuple[tuple[int, float], ...]:
        return tuple((number, self.shares.get(str(number), 1.0)) for number in self.members)


def first_hops(origin: int, workers: Iterable[int], avoided: Iterable[list[int]]) -> dict[int, int]:
    """For each worker that can be reached, the neighbour that starts a shortest way there."""
    workers, closed = sorted(workers), {frozenset(each) for each in avoided}
    hops, frontier = {origin: origin}, [origin]
    for known in frontier:
        for other in workers:
            if other not in hops and frozenset((known, other)) not in closed:
                hops[other] = other if known == origin else hops[known]
                frontier.append(other)
    return hops
