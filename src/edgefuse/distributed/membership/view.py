"""The membership view: who trains, with how many rows, over which links, and from whose state.

`view_change.py` makes each view from the one before, and heartbeats carry it to all workers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from edgefuse.distributed.faults import Fault, FaultEvent, LinkErrors, Location, is_link

_MAX_PROBATION_DOUBLINGS = 8


def probation_seconds(timeout: float, offences: int) -> float:
    return 2 * timeout * 2 ** min(offences - 1, _MAX_PROBATION_DOUBLINGS)


@dataclass(frozen=True)
class Probation:
    """A link or the process group is avoided, a slow worker has fewer rows, or a worker is in quarantine."""

    fault: Fault
    until: float  # the earliest time at which it may end


@dataclass(frozen=True)
class NanSearch:
    """How far the search for the source of a NaN has come."""

    origins: list[int] | None = None  # the workers on which it began, before the rows were moved
    is_from_model: bool = False


@dataclass
class MembershipView:
    epoch: int  # how many views came before
    members: list[int]  # the workers' numbers, in rank order
    call: int = 0  # the call to make next
    state_source: int = 0  # a worker that has the state for that call
    lagging: dict[int, int] = field(default_factory=dict)  # who needs that state, and its own call
    shares: dict[int, float] = field(default_factory=dict)  # of workers with fewer rows than the others
    probations: dict[Location, Probation] = field(default_factory=dict)
    offences: dict[Location, int] = field(default_factory=dict)  # how many permanent faults so far
    strikes: dict[tuple[Fault, Location], list[int]] = field(default_factory=dict)  # the calls that failed
    handled_errors: dict[int, LinkErrors] = field(default_factory=dict)  # by worker
    nan_search: NanSearch | None = None
    events: list[FaultEvent] = field(default_factory=list)
    retried: list[FaultEvent] = field(default_factory=list)  # to be logged if the call now succeeds
    replayers: list[int] = field(default_factory=list)  # workers that have replayed calls that they missed
    half: str = ""  # marks the checkpoints while a group that outranks this one is cut off
    stop_reason: str = ""  # why training cannot go on

    @property
    def precedence(self) -> tuple[int, int, int]:
        """Of two views the higher holds. Within an epoch, one that lacks a worker was made after it fell silent."""
        return self.epoch, -len(self.members), -min(self.members, default=0)

    @property
    def first_worker(self) -> int | None:
        return min(self.members, key=lambda number: (number in self.replayers, number), default=None)

    @property
    def avoided_links(self) -> list[Location]:
        return list(filter(is_link, self.probations))

    @property
    def is_relaying(self) -> bool:
        """Whether data goes over the links, since a process group needs a sound link between every two members."""
        return any(len(at) != 1 and set(at) <= set(self.members) for at in self.probations)

    def row_shares(self) -> list[float]:
        return [self.shares.get(number, 1.0) for number in self.members]


def first_hops(origin: int, workers: Iterable[int], avoided_links: Iterable[Location]) -> dict[int, int]:
    """For each worker that can be reached, the neighbour that starts a shortest path to it."""
    workers = sorted(workers)
    avoided = {frozenset(link) for link in avoided_links}
    hops = {origin: origin}
    frontier = [origin]
    for known in frontier:
        for other in workers:
            if other not in hops and frozenset((known, other)) not in avoided:
                hops[other] = other if known == origin else hops[known]
                frontier.append(other)
    return hops
