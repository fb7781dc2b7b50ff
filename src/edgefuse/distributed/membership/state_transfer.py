"""Brings workers that missed calls up to date, with the training state and the results of those calls.

The view change chooses the worker that sends these, and `ProcessGroup` runs the transfer before its next call.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from edgefuse.core.formats import CHECKPOINT
from edgefuse.core.units import count_of
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.heartbeat import ViewRequest
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.errors import Retry
from edgefuse.distributed.faults import Fault, Reason
from edgefuse.distributed.membership.history import History
from edgefuse.distributed.membership.view import MembershipView
from edgefuse.distributed.recovery.checkpoints import State
from edgefuse.distributed.replica import Replica
from edgefuse.distributed.state import decoded, encoded


def choose_source(
    view: MembershipView, requests: Mapping[int, ViewRequest], untrusted: set[int], min_workers: int
) -> None:
    """Fills in the view's state source and who lags behind it, or why training stops."""

    def holders(call: int) -> list[int]:
        trusted = [n for n, request in requests.items() if not (n in untrusted or request.has_stale_weights)]
        return [n for n in trusted if requests[n].call == call]

    current = holders(view.call)
    present = [number for number in view.members if number in requests]
    view.state_source = min(current or requests, key=lambda number: (number not in view.members, number))
    view.lagging |= {number: requests[number].call for number in present if number not in current}
    if len(view.members) < min_workers:
        healthy = count_of(len(view.members), "healthy worker")
        view.stop_reason = f"{healthy} left, of the {min_workers} that it needs"
    elif view.lagging and not (current and view.state_source in view.members):
        # Only a worker that must go has finished the last call, so the others make it again.
        view.call = min(requests[number].call for number in present)
        ready = [number for number in holders(view.call) if number in view.members]
        view.lagging = {number: call for number, call in view.lagging.items() if number not in ready}
        view.state_source = min(ready or view.members)
        can_go_on = ready and max(view.lagging.values(), default=0) <= view.call
        view.stop_reason = "" if can_go_on else "no healthy worker holds the weights"
    view.replayers += [number for number in view.lagging if number not in view.replayers]


@dataclass
class StateTransfer:
    comm: Communicator
    replica: Replica
    history: History
    _received: dict[int, State] = field(default_factory=dict)  # at most one, by the call that it is for

    def run(self, view: MembershipView, extras: dict[str, Any]) -> None:
        """A collective of the view's members. `extras` travel with the source's state. Raises Retry."""
        comm = self.comm
        number = comm.network.number
        comm.begin(0)
        receivers = view.lagging if number == view.state_source else {}
        parts = [self._payload_for(n, view, extras) if n in receivers else None for n in comm.members]
        arrived = comm.post("state", parts, as_payload(b"")).wait()
        if number in view.lagging and view.state_source in comm.members:
            state = decoded(arrived[comm.members.index(view.state_source)], CHECKPOINT)
            for call, entry in enumerate(state.pop("results"), view.lagging[number]):
                self.history.put(call, entry)
            self._received = {view.call: state}
            self.replica.adopt_weights(state)  # the script may read them while it replays the calls

    def _payload_for(self, lagging: int, view: MembershipView, extras: dict[str, Any]) -> Tensor:
        results = self.history.between(view.lagging[lagging], view.call)
        if results is None:
            evidence = {"why": "they are too large, or not plain data"}
            raise Retry([Reason(Fault.MISSED_RESULTS, (lagging,), evidence)])
        state = self.replica.state() | extras | {"is_diverged": self.replica.is_diverged, "results": results}
        return as_payload(encoded(state, CHECKPOINT))

    def adopt(self, call: int) -> State | None:
        """If a state was received for this call, gives it to the replica and returns it."""
        if state := self._received.pop(call, None):
            self.replica.adopt(state)
            self.replica.is_diverged = state["is_diverged"]
        return state
