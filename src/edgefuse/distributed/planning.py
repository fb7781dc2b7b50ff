"""Keeps the figures of a job's last step, predicts from them, and picks the mesh."""

import dataclasses
import json
from typing import Any

from edgefuse.core import limits
from edgefuse.distributed import costs
from edgefuse.distributed.costs import Candidate, Measured, Prediction
from edgefuse.distributed.geometry import Survey
from edgefuse.distributed.team import Team
from edgefuse.distributed.tensor.programs import Use
from edgefuse.distributed.tensor.spaces import World

STEADY_AFTER = 2  # steps: the first prepares the graph and compiles
_WORTH_CHANGING = 0.95


class Planner:
    def __init__(self, team: Team, fixed_bytes: int) -> None:
        self._team, self._fixed_bytes = team, fixed_bytes
        self._world: World | None = None
        self._uses, self._steps = list[Use](), 0
        self.traffic: dict[str, int] = {}
        self.link: tuple[float, float] | None = None  # bytes a second out of a worker, and the latency

    def note_step(self, gradient_bytes: int) -> None:
        team, votes = self._team, self._team.votes
        labels = sorted({label for vote in votes for label in vote["sent"]} - {"health"})
        self.traffic = {label: sum(vote["sent"].get(label, 0) for vote in votes) for label in labels}
        seconds, each = (
            max(vote["seconds"] for vote in votes),
            {k: v / len(votes) for k, v in self.traffic.items()},
        )
        if self._world is not team.world or self._measured.slices != team.world.slices:
            self._world, self._steps = team.world, 0
        elif self._steps >= STEADY_AFTER:  # the tuner's compiling and the machine's other work only ever add
            seconds = min(seconds, self._measured.compute_seconds * 1.05)
        self._uses, self._steps = team.world.uses, self._steps + 1
        self._measured: Measured = Measured(
            workers=len(votes),
            slices=team.world.slices,
            compute_seconds=seconds,
            fixed_bytes=self._fixed_bytes,
            peak_bytes=max(vote["peak"] for vote in votes),
            gradient_bytes=gradient_bytes,
            gathered_bytes=each.get("gathers", 0),
            other_bytes=each.get("sums", 0) + each.get("other", 0),
            other_rounds=sum(
                count for label, count in team.group.rounds.items() if label not in ("rows", "health")
            ),
        )

    @property
    def is_ready(self) -> bool:
        return self._world is self._team.world and self._steps >= STEADY_AFTER

    def predict(self, workers: int | None, bandwidth: float | None, latency: float | None) -> dict[str, Any]:
        """Inside a call. Plain data, which `as_prediction` takes."""
        group, own = self._team.group, self.link or (1e9, 1e-4)
        if not self.is_ready:
            raise RuntimeError(f"a prediction starts from real steps on this mesh; take {STEADY_AFTER} first")
        if bandwidth is None and self.link is None and (workers or 1) > 1:
            raise ValueError('one worker has no link to measure; pass a bandwidth such as "25Gbit/s"')
        surveys = {
            name: Survey(graph) for name, graph in {use.graph.name: use.graph for use in self._uses}.items()
        }
        link = (bandwidth or own[0], own[1] if latency is None else latency)

        def predicted() -> bytes:
            prediction = costs.predict(self._uses, surveys, self._measured, workers or group.size, *link)
            return json.dumps(dataclasses.asdict(prediction)).encode()

        return json.loads(group.broadcast(predicted, 0))

    def choose(self) -> dict[str, Any] | None:
        """Inside a call. The prediction, and the slices of the fastest mesh that fits; None if it is too early."""
        if not self.is_ready:
            return None
        fields, slices = self.predict(None, None, None), self._team.world.slices
        network = self._team.network
        workers_here = sum(
            each.address == network.workers[network.number].address for each in network.workers
        )
        room = min(self._team.group.share(limits.total_memory() / workers_here))
        candidates = as_prediction(fields).candidates
        fitting = [each for each in candidates if each.memory_bytes <= room]
        best = fitting[0] if fitting else min(candidates, key=lambda each: each.memory_bytes)
        current = next((each for each in fitting if each.mesh.endswith(f"x{slices}")), None)
        if current is None or best.seconds < _WORTH_CHANGING * current.seconds:
            slices = int(best.mesh.partition("x")[2])
        return {"prediction": fields, "slices": slices}


def as_prediction(fields: dict[str, Any]) -> Prediction:
    candidates = tuple(Candidate(**each) for each in fields["candidates"])
    return Prediction(fields["workers"], fields["bandwidth"], fields["latency"], candidates)
