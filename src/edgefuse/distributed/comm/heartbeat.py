"""The state that each worker broadcasts about itself. `Network` sends it, and `membership/` reads it."""

import enum
from dataclasses import dataclass, field
from typing import Any

from edgefuse.distributed.faults import LinkErrors, Reason, RejoinRequest
from edgefuse.distributed.membership.view import MembershipView


class Exit(enum.IntEnum):
    FINISHED = 1
    FAILED = 2


@dataclass(frozen=True)
class Progress:
    position: tuple[int, ...] = ()  # changes whenever the worker starts a call or a collective
    is_waiting: bool = False  # for another worker
    is_in_call: bool = False
    call: int = 0


@dataclass(frozen=True)
class ViewRequest:
    """A worker has given up its current call, and waits for the view that follows this epoch."""

    epoch: int
    call: int
    has_stale_weights: bool
    reasons: list[Reason]
    received: dict[int, int]  # how many messages, by peer


@dataclass(frozen=True)
class Heartbeat:
    version: int = 0  # rises with each heartbeat, so that a late copy is ignored
    links_up: list[int] = field(default_factory=list)
    links_clean: list[int] = field(default_factory=list)  # up, and with no damaged message of late
    links_silent: list[int] = field(default_factory=list)  # which tells the direction of a cut
    links_at_start: list[int] | None = None
    link_errors: LinkErrors = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)  # the process groups that it has, or is ready to form
    progress: Progress = Progress()
    exceptions: dict[int, list[Any]] = field(default_factory=dict)  # by call, from `errors.described`
    view: MembershipView | None = None
    view_request: ViewRequest | None = None
    rejoin_request: RejoinRequest | None = None
    exit: Exit | None = None
