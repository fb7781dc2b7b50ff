"""What a worker does while it is out of the job: it serves its probation, and exits if the others finish first.

`ProcessGroup` calls it on a worker that the membership view leaves out.
"""

import os
import time

from edgefuse.distributed.comm.heartbeat import Exit
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.errors import Stopped, say
from edgefuse.distributed.faults import RejoinRequest
from edgefuse.distributed.health import known_answer
from edgefuse.distributed.membership.quorum import MINORITY_WAIT_IN_TIMEOUTS, Quorum
from edgefuse.distributed.membership.view import MembershipView, probation_seconds

_SELF_TEST_SECONDS = 0.25
_MAX_ABANDONED_HEARTBEATS = 20


class Quarantine:
    def __init__(self, network: Network, quorum: Quorum) -> None:
        self._network = network
        self._quorum = quorum
        self._abandoned_heartbeats = 0

    def serve(self, view: MembershipView, call: int) -> MembershipView:
        """Computes known answers until there is a newer view. Raises Stopped, or SystemExit if the job is done."""
        network = self._network
        needed_seconds = probation_seconds(network.timeout, view.offences.get((network.number,), 1))
        clean_since = last_heard = time.monotonic()
        while True:
            with network.changed:
                if newer := self._quorum.newer_view(view):
                    return newer
                exits = {number: network.heartbeats[number].exit for number in view.members}
                hears_members = any(network.hears(number) and exits[number] is None for number in exits)
            if hears_members:
                last_heard = time.monotonic()
            elif Exit.FINISHED in exits.values():
                self._announce_exit()
                raise SystemExit(0)
            elif time.monotonic() - last_heard > MINORITY_WAIT_IN_TIMEOUTS * network.timeout:
                raise Stopped(f"{network.name} is in quarantine, and no longer hears the others")
            if not (known_answer.run(_SELF_TEST_SECONDS).is_right and hears_members):
                clean_since = time.monotonic()
            clean_seconds = time.monotonic() - clean_since
            link_errors = network.heartbeats[network.number].link_errors
            request = RejoinRequest(view.epoch, call, round(clean_seconds, 1), link_errors)
            network.announce(rejoin_request=request if clean_seconds >= needed_seconds else None)
            network.wait(lambda: self._quorum.newer_view(view), _SELF_TEST_SECONDS)

    def exit_if_abandoned(self, known: MembershipView, is_in_call: bool) -> None:
        """Runs on the heartbeat's thread. A worker that hangs in a call would keep its launcher waiting for ever."""
        network = self._network
        with network.changed:
            members = (self._quorum.newer_view(known) or known).members
            have_finished = {network.heartbeats[number].exit for number in members} == {Exit.FINISHED}
        is_abandoned = is_in_call and have_finished and network.number not in members
        self._abandoned_heartbeats = self._abandoned_heartbeats + 1 if is_abandoned else 0
        if self._abandoned_heartbeats > _MAX_ABANDONED_HEARTBEATS:
            self._announce_exit()
            os._exit(0)

    def _announce_exit(self) -> None:
        say(f"{self._network.name} ends in quarantine; the others have finished the job")
