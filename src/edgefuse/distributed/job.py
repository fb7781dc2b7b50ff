"""`Job`, which `shard` returns: the user's handle for steps, evaluations, predictions and checkpoints."""

import atexit
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from edgefuse.distributed.errors import Stopped, WeightsDiffer
from edgefuse.distributed.full_batch import FullBatchTrainer
from edgefuse.distributed.planner import Planner
from edgefuse.distributed.prediction import Prediction, parse_bandwidth
from edgefuse.distributed.recovery.best import Best, BestModel
from edgefuse.distributed.recovery.checkpointer import Checkpointer
from edgefuse.distributed.sampled.trainer import SampledTrainer

T = TypeVar("T")


class Job:
    """Every worker makes the same calls of it, in the same order."""

    def __init__(
        self,
        trainer: FullBatchTrainer | SampledTrainer,
        planner: Planner,
        checkpointer: Checkpointer,
        best: BestModel,
        drills: Callable[[int], None],
        closing: ExitStack,
    ) -> None:
        self._group = planner.group
        self._trainer = trainer
        self._planner = planner
        self._best = best
        self._checkpointer = checkpointer
        self._start_drills = drills
        self._evaluations = 0  # since the last step
        self._is_in_loop = self._is_after_loop = False  # the loop that `steps` or `epochs` drives
        self._epoch_end: int | None = None  # the step at which the present one of `epochs` ends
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
    def steps_per_epoch(self) -> int:
        """The length of the loader, or 1 for a whole graph."""
        return self._trainer.steps_per_epoch

    @property
    def parts(self) -> int | None:
        """Into how many a full batch of the loader is cut, or None for a whole graph."""
        return self._trainer.settings.get("parts")

    @property
    def best(self) -> Best | None:
        """That of the model which `keep_best` has kept, also before a restart."""
        return self._best.record

    @property
    def mesh(self) -> str:
        return self._group.context.mesh

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes that all workers sent in the last step, by what they were for."""
        return dict(self._planner.traffic)

    def steps(self, count: int | None = None) -> Iterator[int]:
        """Like `range(count)`, but from where training stands. It saves a checkpoint however the loop ends.

        Inside a loop over `epochs` it takes no count, and gives the steps that are left of the epoch.
        """
        if (count is None) != (self._epoch_end is not None):
            raise TypeError("steps takes no count inside a loop over job.epochs, and needs one elsewhere")
        if count is None:
            steps = range(self.steps_done, self._epoch_end or 0)
            yield from steps[:1]  # whose iteration began with the epoch
            yield from self._iterations(steps[1:])
            return
        with self._loop():
            yield from self._iterations(range(self.steps_done, count))

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from the epoch in which training stands. Each must take all of its `steps()`."""
        with self._loop():
            for epoch in self._iterations(range(self.steps_done // self.steps_per_epoch, count)):
                self._epoch_end = (epoch + 1) * self.steps_per_epoch
                yield epoch
                if self.steps_done != self._epoch_end:
                    raise RuntimeError(
                        f"epoch {epoch} must end after {self._epoch_end} steps, but {self.steps_done} are done; "
                        "call job.step once for each of job.steps(), or loop over job.steps(count) alone"
                    )

    def _iterations(self, numbers: range) -> Iterator[int]:
        for number in numbers:
            self._checkpointer.start_iteration(self._call)
            yield number

    @contextmanager
    def _loop(self) -> Iterator[None]:
        self._is_in_loop = True
        self._is_after_loop = False
        try:
            yield
            self._checkpointer.start_iteration(self._call, is_last=True)
            self._is_after_loop = True
        finally:
            self._is_in_loop = False
            self._epoch_end = None
            self._checkpointer.save_alone()
        self._checkpointer.masks.record_end_of_loop()

    def step(self, closure: Callable[[Any], Tensor | tuple[Tensor, Any]]) -> float:
        """One step of training. `closure(data)` returns the loss, and this does the rest.

        The tensors of `data` look whole, but each worker holds only its rows. With a loader, the closure is called
        on each part of the batch, and may also return the count that its loss is a mean over. It may run again.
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
            loss = self._trainer.compute_gradients(closure)
            checkpointer.masks.check_step(self._group.context.outside_masks)
            return loss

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

    @overload
    def evaluate(self, closure: Callable[[Any], T]) -> T: ...
    @overload
    def evaluate(self, closure: Callable[[Any], T], loader: Any) -> list[T]: ...
    def evaluate(self, closure: Callable[[Any], Any], loader: Any = None) -> Any:
        """`closure(data)` without gradients. Every worker gets the result, in which tensors have all their rows.

        A sampled job also takes a loader. The workers divide its batches, and each gets the list of all results.
        """

        def work() -> Any:
            with torch.no_grad():
                result = self._trainer.evaluate(closure, loader)
            if self._is_after_loop:
                self._checkpointer.masks.check_last_evaluation(self._group.context.outside_masks)
            return result

        self._evaluations += 1
        with self._checkpointer.snapshots.in_call():
            return self._call(work, self._evaluations)

    def keep_best(self, score: float | Tensor, mode: str = "max") -> bool:
        """Keeps the model if `score` is the highest so far, or with `mode="min"` the lowest, and says whether it did.

        It is written to `best.safetensors` among the checkpoints, which `warm_start` takes too.
        """
        with self._checkpointer.snapshots.in_call():
            return self._best.offer(self._call, score, mode)

    def load_best(self) -> None:
        """Gives the model the weights that `keep_best` has kept. The optimiser and the step stay as they are."""
        self._best.load(self._call)

    def predict(
        self, workers: int | None = None, bandwidth: str | None = None, latency: float | None = None
    ) -> Prediction:
        """The time, memory and traffic of a step on each mesh of so many `workers`, from the last steps here.

        `bandwidth` is out of one worker, such as "25Gbit/s", and `latency` in seconds. All default to this job's.
        """
        if isinstance(self._trainer, SampledTrainer):
            raise TypeError("predict compares the meshes of a sharded graph, and a job on a loader has none")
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


def _end(checkpointer: Checkpointer, closing: ExitStack, has_finished: bool | None = None) -> None:
    """By default the job has finished unless an exception went uncaught, which sets `sys.last_value`."""
    group = checkpointer.group
    if not group.is_closed:
        group.is_closed = True
        with closing:
            checkpointer.close()
            group.close(not hasattr(sys, "last_value") if has_finished is None else has_finished)
