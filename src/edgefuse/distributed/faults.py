"""The faults that `health/` detects and `membership/` acts on. The enums' values are what the event log stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

# The sorted numbers of the workers involved: one for a worker, two for a link, and none for the whole job.
Location = tuple[int, ...]


def location_of(numbers: Iterable[int]) -> Location:
    return tuple(sorted(numbers))


def is_link(location: Location) -> bool:
    return len(location) == 2


class Fault(StrEnum):
    DEAD_WORKER = "dead worker"
    UNRESPONSIVE_WORKER = "unresponsive worker"
    UNREACHABLE_WORKER = "unreachable worker"
    SLOW_WORKER = "slow worker"
    WRONG_RESULTS = "wrong results"
    WRONG_WEIGHTS = "wrong weights"
    MISSED_RESULTS = "missed results"
    CORRUPT_LINK = "corrupt link"
    CUT_LINK = "cut link"
    SLOW_LINK = "slow link"
    ALL_SLOW = "all slow"
    NAN = "NaN"
    SPLIT = "split"
    TOO_FEW_WORKERS = "too few workers"


class Verdict(StrEnum):
    TRANSIENT = "transient"
    PERMANENT = "permanent"
    RECOVERED = "recovered"
    SUSPECTED = "suspected"
    MODEL = "model"
    DRIFT = "drift"
    LOAD_OR_HEAT = "load or heat"


class Action(StrEnum):
    NONE = "none"
    RETRIED = "retried"
    RELAYED = "relayed"
    ROWS_MOVED = "rows moved"
    QUARANTINED = "quarantined"
    READMITTED = "readmitted"
    HALF_GOES_ON = "this half goes on"
    STOPPED = "stopped"


# How often a worker's links have failed (CUT_LINK) or delivered a damaged message (CORRUPT_LINK), by peer.
LinkErrors = dict[tuple[Fault, int], int]


@dataclass(frozen=True)
class RejoinRequest:
    """From a quarantined worker that has passed its probation."""

    epoch: int
    call: int  # the first one whose result it lacks
    clean_seconds: float
    link_errors: LinkErrors


@dataclass(frozen=True)
class Reason:
    """Why a worker asks for a new membership view."""

    fault: Fault | None  # None if the worker or link has passed its probation
    location: Location
    evidence: dict[str, Any]
    rejoin: RejoinRequest | None = None


@dataclass
class FaultEvent:
    fault: Fault
    location: Location
    verdict: Verdict
    action: Action
    evidence: dict[str, Any]
