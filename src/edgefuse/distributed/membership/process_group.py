"""The workers that train together. `Job` runs each step or evaluation through it, as a *call*.

A call counts only once all members have voted that their checks passed. After a fault the members agree on a new
membership view, and make the call again.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from edgefuse.core import memory, watch
from edgefuse.distributed import errors
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.heartbeat import Progress, ViewRequest
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.data.local_graph import LocalGraph
from edgefuse.distributed.data.pieces import Pieces
from edgefuse.distributed.errors import PeerError, Retry, Stopped
from edgefuse.distributed.faults import Fault, Reason, RejoinRequest
from edgefuse.distributed.health.auditor import Auditor, WrongResult
from edgefuse.distributed.health.monitor import Monitor
from edgefuse.distributed.health.votes import Vote, objections
from edgefuse.distributed.membership.history import History
from edgefuse.distributed.membership.quarantine import Quarantine
from edgefuse.distributed.membership.quorum import Quorum
from edgefuse.distributed.membership.state_transfer import StateTransfer
from edgefuse.distributed.membership.view import MembershipView, first_hops
from edgefuse.distributed.replica import Replica
from edgefuse.distributed.tensor.row_sharding import ShardContext

T = TypeVar("T")
Call = Callable[[Callable[[], Any]], Any]  # runs a function on all workers, as `ProcessGroup.call` does

_MAX_ATTEMPTS = 50
_MAX_ANNOUNCED_EXCEPTIONS = 9


class ProcessGroup:
    def __init__(
        self, network: Network, pieces: Pieces | None, replica: Replica, monitor: Monitor, min_workers: int
    ) -> None:
        """A job on a loader has no `pieces`, and checks its results itself."""
        self.network = network
        self._pieces = pieces
        self.replica = replica
        self.monitor = monitor
        self.view = MembershipView(0, list(range(len(network.workers))))
        self.comm = Communicator(network, self.view.members, 0, self._check_wait)
        self.context = ShardContext(self.comm)
        self.votes: list[Vote] = []  # on the last call
        self.was_replayed = False  # whether the last call's result came from the history
        self.has_current_weights = True
        self.is_closed = False
        self._auditor = Auditor()
        self._history = History()
        self._quorum = Quorum(network, min_workers)
        self._quarantine = Quarantine(network, self._quorum)
        self._transfer = StateTransfer(self.comm, replica, self._history)
        self._local_graph: LocalGraph | None = None
        self._call = 0
        self._voted_call = 0  # the last one whose votes all came
        self._is_in_call = self._is_transfer_due = False
        self._attempt_started = self._call_started = math.inf
        self._compute_seconds = 0.0  # of this attempt, up to its last collective
        network.progress = lambda: Progress(
            (self._call, *self.comm.position), self.comm.is_waiting, self._is_in_call, self._call
        )
        network.on_beat = lambda: self._quarantine.exit_if_abandoned(self.view, self._is_in_call)

    @property
    def is_first(self) -> bool:
        return self.network.number == self.view.first_worker and self.has_current_weights

    @property
    def local_graph(self) -> LocalGraph:
        if self._local_graph is None:
            assert self._pieces is not None
            device = next((each.device for each in self.replica.parameters()), torch.device("cpu"))
            self._local_graph = LocalGraph(self._pieces, self.context, self.view.row_shares(), device)
        return self._local_graph

    def call(self, work: Callable[[], T], seed_key: object = None, is_step: bool = False) -> T:
        """Runs `work` on all members, with random numbers that follow from the step and `seed_key`.

        An exception on one worker is raised on all. Raises Stopped.
        """
        self._call += 1
        self._is_in_call = True
        try:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    self.was_replayed = self._catch_up()
                    if self.was_replayed:
                        return self._history.replay(self._call)
                    return self._attempt(work, seed_key, is_step)
                except PeerError as peer:
                    raise peer.error from None
                except Retry as retry:
                    reasons = retry.reasons
                self._change_view(reasons)
            raise Stopped(f"faults have spoilt this step {_MAX_ATTEMPTS} times")
        finally:
            self._is_in_call = False

    def close(self, has_finished: bool) -> None:
        self.monitor.log_traffic("end")
        self.leave(has_finished)

    def leave(self, has_finished: bool = False) -> None:
        """Tells the others, and closes the links. They go first, so that no one takes the group's end for a fault."""
        if self.network.heartbeats[self.network.number].exit is None:
            self._quorum.leave(self.view, self._voted_call, has_finished)
            self.network.close()
            self.comm.close()

    def _attempt(self, work: Callable[[], T], seed_key: object, is_step: bool) -> T:
        self._attempt_started = time.monotonic()
        self._call_started = min(self._call_started, self._attempt_started)
        self.comm.is_open = True
        self.monitor.step = self.replica.step
        try:
            if reasons := self.monitor.review(self.comm):
                raise Retry(reasons)
            self.context.begin()
            self.comm.scans_for_nan = self.view.nan_search is not None and self.view.call == self._call
            self.comm.waited_seconds = 0.0
            started = time.monotonic()
            auditing = watch.auditing(self._auditor) if self._pieces else contextlib.nullcontext()
            with self.replica.attempt(seed_key), auditing:
                result = work()
                self._vote(time.monotonic() - started, is_step and not self.replica.is_finite(result))
        except BaseException as error:
            self.context.evict()
            if isinstance(error, WrongResult):
                raise Retry([Reason(Fault.WRONG_RESULTS, (self.network.number,), error.evidence)]) from None
            if isinstance(error, PeerError):
                self._history.add(self._call, {"error": errors.described(error.error)})
            elif isinstance(error, Exception):  # a worker that is told to end leaves the others to go on
                self._announce_exception(errors.described(error))
            raise
        finally:
            self._attempt_started = math.inf
            self.comm.is_open = False
        self._commit(result, is_step)
        return result

    def _vote(self, seconds: float, has_nan: bool) -> None:
        comm = self.comm
        own = Vote(
            compute_seconds=seconds - comm.waited_seconds,
            wall_seconds=seconds,
            time=time.time(),
            peak_bytes=memory.peak(),
            sent_bytes=comm.sent_bytes,
            weights=self.replica.norm_and_sum() if self._call > 1 else [0.0],
            first_nan=(comm.first_nan or math.inf) if has_nan else None,
            plain_digest=self.context.plain_hash.hexdigest(),
            plain_sums=self.context.plain_sums,
            links=self.monitor.meter.take(),
            conditions=self.monitor.meter.conditions_if_due(),
            rejoin_requests=self._rejoin_requests() if comm.rank == 0 else {},
        )
        self.votes = comm.all_gather_record(own, "vote")
        self._voted_call = self._call
        search = self.view.nan_search if self.view.call == self._call else None
        accepts_nan = self.replica.is_diverged or (search is not None and search.is_from_model)
        if reasons := objections(self.votes, comm.members, self.view.replayers, accepts_nan):
            raise Retry(reasons)

    def _rejoin_requests(self) -> dict[int, RejoinRequest]:
        found = {}
        for number in set(self.network.links) - set(self.view.members):
            request = self.network.heartbeats[number].rejoin_request
            if request is None or request.epoch != self.view.epoch:
                continue
            if self.network.hears(number) and self._history.between(request.call, self._call) is not None:
                found[number] = request
        return found

    def _commit(self, result: object, is_step: bool) -> None:
        self.context.commit()
        if self.network.links:
            self._history.add(self._call, {"result": result})
            if self.comm.size == len(self.network.workers):
                self._history.keep_from(self._call - 1)
        slowest = max(vote.compute_seconds for vote in self.votes)
        self._quorum.longest_call_seconds = max(self._quorum.longest_call_seconds, slowest)
        self._quorum.longest_wall_seconds = max(self._quorum.longest_wall_seconds, self.votes[0].wall_seconds)
        if self.view.epoch and self.view.call == self._call:
            self.monitor.log_resumed(time.monotonic() - self._call_started)
        if is_step:
            self.replica.is_diverged = any(vote.first_nan for vote in self.votes)
        self._call_started = math.inf
        self.monitor.observe(self._call, self.votes, is_step)

    def _announce_exception(self, description: list[Any]) -> None:
        exceptions = self.network.heartbeats[self.network.number].exceptions | {self._call: description}
        self.network.announce(exceptions=dict(list(exceptions.items())[-_MAX_ANNOUNCED_EXCEPTIONS:]))
        self._history.add(self._call, {"error": description})

    def _check_wait(self, awaited: int) -> None:
        """Raises PeerError or Retry if there is no point in waiting for that worker's message any longer."""
        network = self.network
        for number in self.view.members:
            if description := network.heartbeats[number].exceptions.get(self._call):
                classes, text = description
                raise PeerError(errors.rebuilt(classes, f"on {network.workers[number].name}: {text}"))
        self._compute_seconds = max(self.comm.last_post - self._attempt_started - self.comm.waited_seconds, 0)
        if (
            self._quorum.is_outdated(self.view, self._call)
            or not network.link_towards(awaited).is_up
            or self._quorum.absence(awaited, self._compute_seconds)
        ):
            raise Retry([])
        if (group := self.comm.collectives) and (group.failure or self._quorum.is_stuck(self.view)):
            raise Retry([Reason(Fault.CUT_LINK, (), {"process group": group.failure or "it is stuck"})])

    def _change_view(self, reasons: list[Reason]) -> None:
        """Returns once this worker is a member of a new view. Raises Stopped."""
        number = self.network.number
        is_stale = not self.has_current_weights
        request = ViewRequest(self.view.epoch, self._call, is_stale, reasons, dict(self.network.received))
        self.comm.is_waiting = True
        view = self._quorum.agree(self.view, request, self._compute_seconds)
        self.comm.is_waiting = False
        while True:
            self._install(view)
            is_blamed = any(e.fault is Fault.WRONG_WEIGHTS and e.location == (number,) for e in view.events)
            misses_calls = not (number in view.members or (view.stop_reason and self._call == view.call))
            if is_blamed or misses_calls or number in view.lagging:
                self.has_current_weights = False
            if view.stop_reason:
                raise Stopped(view.stop_reason)
            if number in view.members:
                return
            view = self._quarantine.serve(view, self._call)

    def _install(self, view: MembershipView) -> None:
        old = self.view
        self.view = view
        network = self.network
        is_member = network.number in view.members
        self._is_transfer_due = True
        is_relaying = is_member and view.is_relaying
        network.next_hops = (
            first_hops(network.number, view.members, view.avoided_links) if is_relaying else {}
        )
        network.announce(view=view, view_request=None, rejoin_request=None)
        self.monitor.log_traffic(f"{old.epoch}.end")
        self.monitor.begin(view)
        self.monitor.log_faults(str(view.epoch), view.events)
        if is_member:
            self.comm.regroup(view.members, view.epoch)
        else:
            self.comm.close()
        # A worker that missed a call lacks what the others cached in it, so then all start afresh too.
        if old.members != view.members or old.row_shares() != view.row_shares() or view.lagging:
            self.replica.forget_shards()
            self.context.end()
            self.context = ShardContext(self.comm, math.gcd(self.context.slices, len(view.members)))
            self._local_graph = None

    def _catch_up(self) -> bool:
        """Brings the lagging members up to date. Returns True while this worker must replay calls to get there."""
        if self._is_transfer_due:
            self._transfer.run(self.view, {"slices": self.context.slices, "baseline": self.monitor.baseline})
            self._is_transfer_due = False
        if self._call < self.view.call:
            return True
        if state := self._transfer.adopt(self._call):
            self.context.slices = state["slices"]
            self.has_current_weights = True
            if state["baseline"] != self.monitor.baseline:
                self.monitor.baseline = state["baseline"]
                self.monitor.begin(self.view)
        assert self.has_current_weights
        self.comm.begin(self._call)
        return False
