"""Keeps the figures of a job's last step, predicts from them, and picks the mesh. `Job` calls it."""

import dataclasses
import json
from typing import Any

from edgefuse.core import limits
from edgefuse.distributed import costs
from edgefuse.distributed.comm.speed import LinkSpeed
from edgefuse.distributed.geometry import GraphSample
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.prediction import Candidate, Prediction
from edgefuse.distributed.tensor.programs import KernelCall
from edgefuse.distributed.tensor.row_sharding import ShardContext

WARM_UP_STEPS = 2  # the first prepares the graph and compiles
_MAX_TIME_RATIO_TO_SWITCH = 0.95
_DEFAULT_LINK = LinkSpeed(1e9, 1e-4)


class Planner:
    def __init__(self, group: ProcessGroup, fixed_bytes: int, link: LinkSpeed | None) -> None:
        self._group, self._fixed_bytes, self._link = group, fixed_bytes, link
        self._context: ShardContext | None = None
        self._kernel_calls: list[KernelCall] = []
        self._steps = 0  # on this mesh
        self.traffic: dict[str, int] = {}

    def record_step(self, gradient_bytes: int) -> None:
        context, votes = self._group.context, self._group.votes
        labels = sorted({label for vote in votes for label in vote.sent_bytes} - {"health"})
        self.traffic = {label: sum(vote.sent_bytes.get(label, 0) for vote in votes) for label in labels}
        seconds = max(vote.compute_seconds for vote in votes)
        if self._context is not context or self._measured.slices != context.slices:
            self._context = context
            self._steps = 0
        elif self._steps >= WARM_UP_STEPS:  # the tuner's compiling and the machine's other work only ever add
            seconds = min(seconds, self._measured.compute_seconds * 1.05)
        self._kernel_calls = context.kernel_calls
        self._steps += 1
        rounds = context.comm.rounds
        self._measured: costs.MeasuredStep = costs.MeasuredStep(
            workers=len(votes),
            slices=context.slices,
            compute_seconds=seconds,
            fixed_bytes=self._fixed_bytes,
            peak_bytes=max(vote.peak_bytes for vote in votes),
            gradient_bytes=gradient_bytes,
            gathered_bytes=self.traffic.get("gathers", 0) / len(votes),
            other_bytes=(self.traffic.get("sums", 0) + self.traffic.get("other", 0)) / len(votes),
            other_rounds=rounds.total() - rounds["rows"] - rounds["health"],
        )

    @property
    def _is_warm(self) -> bool:
        return self._context is self._group.context and self._steps >= WARM_UP_STEPS

    def predict(self, workers: int | None, bandwidth: float | None, latency: float | None) -> dict[str, Any]:
        """A collective. It returns plain data for `as_prediction`, since a call's result may have to be replayed."""
        comm = self._group.comm
        if not self._is_warm:
            raise RuntimeError(
                f"a prediction starts from real steps on this mesh; take {WARM_UP_STEPS} first"
            )
        if bandwidth is None and self._link is None and (workers or 1) > 1:
            raise ValueError('one worker has no link to measure; pass a bandwidth such as "25Gbit/s"')
        graphs = {call.graph.name: call.graph for call in self._kernel_calls}
        samples: dict[object, GraphSample] = {name: GraphSample(graph) for name, graph in graphs.items()}
        own = self._link or _DEFAULT_LINK
        link = LinkSpeed(bandwidth or own.bandwidth, own.latency if latency is None else latency)
        count = workers or comm.size

        def predicted() -> bytes:
            found = costs.candidates(self._kernel_calls, samples, self._measured, count, link)
            rows = [[slices, dataclasses.astuple(each)] for slices, each in found.items()]
            return json.dumps(rows).encode()

        return {"workers": count, "link": list(link), "by slices": json.loads(comm.broadcast(predicted, 0))}

    def choose(self) -> tuple[dict[str, Any], int] | None:
        """A collective. The prediction and the slices of the fastest mesh that fits, or None if it is too early."""
        if not self._is_warm:
            return None
        fields = self.predict(None, None, None)
        network = self._group.network
        address = network.workers[network.number].address
        workers_here = sum(each.address == address for each in network.workers)
        room = min(self._group.comm.all_gather_object(limits.total_memory() / workers_here))
        meshes = {slices: Candidate(*each) for slices, each in fields["by slices"]}
        seconds = {slices: each.seconds for slices, each in meshes.items() if each.memory_bytes <= room}
        if not seconds:
            return fields, min(meshes, key=lambda slices: meshes[slices].memory_bytes)
        current = self._group.context.slices
        best = min(seconds, key=seconds.__getitem__)
        stays = current in seconds and seconds[best] >= _MAX_TIME_RATIO_TO_SWITCH * seconds[current]
        return fields, current if stays else best


def as_prediction(fields: dict[str, Any]) -> Prediction:
    candidates = sorted((Candidate(*each) for _, each in fields["by slices"]), key=lambda each: each.seconds)
    bandwidth, latency = fields["link"]
    return Prediction(fields["workers"], bandwidth, latency, tuple(candidates))
