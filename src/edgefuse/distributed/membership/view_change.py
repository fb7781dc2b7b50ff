"""Computes the next membership view from the last one and the members' heartbeats. The quorum's leader calls it.

A fault is first retried in place. It is permanent if it fails that call again, or three calls within a hundred.
"""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edgefuse.distributed.comm.heartbeat import Heartbeat
from edgefuse.distributed.faults import (
    Action,
    Fault,
    FaultEvent,
    Location,
    RejoinRequest,
    Verdict,
    is_link,
    location_of,
)
from edgefuse.distributed.membership.state_transfer import choose_source
from edgefuse.distributed.membership.view import (
    MembershipView,
    NanSearch,
    Probation,
    first_hops,
    probation_seconds,
)

_MAX_STRIKES = 3
_STRIKE_WINDOW_CALLS = 100
_MIN_ROW_SHARE = 0.05
_ERROR_COUNT_KEYS = {Fault.CORRUPT_LINK: "damaged so far", Fault.CUT_LINK: "failed so far"}


class Absence(NamedTuple):
    """Why the quorum does not wait for a worker."""

    fault: Fault
    symptom: str


def next_view(
    old: MembershipView,
    present: Mapping[int, Heartbeat],
    absent: Mapping[int, Absence],
    min_workers: int,
    timeout: float,
    cut_off: Sequence[int] = (),
) -> MembershipView:
    """The `present` members have asked for a new view. `cut_off` are the absent ones that may still be training."""
    change = _ViewChange(old, present, timeout)
    for number, absence in absent.items():
        change.quarantine(absence.fault, number, {"seen as": absence.symptom})
    if len(present) >= min_workers:
        change.check_for_split(cut_off, [n for n in cut_off if absent[n].fault is not Fault.DEAD_WORKER])
    change.check_links()
    reasons = [reason for request in change.requests.values() for reason in request.reasons]
    group_failure = None
    for reason in {(each.fault, each.location): each for each in reasons}.values():
        if reason.fault is None:
            change.readmit(reason.location, reason.evidence, reason.rejoin)
        elif reason.fault is Fault.CUT_LINK and not reason.location:
            group_failure = reason.evidence
        else:
            change.handle(reason.fault, reason.location, reason.evidence)
    if group_failure:
        change.check_process_group(group_failure)
    change.drop_unreachable()
    change.new.handled_errors |= {number: beat.link_errors for number, beat in present.items()}
    choose_source(change.new, change.requests, change.untrusted, min_workers)
    return change.new


class _ViewChange:
    def __init__(self, old: MembershipView, present: Mapping[int, Heartbeat], timeout: float) -> None:
        self._old = old
        self._present = present
        self._timeout = timeout
        self.requests = {number: beat.view_request for number, beat in present.items() if beat.view_request}
        self.untrusted: set[int] = set()  # members whose weights are wrong
        self.new = new = copy.deepcopy(old)
        new.epoch += 1
        new.events.clear()
        new.lagging.clear()
        new.call = max(request.call for request in self.requests.values())
        if new.call != old.call:
            new.retried.clear()
            new.nan_search = None

    def _log(self, event: FaultEvent) -> None:
        if event.verdict is not Verdict.RECOVERED:
            superseded = (event.location, ())
            self.new.retried = [each for each in self.new.retried if each.location not in superseded]
        (self.new.retried if event.verdict is Verdict.TRANSIENT else self.new.events).append(event)

    def _start_probation(self, fault: Fault, at: Location, action: Action, evidence: dict[str, Any]) -> None:
        count = self.new.offences[at] = self.new.offences.get(at, 0) + 1
        self.new.probations[at] = Probation(fault, time.time() + probation_seconds(self._timeout, count))
        self._log(FaultEvent(fault, at, Verdict.PERMANENT, action, evidence))

    def _add_strike(self, fault: Fault, at: Location, evidence: dict[str, Any]) -> bool:
        """Returns whether the fault is now permanent."""
        call = self.new.call
        earlier = [n for n in self.new.strikes.pop((fault, at), []) if n > call - _STRIKE_WINDOW_CALLS]
        evidence["strikes"] = len(earlier) + 1
        if call in earlier or len(earlier) + 1 >= _MAX_STRIKES:
            return True
        self.new.strikes[fault, at] = [*earlier, call]
        self._log(FaultEvent(fault, at, Verdict.TRANSIENT, Action.RETRIED, evidence))
        return False

    def quarantine(self, fault: Fault, number: int, evidence: dict[str, Any]) -> None:
        if number in self.new.members:
            self.new.members.remove(number)
            self.new.shares.pop(number, None)
            self.new.lagging.pop(number, None)
            self._start_probation(fault, (number,), Action.QUARANTINED, evidence)

    def check_for_split(self, cut_off: Sequence[int], silent: Sequence[int]) -> None:
        """If as many are cut off as are present, they may be a quorum too, and go on beyond the cut."""
        present = sorted(self._present)
        if len(silent) >= len(present):
            halves = {"this half": present, "other half": sorted(silent)}
            self._log(FaultEvent(Fault.SPLIT, (), Verdict.SUSPECTED, Action.HALF_GOES_ON, halves))
        if cut_off and (len(cut_off), -min(cut_off)) > (len(present), -present[0]):
            self.new.half = f"half-{present[0]}"

    def check_links(self) -> None:
        found: dict[tuple[Fault, Location], dict[str, Any]] = {}
        for number, beat in self._present.items():
            handled = self._old.handled_errors.get(number, {})
            received = self.requests[number].received
            for (fault, peer), count in beat.link_errors.items():
                if count > handled.get((fault, peer), 0) and peer in self._present:
                    evidence: dict[str, Any] = {
                        _ERROR_COUNT_KEYS[fault]: count,
                        "messages": received.get(peer, 0),
                    }
                    found[fault, location_of((number, peer))] = evidence
            for peer in self._present.keys() - {number, *beat.links_up}:
                found[Fault.CUT_LINK, location_of((number, peer))] = {"down": True}
        for (fault, link), evidence in sorted(found.items()):
            evidence["directions"] = [ends for ends in (link, link[::-1]) if self._has_failed(fault, *ends)]
            is_in_use = link not in self.new.probations and set(link) <= set(self.new.members)
            if is_in_use and (evidence.get("down") or self._add_strike(fault, link, evidence)):
                self._start_probation(fault, link, Action.RELAYED, evidence)

    def _has_failed(self, fault: Fault, sender: int, receiver: int) -> bool:
        """Both ends count a closed connection, so a cut has a direction only where it is silent."""
        beat = self._present[receiver]
        if fault is Fault.CUT_LINK:
            return sender in beat.links_silent
        handled = self._old.handled_errors.get(receiver, {})
        return beat.link_errors.get((fault, sender), 0) > handled.get((fault, sender), 0)

    def check_process_group(self, evidence: dict[str, Any]) -> None:
        """Most faults break the group. It is to blame itself only if no worker or link is."""
        is_explained = self.new.events or self.new.strikes != self._old.strikes
        if not is_explained and self._add_strike(Fault.CUT_LINK, (), evidence):
            self._start_probation(Fault.CUT_LINK, (), Action.RELAYED, evidence)

    def handle(self, fault: Fault, at: Location, evidence: dict[str, Any]) -> None:
        new = self.new
        if fault is Fault.NAN:
            self._search_for_nan(evidence["origins"])
        elif not set(at) <= set(new.members):
            return
        elif fault is Fault.MISSED_RESULTS:
            self.quarantine(fault, at[0], evidence)
        elif fault is Fault.SLOW_WORKER:
            share = new.shares.get(at[0], 1.0) / evidence["slowdown"]
            new.shares[at[0]] = round(max(share, _MIN_ROW_SHARE), 3)
            self._start_probation(fault, at, Action.ROWS_MOVED, evidence | {"share": new.shares[at[0]]})
        elif is_link(at):
            if at not in new.probations:
                self._start_probation(fault, at, Action.RELAYED, evidence)
        else:
            if fault is Fault.WRONG_WEIGHTS:
                self.untrusted.update(at)
            if self._add_strike(fault, at, evidence):
                self.quarantine(fault, at[0], evidence)

    def readmit(self, at: Location, evidence: dict[str, Any], rejoin: RejoinRequest | None) -> None:
        new = self.new
        if at not in new.probations or new.offences[at] != self._old.offences.get(at):
            return
        fault = new.probations.pop(at).fault
        if len(at) == 1:
            new.shares.pop(at[0], None)
        if rejoin:
            (number,) = at
            new.members.append(number)
            new.lagging[number] = rejoin.call
            new.handled_errors[number] = rejoin.link_errors
            # Its links get a new trial with it.
            new.probations = {other: each for other, each in new.probations.items() if number not in other}
            if all(len(other) != 1 or other[0] in new.members for other in new.probations):
                new.half = ""  # the job is whole again
        self._log(FaultEvent(fault, at, Verdict.RECOVERED, Action.READMITTED, evidence))

    def _search_for_nan(self, origins: list[int]) -> None:
        """Retries, and then retries with the rows on other workers. A NaN that stays with a worker is its fault."""
        new = self.new
        search = self.new.nan_search
        if search is None:
            new.nan_search = NanSearch()
            self._log(FaultEvent(Fault.NAN, (), Verdict.TRANSIENT, Action.RETRIED, {}))
        elif search.origins is None and len(origins) == 1 < len(new.members):
            new.nan_search = NanSearch(origins)
            new.members = new.members[1:] + new.members[:1]
        elif origins == search.origins:
            new.nan_search = None
            evidence = {"check": "a NaN began on it, whichever rows it held"}
            self.quarantine(Fault.WRONG_RESULTS, origins[0], evidence)
        else:
            new.nan_search = NanSearch(is_from_model=True)
            check = "it came again on other workers" if len(new.members) > 1 else "it came again"
            self._log(FaultEvent(Fault.NAN, (), Verdict.MODEL, Action.NONE, {"check": check}))

    def drop_unreachable(self) -> None:
        """Quarantines the workers that no good link leads to. A slow link is used again if there is no other."""
        new = self.new

        def unreachable() -> list[int]:
            components = [sorted(first_hops(each, new.members, new.avoided_links)) for each in new.members]
            largest = min(components, key=lambda each: (-len(each), each), default=[])
            return sorted(set(new.members) - set(largest))

        for at, probation in list(new.probations.items()):
            if probation.fault is Fault.SLOW_LINK and unreachable():
                del new.probations[at]
                for event in (each for each in new.events if each.location == at):
                    event.action = Action.NONE
        for number in unreachable():
            for event in (each for each in new.events if number in each.location):
                event.action = Action.NONE
            self.quarantine(Fault.UNREACHABLE_WORKER, number, {})
