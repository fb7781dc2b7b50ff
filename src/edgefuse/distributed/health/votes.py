"""The vote that each member casts at the end of a call, and the faults that the votes show together.

`ProcessGroup` exchanges them. All members see the same votes, and so reach the same conclusions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from edgefuse.distributed.errors import WeightsDiffer
from edgefuse.distributed.faults import Fault, Reason, RejoinRequest

_RELATIVE_TOLERANCE = 1e-4  # other CPUs may round an optimiser's step differently


@dataclass
class LinkTraffic:
    messages: int = 0
    bytes: int = 0
    seconds: float = 0.0
    worst_seconds: float = 0.0  # of one message

    def add(self, other: "LinkTraffic") -> None:
        self.messages += other.messages
        self.bytes += other.bytes
        self.seconds += other.seconds
        self.worst_seconds = max(self.worst_seconds, other.worst_seconds)


@dataclass(frozen=True)
class Vote:
    compute_seconds: float = 0.0
    wall_seconds: float = 0.0
    time: float = 0.0
    peak_bytes: int = 0
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by label
    weights: Sequence[float] = (0.0,)  # their norm and their sum
    first_nan: float | None = None  # for a step that was not finite: the first collective that sent a NaN
    plain_digest: str = ""  # of the plain integer tensors that were combined with sharded ones
    plain_sums: Sequence[float] = (0.0,)  # the norm and the sum of such floating-point tensors
    links: dict[int, LinkTraffic] = field(default_factory=dict)  # by sender
    conditions: dict[str, Any] | None = None  # the clock, temperature and load
    rejoin_requests: dict[int, RejoinRequest] = field(default_factory=dict)


def _agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Each holds a norm, and then sums of the same values."""
    if not (math.isfinite(one[0]) and math.isfinite(other[0])):
        return math.isfinite(one[0]) == math.isfinite(other[0])
    tolerance = _RELATIVE_TOLERANCE * min(one[0], other[0])
    return all(abs(a - b) <= tolerance for a, b in zip(one, other, strict=True))


def objections(
    votes: Sequence[Vote], members: Sequence[int], replayers: Sequence[int], accepts_nan: bool
) -> list[Reason]:
    """The reasons not to count the call. Raises WeightsDiffer if no majority can say whose weights are right."""
    by_worker = dict(zip(members, votes, strict=True))
    first = votes[0]
    if not all(_agree(vote.weights, first.weights) for vote in votes):
        return _wrong_weights(by_worker, replayers)
    if any(v.plain_digest != first.plain_digest or not _agree(v.plain_sums, first.plain_sums) for v in votes):
        raise ValueError(
            "the closure uses a mask, index or other tensor from outside that differs between the workers, or the "
            "loader's sampler does; seed torch alike on all before making it"
        )
    if accepts_nan or not any(vote.first_nan for vote in votes):
        return []
    first_nans = {number: vote.first_nan or math.inf for number, vote in by_worker.items()}
    origins = [number for number in members if first_nans[number] == min(first_nans.values())]
    return [Reason(Fault.NAN, (), {"origins": origins})]


def _wrong_weights(votes: dict[int, Vote], replayers: Sequence[int]) -> list[Reason]:
    # A script that missed steps may have restored a snapshot which it never saw, so its vote counts for less.
    power = {number: 0.4 / len(votes) if number in replayers else 1 for number in votes}
    support = {
        number: sum(power[other] for other in votes if _agree(vote.weights, votes[other].weights))
        for number, vote in votes.items()
    }
    best = max(support.values())
    if 2 * best <= sum(power.values()) + 1e-9:
        raise WeightsDiffer(
            "the workers' weights differ, and no majority agrees: either a script changed them on some workers "
            "only, or memory is corrupt. Resume from a checkpoint"
        )
    minority = [number for number in votes if support[number] < best]
    agreeing = len(votes) - len(minority)
    return [Reason(Fault.WRONG_WEIGHTS, (number,), {"agreeing workers": agreeing}) for number in minority]
