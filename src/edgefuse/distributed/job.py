"""What `shard` returns."""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from edgefuse.core import compat
from edgefuse.core.trees import map_tensors
from edgefuse.distributed import costs, planning
from edgefuse.distributed.costs import Prediction
from edgefuse.distributed.council import Stopped
from edgefuse.distributed.health.voting import WeightsDiffer
from edgefuse.distributed.planning import Planner
from edgefuse.distributed.recovery.checkpointer import Checkpointer
from edgefuse.distributed.shutdown import Shutdown
from edgefuse.distributed.team import Team
from edgefuse.distributed.tensor.factories import Stepping
from edgefuse.distributed.tensor.placing import whole
from edgefuse.distributed.tensor.sharded import CannotShard
from edgefuse.distributed.training import Training

T = TypeVar("T")


class Job:
    """Every worker makes the same calls of it, in the same order."""

    def __init__(
        self,
        team: Team,
        training: Training,
        planner: Planner,
        checkpointer: Checkpointer,
        chooses_mesh: bool,
        before_step: Callable[[int], None],
        closing: ExitStack,
    ) -> None:
        self._team, self._training, self._planner, self._before_step = team, training, planner, before_step
        self._checkpointer, self._evaluations = checkpointer, 0
        self._is_in_loop = self._is_after_loop = False  # the one that `steps` drives
        self._chooses_at = (
            training.step + planning.STEADY_AFTER if chooses_mesh and team.network.links else None
        )
        self._shutdown = Shutdown(team, checkpointer, closing)
        weakref.finalize(self, checkpointer.close).atexit = False  # a job that was dropped frees its folder

    @property
    def is_first(self) -> bool:
        """True on one worker, to print and to log. Another takes its place if it is lost."""
        return self._team.network.number == self._team.decree.first and self._team.is_current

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
        return dict(self._planner.traffic)

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from where training stands. It saves a checkpoint however the loop ends."""
        self._is_in_loop, self._is_after_loop = True, False
        try:
            for step in range(self.steps_done, count):
                self._checkpointer.at_top(self._call)
                yield step
            self._checkpointer.at_top(self._call, is_last=True)
            self._is_after_loop = True
        finally:
            self._is_in_loop = False
            self._checkpointer.save_alone()
        self._checkpointer.masks.note_end_of_loop()

    def step(self, closure: Callable[[Any], Tensor]) -> float:
        """One step of training. `closure(data)` returns the loss, and this does the rest.

        The tensors of `data` look whole, but each worker holds only its rows. The closure may run more than once.
        """
        training, optimiser = self._training, self._training.optimiser
        if optimiser is None:
            raise RuntimeError("there is no optimiser; pass one to shard, or call evaluate")
        checkpointer = self._checkpointer
        if checkpointer.snapshots.has_stepped or not self._is_in_loop:  # the script has a loop of its own
            checkpointer.at_top(self._call)
        if training.step == self._chooses_at:
            self._choose_mesh()
        self._before_step(training.step)

        def work() -> float:
            training.clear_gradients()
            loss = self._run(closure)
            checkpointer.masks.check_step(self._team.world.outside_masks)
            return training.backward(loss, self._team.group)

        with checkpointer.snapshots.in_call():
            loss = self._call(work, "step")
            if not self._team.was_replayed:
                optimiser.step()
                checkpointer.masks.note_step(self._team.world.outside_masks)
                self._planner.note_step(
                    sum(each.grad.nbytes for each in training.parameters() if each.grad is not None)
                )
            training.step, self._evaluations = training.step + 1, 0
            checkpointer.snapshots.after_step()
        return loss

    def evaluate(self, closure: Callable[[Any], T]) -> T:
        """`closure(data)` without gradients. Every worker gets the result, in which tensors have all their rows."""

        def work() -> T:
            with torch.no_grad():
                result = map_tensors(whole, self._run(closure))
            if self._is_after_loop:
                self._checkpointer.masks.check_last_evaluation(self._team.world.outside_masks)
            return result

        self._evaluations += 1
        with self._checkpointer.snapshots.in_call():
            return self._call(work, self._evaluations)

    def predict(
        self, workers: int | None = None, bandwidth: str | None = None, latency: float | None = None
    ) -> Prediction:
        """The time, memory and traffic of a step on each mesh of so many `workers`, from the last steps here.

        `bandwidth` is out of one worker, such as "25Gbit/s", and `latency` in seconds. All default to this job's.
        """
        if not (workers is None or (isinstance(workers, int) and 1 <= workers <= 4096)):
            raise ValueError(f"workers must be from 1 to 4096, but is {workers!r}")
        if not (latency is None or 0 <= latency < math.inf):
            raise ValueError(f"latency must be 0 or more seconds, but is {latency!r}")
        rate = None if bandwidth is None else costs.parse_bandwidth(bandwidth)
        return planning.as_prediction(self._call(lambda: self._planner.predict(workers, rate, latency)))

    def save(self) -> Path:
        """Writes a checkpoint now, once on each machine, and returns its path."""
        if self._training.optimiser is None:
            raise RuntimeError("a job without an optimiser only reads checkpoints; pass one to shard")
        if self._checkpointer.folder is None:
            raise RuntimeError("there is no folder for checkpoints; pass checkpoints= to shard")
        return self._checkpointer.save_now(self._call)

    def close(self) -> None:
        """Saves the finished steps, and ends the links and the patch.

        It happens by itself at exit, and at the end of a `with` block.
        """
        self._shutdown.at_exit()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._shutdown.close(has_finished=kind is None)

    def _call(self, work: Callable[[], T], purpose: object = None) -> T:
        if self._shutdown.is_closed:
            raise RuntimeError("this job has been closed")
        try:
            return self._team.call(work, purpose)
        except WeightsDiffer:
            self._checkpointer.snapshots.discard()
            raise
        except Stopped as stop:
            outcome = self._shutdown.stop(str(stop))
            raise Stopped(f"training stops after {self.steps_done} steps: {stop}. {outcome}") from None

    def _run(self, closure: Callable[[Any], T]) -> T:
        holding = self._team.holding
        data = holding.data()
        with Stepping(self._team.world), compat.without_compiling():
            result = closure(data)
        if name := holding.changed():
            raise CannotShard(
                f"this model cannot be sharded: it changes data.{name} in place, so no step could be redone"
            )
        return result

    def _choose_mesh(self) -> None:
        choice = self._call(self._planner.choose)
        self._chooses_at = self.steps_done + 1 if choice is None else None
        if choice is None or self._team.was_replayed:
            return
        self._team.world.cut_into(choice["slices"])
        if self.is_first:
            sys.stderr.write(
                f"edgefuse: {planning.as_prediction(choice['prediction'])}\nedgefuse: the mesh is {self.mesh}\n"
            )
