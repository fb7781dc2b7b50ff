"""One step on the parts of a batch: this worker's forward and backward passes, and the sums over all workers."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.replica import Replica
from edgefuse.distributed.sampled import parts
from edgefuse.distributed.sampled.batches import Part
from edgefuse.distributed.sampled.buffers import Buffers, Changes
from edgefuse.distributed.sampled.checks import Magnitudes, PartChecks
from edgefuse.distributed.sampled.gradients import GradientVector


@dataclass(frozen=True)
class _Result:
    vector: Tensor
    weight: float
    changes: Changes
    magnitudes: Magnitudes


class Step:
    def __init__(
        self,
        replica: Replica,
        closure: Callable[[Part], Any],
        every: Sequence[Part],
        is_mean: bool,
        checks: PartChecks,
    ) -> None:
        self._replica = replica
        self._closure = closure
        self._parts = every
        self._is_mean = is_mean
        self._checks = checks
        self._buffers = Buffers(replica.model)
        self._layout = GradientVector(replica.parameters(), len(self._buffers))
        self._changes: dict[int, Changes] = {}  # by part

    def run(self, comm: Communicator, ranges: Sequence[range]) -> float:
        """A collective. It leaves the whole batch's gradients in the parameters, and returns its loss."""
        self._checks.check_worker()
        total = parts.total(comm, ranges, self._weighted_vector, self._layout.like, "gradients")
        if changed := self._layout.changed_buffers(total):
            sizes = [len(part.items) for part in self._parts]
            self._buffers.average(comm, ranges, self._changes, sizes, changed)
        return self._layout.put(total, self._is_mean)

    def _weighted_vector(self, number: int) -> Tensor:
        part = self._parts[number]
        result = self._computed(part)
        self._checks.check_part(result.magnitudes, lambda: self._computed(part).magnitudes)
        self._changes[number] = result.changes
        return self._layout.weighted(result.vector, result.weight)

    def _computed(self, part: Part) -> _Result:
        loss, weight = self._loss_and_weight(self._closure(part), len(part.items))
        self._replica.check_loss(loss)
        value = 0.0
        if weight:  # a mean of nothing is NaN
            loss.backward()
            value = loss.item()
        changes = self._buffers.take_changes()
        vector = self._layout.take(value, changes)
        largest = [each.double().abs().max() for each in changes.values()]
        of_buffers = float(torch.stack(largest).max()) if largest else 0.0
        magnitudes = Magnitudes(abs(value), self._layout.largest_gradient(vector), of_buffers)
        return _Result(vector, weight, changes, magnitudes)

    def _loss_and_weight(self, returned: Any, items: int) -> tuple[Any, float]:
        if not (isinstance(returned, tuple) and len(returned) == 2):
            return returned, items if self._is_mean else 1
        if not self._is_mean:
            raise TypeError('with reduction="sum" the closure must return the loss alone')
        loss, count = returned
        count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
        if not (isinstance(count, numbers.Real) and 0 <= float(count) < math.inf):
            raise TypeError(
                "the closure must return the loss, or the loss and the count that it is a mean over, "
                f"but its count is {count!r:.60}"
            )
        return loss, float(count)
