"""`shard`, and the job that it returns."""

import atexit
import contextlib
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from edgefuse.distributed import checkpoints as stored
from edgefuse.distributed import costs
from edgefuse.distributed.costs import Candidate, Measured, Prediction
from edgefuse.distributed.data.holding import pieces_of
from edgefuse.distributed.geometry import Survey
from edgefuse.distributed.net import speed
from edgefuse.distributed.net.network import Network
from edgefuse.distributed.net.rendezvous import Meeting
from edgefuse.distributed.team import Team
from edgefuse.distributed.tensors.calls import mapped
from edgefuse.distributed.tensors.factories import Stepping
from edgefuse.distributed.tensors.placing import whole
from edgefuse.distributed.tensors.programs import Use
from edgefuse.distributed.tensors.sharded import CannotShard
from edgefuse.distributed.training import Training
from edgefuse.pyg.patching import patch

T = TypeVar("T")

_CHOSEN_AFTER = 2  # steps: the first compiles, and the tuner starts in the third
_WORTH_CHANGING = 0.95


def shard(
    data: Any,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer | None = None,
    *,
    mesh: str = "auto",
    seed: int | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 100,
    also: Sequence[Any] = (),
    timeout: float = 6.0,
) -> "Job":
    """Deals a graph out to the workers that `torchrun` started, or gives it all to this process if there are none.

    `data` is a PyG `Data` or `HeteroData`, or a folder that `partition` wrote. `mesh` is graph parts by feature
    slices, such as "4x2". Every worker takes the first one's weights, and its `seed`, which is torch's by default.

    With a folder for `checkpoints`, training resumes from the newest sound one there, and saves one every
    `checkpoint_every` steps. They also hold the objects in `also`, such as a scheduler. A link that is silent for
    `timeout` seconds counts as cut.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch Module, but is {type(model).__name__}; the order is data, model, optimiser"
        )
    if isinstance(optimiser, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise CannotShard(
            f"{type(optimiser).__name__} cannot be sharded: a step has one backward, with dense gradients"
        )
    if not (isinstance(checkpoint_every, int) and checkpoint_every >= 1 and 0.5 <= timeout < math.inf):
        raise ValueError(
            f"checkpoint_every must be at least 1 and timeout 0.5, but are {checkpoint_every!r} and {timeout!r}"
        )
    if any(not hasattr(each, "load_state_dict") for each in also):
        raise TypeError("each object in `also` needs state_dict and load_state_dict")
    slices = _slices_of(mesh, int(os.environ.get("WORLD_SIZE", "1")))
    training = Training(model, optimiser, tuple(also), torch.initial_seed() if seed is None else int(seed))
    return Job(
        data,
        training,
        slices,
        None if checkpoints is None else Path(checkpoints).absolute(),
        checkpoint_every,
        timeout,
    )


def _slices_of(mesh: object, workers: int) -> int | None:
    if mesh == "auto":
        return None
    match = re.fullmatch(r"(\d+)x(\d+)", str(mesh))
    if not match:
        raise ValueError(
            f'mesh must be "auto", or graph parts by feature slices such as "4x2", but is {mesh!r}'
        )
    if int(match[1]) * int(match[2]) != workers:
        raise ValueError(
            f"a {mesh} mesh needs {int(match[1]) * int(match[2])} workers, but there are {workers}; "
            "start that many with torchrun, or change the mesh"
        )
    return int(match[2])


class Job:
    """Every worker makes the same calls of it, in the same order."""

    def __init__(
        self,
        data: Any,
        training: Training,
        slices: int | None,
        folder: Path | None,
        every: int,
        timeout: float,
    ) -> None:
        self._training, self._folder, self._every, self._is_auto = training, folder, every, slices is None
        self._fixed_bytes, self._evaluations, self._steps_here = psutil.Process().memory_info().rss, 0, 0
        self._record: tuple[list[Use], Measured] | None = None
        self._link: tuple[float, float] | None = None
        self._traffic: dict[str, int] = {}
        meeting = Meeting()
        source, digest = pieces_of(data, meeting)
        meeting.close()
        self._closing: contextlib.ExitStack | None = contextlib.ExitStack()
        self._closing.enter_context(patch())
        network = Network(meeting, timeout)
        self._closing.callback(network.close)
        self._closing.callback(training.forget_shards)
        atexit.register(self.close)
        try:
            network.await_links()
            self._team = Team(network, source, training)
            self._team.world.slices = slices or 1
            first = stored.encoded(training.state())
            state, path = self._team.call(lambda: self._start(digest, first))
            try:
                training.adopt(stored.decoded(state))
            except ValueError as error:
                raise ValueError(f"cannot start from {path}: {error}") from None
        except BaseException:
            self.close()
            raise
        self._saved = training.step

    def _start(self, digest: str, own_state: bytes) -> tuple[bytes, str]:
        group = self._team.group
        step, content, refused = stored.newest(self._folder) if self._folder else (-1, b"", [])
        found = group.share(
            {"data": digest, "step": step, "refused": refused, "slices": self._team.world.slices}
        )
        for name, what in (("data", "different data"), ("slices", "different meshes")):
            if any(each[name] != found[0][name] for each in found):
                raise ValueError(f"the workers were given {what}; each must pass the same to shard")
        newest, refused = (
            max(range(group.size), key=lambda rank: found[rank]["step"]),
            [r for each in found for r in each["refused"]],
        )
        if found[newest]["step"] < 0 and refused:
            raise ValueError(f"no checkpoint is sound ({refused[0]}); move them away to start anew")
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._team.holding.data()
        if group.size > 1:
            self._link = speed.measure(group)
        origin = (
            f"the checkpoint of step {found[newest]['step']}"
            if found[newest]["step"] >= 0
            else "the first worker's model"
        )
        return group.broadcast(lambda: content or own_state, newest), origin

    @property
    def is_first(self) -> bool:
        """True on one worker, to print and to log."""
        return self._team.group.rank == 0

    @property
    def steps_done(self) -> int:
        """Those before the checkpoint that the job resumed from count too."""
        return self._training.step

    @property
    def mesh(self) -> str:
        return f"{self._team.group.size // self._team.world.slices}x{self._team.world.slices}"

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes that all workers sent in the last step, by what they were for."""
        return dict(self._traffic)

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from where training stands. It saves a checkpoint at the end."""
        yield from range(self.steps_done, count)
        if self._folder and self._saved != self.steps_done:
            self.save()

    def step(self, closure: Callable[[Any], Tensor]) -> float:
        """One step of training. `closure(data)` returns the loss, and this does the rest.

        The tensors of `data` look whole, but each worker holds only its rows. The closure may run more than once.
        """
        training, optimiser = self._training, self._training.optimiser
        if optimiser is None:
            raise RuntimeError("there is no optimiser; pass one to shard, or call evaluate")
        if self._folder and training.step // self._every > self._saved // self._every:
            self.save()  # only now, since the caller's scheduler steps after ours
        if self._is_auto and self._steps_here == _CHOSEN_AFTER and self._team.group.size > 1:
            self._choose_mesh()

        def work() -> float:
            training.clear_gradients()
            return training.backward(self._run(closure), self._team.group)

        loss = self._call(work, "step")
        optimiser.step()
        training.step, self._steps_here, self._evaluations = training.step + 1, self._steps_here + 1, 0
        self._note_step()
        return loss

    def evaluate(self, closure: Callable[[Any], T]) -> T:
        """`closure(data)` without gradients. Every worker gets the result, in which tensors have all their rows."""

        def work() -> T:
            with torch.no_grad():
                return mapped(whole, self._run(closure))

        self._evaluations += 1
        return self._call(work, self._evaluations)

    def _call(self, work: Callable[[], T], purpose: object = None) -> T:
        if self._closing is None:
            raise RuntimeError("this job has been closed")
        return self._team.call(work, purpose)

    def _run(self, closure: Callable[[Any], T]) -> T:
        holding = self._team.holding
        data = holding.data()
        with Stepping(self._team.world), torch.compiler.set_stance("force_eager"):
            result = closure(data)
        if name := holding.changed():
            raise CannotShard(
                f"this model cannot be sharded: it changes data.{name} in place, so a step could not be redone"
            )
        return result

    def _note_step(self) -> None:
        team, votes = self._team, self._team.votes
        labels = {label for vote in votes for label in vote["sent"]}
        self._traffic = {label: sum(vote["sent"].get(label, 0) for vote in votes) for label in sorted(labels)}
        each = {label: count / len(votes) for label, count in self._traffic.items()}
        measured = Measured(
            workers=len(votes),
            slices=team.world.slices,
            compute_seconds=max(vote["seconds"] for vote in votes),
            fixed_bytes=self._fixed_bytes,
            peak_bytes=max(vote["peak"] for vote in votes),
            gradient_bytes=sum(p.grad.nbytes for p in self._training.parameters() if p.grad is not None),
            gathered_bytes=each.get("gathers", 0),
            other_bytes=each.get("sums", 0) + each.get("other", 0),
            other_rounds=sum(count for label, count in team.group.rounds.items() if label != "rows"),
        )
        if self._record and self._steps_here > _CHOSEN_AFTER and self._record[1].slices == measured.slices:
            # The tuner's compiling and the machine's other work only ever add.
            seconds = min(measured.compute_seconds, self._record[1].compute_seconds * 1.05)
            measured = dataclasses.replace(measured, compute_seconds=seconds)
        self._record = team.world.uses, measured

    def predict(
        self, workers: int | None = None, bandwidth: str | None = None, latency: float | None = None
    ) -> Prediction:
        """The time, memory and traffic of a step on each mesh of so many `workers`, from the last steps here.

        `bandwidth` is out of one worker, such as "25Gbit/s", and `latency` in seconds. All default to this job's.
        """
        if self._record is None or self._steps_here < _CHOSEN_AFTER:
            raise RuntimeError(f"a prediction starts from real steps; take {_CHOSEN_AFTER} first")
        count = self._team.group.size if workers is None else workers
        if not (
            isinstance(count, int) and 1 <= count <= 4096 and (latency is None or 0 <= latency < math.inf)
        ):
            raise ValueError(
                f"workers must be from 1 to 4096 and latency at least 0, but are {workers!r} and {latency!r}"
            )
        if bandwidth is None and self._link is None and count > 1:
            raise ValueError('one worker has no link to measure; pass a bandwidth such as "25Gbit/s"')
        own = self._link or (1e9, 1e-4)
        link = (
            own[0] if bandwidth is None else costs.parse_bandwidth(bandwidth),
            own[1] if latency is None else latency,
        )
        uses, measured = self._record

        def work() -> Prediction:
            surveys = {
                name: Survey(graph) for name, graph in {use.graph.name: use.graph for use in uses}.items()
            }

            def predicted() -> bytes:
                return json.dumps(
                    dataclasses.asdict(costs.predict(uses, surveys, measured, count, *link))
                ).encode()

            fields = json.loads(self._team.group.broadcast(predicted, 0))
            return Prediction(
                **fields | {"candidates": tuple(Candidate(**each) for each in fields["candidates"])}
            )

        return self._call(work)

    def _choose_mesh(self) -> None:
        prediction = self.predict()
        room = self._call(lambda: min(self._team.group.share(_memory_a_worker())))
        fitting = [each for each in prediction.candidates if each.memory_bytes <= room]
        best = fitting[0] if fitting else min(prediction.candidates, key=lambda each: each.memory_bytes)
        current = next((each for each in fitting if each.mesh == self.mesh), None)
        if current is None or best.seconds < _WORTH_CHANGING * current.seconds:
            self._team.world.slices = int(best.mesh.partition("x")[2])
            for kind in ("layout", "sides", "kept rows", "kept edges"):
                self._team.world.forget(kind)
        if self.is_first:
            sys.stderr.write(f"edgefuse: {prediction}\nedgefuse: the mesh is {self.mesh}\n")

    def save(self) -> Path:
        """Writes a checkpoint now, once on each machine, and returns its path."""
        if self._folder is None:
            raise RuntimeError("there is no folder for checkpoints; pass checkpoints= to shard")
        folder, content, network = self._folder, stored.encoded(self._training.state()), self._team.network

        def work() -> Path:
            here = [
                n
                for n in self._team.group.members
                if network.workers[n].address == network.workers[network.number].address
            ]
            if here[0] == network.number:
                stored.save(folder, self.steps_done, content)
            return stored.path_for(folder, self.steps_done)

        path, self._saved = self._call(work), self.steps_done
        return path

    def close(self) -> None:
        """Ends the links and the patch. It happens by itself at exit, and at the end of a `with` block."""
        closing, self._closing = self._closing, None
        if closing is not None:
            atexit.unregister(self.close)
            closing.close()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _memory_a_worker() -> float:
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
