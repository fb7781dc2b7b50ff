"""What a program has read of a layer's results, which decides whether the next one is deferred.

A layer starts by computing all rows at once. Once only some of them have been asked for, its kernels wait until it is
known which. It goes back for good if that turns out to save too little.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from edgefuse.core.decisions import Caller

_MAX_SHARE_OF_WORK = 0.8


@dataclass
class Demand:
    is_partial: bool = False
    _has_failed: bool = False
    _passes: int = 0  # of deferred kernels since the layer's last call, forward or backward
    _work: float = 0.0  # that they took, where a pass over all rows is 1
    _subset: weakref.ref | None = None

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
        return self.is_partial and not self._has_failed


_demands: weakref.WeakKeyDictionary[Caller, dict[Hashable, Demand]] = weakref.WeakKeyDictionary()


def demand_on(layer: Caller, mode: Hashable) -> Demand:
    """A program reads other rows in training than in evaluation, so each `mode` has its own."""
    return _demands.setdefault(layer, {}).setdefault(mode, Demand())
