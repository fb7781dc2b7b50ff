"""What a program has read of a layer's results, which decides whether the next one is deferred.

A layer starts by computing all rows at once. Once only some of them have been asked for, its kernels wait until it is
known which. On a sampled batch they wait from its first call. It goes back for good if waiting saves too little.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends.cpu import recycling
from edgefuse.core.decisions import Caller
from edgefuse.ir.break_even import MAX_SHARE_OF_ROWS

_MAX_SHARE_OF_WORK = 0.8


@dataclass(eq=False)
class Demand:
    is_partial: bool = False
    is_first_call: bool = True
    _has_failed: bool = False
    _passes: int = 0  # of deferred kernels since the layer's last call, forward or backward
    _work: float = 0.0  # that they took, where a pass over all rows is 1
    _subset: weakref.ref | None = None
    _pool: object = None  # which keeps the memory of one step's parts for the next

    @property
    def may_defer(self) -> bool:
        return self.is_partial and not self._has_failed

    def expect_sampled_batches(self) -> None:
        self.is_partial = True
        _on_sampled_batches.add(self)

    def add_pass(self) -> None:
        self._passes += 1

    def add_work(self, share: float) -> None:
        self._work += share

    def is_new(self, subset: Hashable) -> bool:
        """Whether other rows are asked for than the last time. The first subset is expected to recur."""
        is_new = self._subset is not None and self._subset() is not subset
        self._subset = weakref.ref(subset)
        return is_new

    def begin_call(self) -> bool:
        """Whether to defer it."""
        self._has_failed |= self._work > _MAX_SHARE_OF_WORK * self._passes
        self._passes = 0
        self._work = 0.0
        self.is_first_call = False
        self._pool = recycling.pool() if self.may_defer else None
        if self._has_failed:
            _on_sampled_batches.discard(self)
        return self.may_defer


_demands: weakref.WeakKeyDictionary[Caller, dict[Hashable, Demand]] = weakref.WeakKeyDictionary()
_on_sampled_batches: weakref.WeakSet[Demand] = weakref.WeakSet()


def has_layers_on_sampled_batches() -> bool:
    return bool(_on_sampled_batches)


def looks_sampled(edge_index: object, targets: int) -> bool:
    """A sampler lists its seeds first, and its last hop, which has no edges into it, last."""
    if type(edge_index) is not Tensor or edge_index.layout is not torch.strided or not edge_index.is_cpu:
        return False
    return edge_index.numel() > 0 and int(edge_index[1].max()) < MAX_SHARE_OF_ROWS * targets


def demand_on(layer: Caller, mode: Hashable) -> Demand:
    """A program reads other rows in training than in evaluation, so each `mode` has its own."""
    return _demands.setdefault(layer, {}).setdefault(mode, Demand())


def forget_all() -> None:
    """With them goes the memory that they keep."""
    _demands.clear()
    _on_sampled_batches.clear()
