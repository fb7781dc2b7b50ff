"""Keeps the figures of a job's last step, predicts from them, and picks the mesh. `Job` calls it."""

from dataclasses import dataclass, field

from edgefuse.core import limits
from edgefuse.distributed import costs
from edgefuse.distributed.comm import wire
from edgefuse.distributed.comm.speed import LinkSpeed
from edgefuse.distributed.errors import say
from edgefuse.distributed.geometry import GraphSample
from edgefuse.distributed.membership.process_group import Call, ProcessGroup
from edgefuse.distributed.prediction import Prediction
from edgefuse.distributed.tensor.row_sharding import ShardContext

WARM_UP_STEPS = 2  # the first prepares the graph and compiles
_MAX_TIME_RATIO_TO_SWITCH = 0.95
_DEFAULT_LINK = LinkSpeed(1e9, 1e-4)


@dataclass
class Planner:
    group: ProcessGroup
    fixed_bytes: int  # resident before the job
    link: LinkSpeed | None
    chooses_at: int | None  # the step before which it picks the mesh, if it is to
    traffic: dict[str, int] = field(default_factory=dict)
    _context: ShardContext | None = None
    _steps: int = 0  # on this mesh

    def record_step(self) -> None:
        context = self.group.context
        votes = self.group.votes
        labels = sorted({label for vote in votes for label in vote.sent_bytes} - {"health"})
        self.traffic = {label: sum(vote.sent_bytes.get(label, 0) for vote in votes) for label in labels}
        seconds = max(vote.compute_seconds for vote in votes)
        if self._context is not context or self._measured.slices != context.slices:
            self._context = context
            self._steps = 0
        elif self._steps >= WARM_UP_STEPS:  # the tuner's compiling and the machine's other work only ever add
            seconds = min(seconds, self._measured.compute_seconds * 1.05)
        self._steps += 1
        rounds = context.comm.rounds
        self._measured: costs.MeasuredStep = costs.MeasuredStep(
            calls=context.kernel_calls,
            workers=len(votes),
            slices=context.slices,
            compute_seconds=seconds,
            fixed_bytes=self.fixed_bytes,
            peak_bytes=max(vote.peak_bytes for vote in votes),
            gradient_bytes=sum(p.grad.nbytes for p in self.group.replica.parameters() if p.grad is not None),
            gathered_bytes=self.traffic.get("gathers", 0) / len(votes),
            other_bytes=(self.traffic.get("sums", 0) + self.traffic.get("other", 0)) / len(votes),
            other_rounds=rounds.total() - rounds["rows"] - rounds["health"],
        )

    @property
    def _is_warm(self) -> bool:
        return self._context is self.group.context and self._steps >= WARM_UP_STEPS

    def predict(
        self, call: Call, workers: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction:
        return wire.decode(Prediction, call(lambda: self._predicted(workers, bandwidth, latency)).encode())

    def _predicted(self, workers: int | None, bandwidth: float | None, latency: float | None) -> str:
        """A collective. It returns JSON, since a call's result may have to be replayed."""
        comm = self.group.comm
        if not self._is_warm:
            raise RuntimeError(
                f"a prediction starts from real steps on this mesh; take {WARM_UP_STEPS} first"
            )
        if bandwidth is None and self.link is None and (workers or 1) > 1:
            raise ValueError('one worker has no link to measure; pass a bandwidth such as "25Gbit/s"')
        graphs = {call.graph.name: call.graph for call in self._measured.calls}
        samples = {name: GraphSample(graph) for name, graph in graphs.items()}
        own = self.link or _DEFAULT_LINK
        link = LinkSpeed(bandwidth or own.bandwidth, own.latency if latency is None else latency)
        arguments = (self._measured, samples, workers or comm.size, link)
        return comm.broadcast(lambda: wire.encode(costs.predict(*arguments)), 0).decode()

    def choose_if_due(self, call: Call) -> None:
        """Before a step, on all workers. It waits for a later one while the figures are not warm."""
        group = self.group
        if group.replica.step != self.chooses_at:
            return
        found = call(lambda: (self._predicted(None, None, None), self._room()) if self._is_warm else None)
        self.chooses_at = group.replica.step + 1 if found is None else None
        if found is None or group.was_replayed:
            return
        text, room = found
        prediction = wire.decode(Prediction, text.encode())
        group.context.set_slices(_best_slices(prediction, room, group.context.slices))
        if group.is_first:
            say(str(prediction))
            say(f"the mesh is {group.context.mesh}")

    def _room(self) -> float:
        """A collective. The least memory that any worker has to itself."""
        network = self.group.network
        address = network.workers[network.number].address
        workers_here = sum(each.address == address for each in network.workers)
        return min(self.group.comm.all_gather_object(limits.total_memory() / workers_here))


def _best_slices(prediction: Prediction, room: float, current: int) -> int:
    """Those of the fastest mesh that fits, unless it gains too little on the current one."""
    seconds = {each.slices: each.seconds for each in prediction.candidates if each.memory_bytes <= room}
    if not seconds:
        return min(prediction.candidates, key=lambda each: each.memory_bytes).slices
    best = min(seconds, key=seconds.__getitem__)
    stays = current in seconds and seconds[best] >= _MAX_TIME_RATIO_TO_SWITCH * seconds[current]
    return current if stays else best
