"""`Job`, which `shard` returns: the user's handle for steps, evaluations, predictions and checkpoints."""

import atexit
import functools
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
from edgefuse.distributed.errors import Stopped, WeightsDiffer
from edgefuse.distributed.planner import Planner
from edgefuse.distributed.prediction import Prediction, parse_bandwidth
from edgefuse.distributed.recovery.checkpointer import Checkpointer
from edgefuse.distributed.tensor.factories import FactoryMode
from edgefuse.distributed.tensor.placement import full_tensor
from edgefuse.distributed.tensor.sharded import CannotShard

T = TypeVar("T")


class Job:
    """Every worker makes the same calls of it, in the same order."""

    def __init__(
        self, planner: Planner, checkpointer: Checkpointer, drills: Callable[[int], None], closing: ExitStack
    ) -> None:
        self._group = planner.group
        self._planner = planner
        self._checkpointer = checkpointer
        self._start_drills = drills
        self._evaluations = 0  # since the last step
        self._is_in_loop = self._is_after_loop = False  # the loop that `steps` drives
        self._end = functools.partial(_end, checkpointer, closing)  # no method, which would keep this alive
        atexit.register(self._end)
        closing.callback(atexit.unregister, self._end)
        weakref.finalize(self, checkpointer.close).atexit = False  # a job that was dropped frees its folder

    @property
    def is_first(self) -> bool:
        """True on one worker, to print and to log. Another takes its place if it is lost."""
        return self._group.is_first

    @property
    def steps_done(self) -> int:
        """Those before the checkpoint that the job resumed from count too."""
        return self._group.replica.step

    @property
    def mesh(self) -> str:
        return self._group.context.mesh

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes that all workers sent in the last step, by what they were for."""
        return dict(self._planner.traffic)

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from where training stands. It saves a checkpoint however the loop ends."""
        self._is_in_loop = True
        self._is_after_loop = False
        try:
            for step in range(self.steps_done, count):
                self._checkpointer.start_iteration(self._call)
                yield step
            self._checkpointer.start_iteration(self._call, is_last=True)
            self._is_after_loop = True
        finally:
            self._is_in_loop = False
            self._checkpointer.save_alone()
        self._checkpointer.masks.record_end_of_loop()

    def step(self, closure: Callable[[Any], Tensor]) -> float:
        """One step of training. `closure(data)` returns the loss, and this does the rest.

        The tensors of `data` look whole, but each worker holds only its rows. The closure may run more than once.
        """
        replica = self._group.replica
        if replica.optimiser is None:
            raise RuntimeError("there is no optimiser; pass one to shard, or call evaluate")
        checkpointer = self._checkpointer
        if checkpointer.snapshots.has_stepped or not self._is_in_loop:  # the script has a loop of its own
            checkpointer.start_iteration(self._call)
        self._planner.choose_if_due(self._call)
        self._start_drills(replica.step)

        def work() -> float:
            replica.clear_gradients()
            loss = self._run(closure)
            checkpointer.masks.check_step(self._group.context.outside_masks)
            return replica.backward(loss, self._group.comm)

        with checkpointer.snapshots.in_call():
            loss = self._call(work, "step", is_step=True)
            if not self._group.was_replayed:
                replica.optimiser.step()
                checkpointer.masks.record_step(self._group.context.outside_masks)
                self._planner.record_step()
            replica.step += 1
            self._evaluations = 0
            checkpointer.snapshots.after_step()
        return loss

    def evaluate(self, closure: Callable[[Any], T]) -> T:
        """`closure(data)` without gradients. Every worker gets the result, in which tensors have all their rows."""

        def work() -> T:
            with torch.no_grad():
                result = map_tensors(full_tensor, self._run(closure))
            if self._is_after_loop:
                self._checkpointer.masks.check_last_evaluation(self._group.context.outside_masks)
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
        rate = None if bandwidth is None else parse_bandwidth(bandwidth)
        return self._planner.predict(self._call, workers, rate, latency)

    def save(self) -> Path:
        """Writes a checkpoint now, once on each machine, and returns its path."""
        if self._group.replica.optimiser is None:
            raise RuntimeError("a job without an optimiser only reads checkpoints; pass one to shard")
        if self._checkpointer.folder is None:
            raise RuntimeError("there is no folder for checkpoints; pass checkpoints= to shard")
        return self._checkpointer.save_now(self._call)

    def close(self) -> None:
        """Saves the finished steps, and ends the links and the patch.

        It happens by itself at exit, and at the end of a `with` block.
        """
        self._end()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._end(has_finished=kind is None)

    def _call(self, work: Callable[[], T], seed_key: object = None, is_step: bool = False) -> T:
        if self._group.is_closed:
            raise RuntimeError("this job has been closed")
        try:
            return self._group.call(work, seed_key, is_step)
        except WeightsDiffer:
            self._checkpointer.snapshots.discard()
            raise
        except Stopped as stop:
            outcome = self._checkpointer.save_at_stop()
            self._group.monitor.log_stop(str(stop))
            self._end(has_finished=False)
            raise Stopped(f"training stops after {self.steps_done} steps: {stop}. {outcome}") from None

    def _run(self, closure: Callable[[Any], T]) -> T:
        local_graph = self._group.local_graph
        data = local_graph.data()
        with FactoryMode(self._group.context), compat.without_compiling():
            result = closure(data)
        if name := local_graph.changed():
            raise CannotShard(
                f"this model cannot be sharded: it changes data.{name} in place, so no step could be redone"
            )
        return result


def _end(checkpointer: Checkpointer, closing: ExitStack, has_finished: bool | None = None) -> None:
    """By default the job has finished unless an exception went uncaught, which sets `sys.last_value`."""
    group = checkpointer.group
    if not group.is_closed:
        group.is_closed = True
        with closing:
            checkpointer.close()
            group.close(not hasattr(sys, "last_value") if has_finished is None else has_finished)
