"""Brings workers that missed calls up to date, with the training state and the results of those calls.

The view change chooses the worker that sends these, and `ProcessGroup` runs the transfer before its next call.
"""

import json
from collections.abc import Mapping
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


class StateTransfer:
    def __init__(self, comm: Communicator, replica: Replica, history: History) -> None:
        self._comm, self._replica, self._history = comm, replica, history
        self._received: dict[int, bytes] = {}  # at most one state, by the call that it is for

    def run(self, view: MembershipView, extras: dict[str, Any]) -> None:
        """A collective of the view's members. `extras` travel with the source's state. Raises Retry."""
        comm, number = self._comm, self._comm.network.number
        comm.begin(0)
        parts: list[Tensor | None] = [None] * comm.size
        if number == view.state_source:
            for lagging in view.lagging:
                parts[comm.members.index(lagging)] = self._payload_for(lagging, view, extras)
        expected = [number in view.lagging and member == view.state_source for member in comm.members]
        arrived = comm.post("state", parts, as_payload(b""), expected).wait()
        if any(expected):
            results, text = json.loads(arrived[expected.index(True)].numpy().tobytes())
            for call, entry in enumerate(results, view.lagging[number]):
                self._history.put(call, entry)
            self._received = {view.call: text.encode("latin-1")}
            # The script may read the weights while it replays the calls.
            self._replica.adopt_weights(decoded(self._received[view.call], CHECKPOINT))

    def _payload_for(self, lagging: int, view: MembershipView, extras: dict[str, Any]) -> Tensor:
        results = self._history.between(view.lagging[lagging], view.call)
        if results is None:
            evidence = {"why": "they are too large, or not plain data"}
            raise Retry([Reason(Fault.MISSED_RESULTS, (lagging,), evidence)])
        state = self._replica.state() | extras | {"is_diverged": self._replica.is_diverged}
        return as_payload(json.dumps([results, encoded(state, CHECKPOINT).decode("latin-1")]).encode())

    def adopt(self, call: int) -> State | None:
        """If a state was received for this call, gives it to the replica and returns it."""
        if call not in self._received:
            return None
        state = decoded(self._received.pop(call), CHECKPOINT)
        self._replica.adopt(state)
        self._replica.is_diverged = state["is_diverged"]
        return state
