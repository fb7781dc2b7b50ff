"""How workers agree on a new membership view after a fault, through heartbeats alone. `ProcessGroup` calls it.

Each member publishes a request. When all have done so or are absent, the lowest one decides, and the others follow.
"""

import time
from collections.abc import Sequence

from edgefuse.distributed.comm.heartbeat import Exit, Heartbeat, Progress, ViewRequest
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.errors import Stopped
from edgefuse.distributed.faults import Fault, location_of
from edgefuse.distributed.membership.view import MembershipView
from edgefuse.distributed.membership.view_change import Absence, next_view

MINORITY_WAIT_IN_TIMEOUTS = 5
_RECONNECT_WAIT_IN_TIMEOUTS = 1 / 3
_MAX_STALL_IN_TIMEOUTS = 5
_MAX_STALL_IN_LONGEST_CALLS = 10
_MAX_SECONDS_BETWEEN_CALLS = 1800.0


def _has_asked(beat: Heartbeat, view: MembershipView) -> bool:
    return beat.view_request is not None and beat.view_request.epoch == view.epoch


class Quorum:
    def __init__(self, network: Network, min_workers: int) -> None:
        self._network = network
        self._min_workers = min_workers
        self.longest_call_seconds = 0.0  # of computing
        self.longest_wall_seconds = 0.0
        self._all_progress: list[Progress] = []
        self._stuck_since = 0.0
        self._last_progress: dict[int, tuple[object, float]] = {}  # each worker's position, and since when
        self._silent_since: dict[object, float] = {}  # by worker or link, while a view is being agreed

    def newer_view(self, known: MembershipView) -> MembershipView | None:
        views = [beat.view for beat in self._network.heartbeats.values() if beat.view]
        newer = [view for view in views if view.precedence > known.precedence]
        return max(newer, key=lambda view: view.precedence, default=None)

    def is_outdated(self, view: MembershipView, call: int) -> bool:
        """Whether any member has seen something that the view does not cover.

        One that asks in a later call has finished this one, so what this worker waits for is on its way.
        """
        for number in view.members:
            beat = self._network.heartbeats[number]
            if (
                _has_asked(beat, view)
                and beat.view_request
                and beat.view_request.call <= max(call, view.call)
            ):
                return True
            for (fault, peer), count in beat.link_errors.items():
                is_new = count > view.handled_errors.get(number, {}).get((fault, peer), 0)
                if is_new and peer in view.members and location_of((number, peer)) not in view.probations:
                    return True
        return self.newer_view(view) is not None

    def absence(self, number: int, own_seconds: float) -> Absence | None:
        """None if the worker is worth waiting for. `own_seconds` is how long this one has computed in the call."""
        network = self._network
        if self._has_exited(number):
            return Absence(Fault.DEAD_WORKER, "its script ended")
        if not network.hears(number):
            if network.links[number].refuses:
                return Absence(Fault.DEAD_WORKER, "its process is gone")
            return Absence(Fault.UNRESPONSIVE_WORKER, "it is silent")
        progress = network.heartbeats[number].progress
        now = time.monotonic()
        position, since = self._last_progress.get(number, (None, now))
        if position != progress.position or progress.is_waiting:
            since = now
        self._last_progress[number] = (progress.position, since)
        max_stall = max(
            _MAX_STALL_IN_TIMEOUTS * network.timeout,
            _MAX_STALL_IN_LONGEST_CALLS * max(self.longest_call_seconds, own_seconds),
            0 if progress.is_in_call else _MAX_SECONDS_BETWEEN_CALLS,
        )
        if now - since > max_stall:
            return Absence(Fault.UNRESPONSIVE_WORKER, "it is alive, but makes no progress")
        return None

    def is_stuck(self, view: MembershipView) -> bool:
        """Whether all members have long been waiting for each other, as when only the group's connections fail."""
        progress = [self._network.heartbeats[number].progress for number in view.members]
        now = time.monotonic()
        if progress != self._all_progress or not all(each.is_waiting for each in progress):
            self._all_progress = progress
            self._stuck_since = now
        limits = (_MAX_STALL_IN_TIMEOUTS * self._network.timeout, 2 * self.longest_wall_seconds)
        return now - self._stuck_since > max(limits)

    def _has_exited(self, number: int) -> bool:
        return self._network.links[number].has_left or self._network.heartbeats[number].exit is not None

    def _may_be_training(self, absent: int) -> bool:
        """A refused connection proves a worker dead only on this machine. Elsewhere it may be a firewall's."""
        link = self._network.links[absent]
        has_died = link.refuses and link.peer.address == link.own.address
        return not (self._has_exited(absent) or has_died or self._network.hears(absent))

    def agree(self, old: MembershipView, request: ViewRequest, own_seconds: float) -> MembershipView:
        """Waits for the view that follows `old`. Raises Stopped where only a minority can be reached."""
        started = time.monotonic()
        self._silent_since.clear()
        self._network.announce(view_request=request)
        view = self._network.wait(lambda: self.newer_view(old) or self._decide(old, own_seconds, started))
        assert view is not None
        return view

    def _decide(self, old: MembershipView, own_seconds: float, started: float) -> MembershipView | None:
        """None if it is too early, or if another worker leads."""
        network = self._network
        others = [number for number in old.members if number != network.number]
        absent = {number: absence for number in others if (absence := self.absence(number, own_seconds))}
        beats = {number: network.heartbeats[number] for number in old.members if number not in absent}
        present = {number: beat for number, beat in beats.items() if _has_asked(beat, old)}
        silent = [number for number, absence in absent.items() if absence.fault is not Fault.DEAD_WORKER]
        down = [
            (number, peer)
            for number, beat in present.items()
            for peer in present.keys() - {number, *beat.links_up}
            if location_of((number, peer)) not in old.probations
        ]
        if self._may_reconnect([*silent, *down]) or len(present) < len(beats):
            return None
        was_paused = network.resumed_at > started - 2 * network.timeout
        if len(silent) > len(present) or (was_paused and len(absent) >= len(present)):
            if silent and time.monotonic() - started < MINORITY_WAIT_IN_TIMEOUTS * network.timeout:
                return None
            lost = f"{len(absent)} of {len(old.members)} workers"
            raise Stopped(f"{network.name} has lost {lost}, who may have gone on")
        if min(present) != network.number:
            return None
        cut_off = list(filter(self._may_be_training, absent))
        return next_view(old, present, absent, self._min_workers, network.timeout, cut_off)

    def _may_reconnect(self, silent: Sequence[object]) -> bool:
        """Whether any of these workers and links fell silent only just now."""
        now = time.monotonic()
        self._silent_since = {each: self._silent_since.get(each, now) for each in silent}
        wait_seconds = _RECONNECT_WAIT_IN_TIMEOUTS * self._network.timeout
        return any(now - since < wait_seconds for since in self._silent_since.values())

    def leave(self, view: MembershipView, last_call: int, has_finished: bool) -> None:
        """The others may still need this worker's connections to end the last call, so it gives them time."""
        network = self._network

        def is_done(number: int) -> bool:
            beat = network.heartbeats[number]
            is_past = (beat.progress.call, not beat.progress.is_in_call) >= (last_call, True)
            return is_past or beat.view_request is not None or not network.hears(number)

        network.announce()
        if network.number in view.members:
            network.wait(lambda: all(map(is_done, view.members)), network.timeout)
        network.announce(exit=Exit.FINISHED if has_finished else Exit.FAILED)
