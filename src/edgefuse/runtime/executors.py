"""Picks the executor for a call, and asks it what may be known of a tensor's values.

There are five: `eager.py`, `compiled.py`, the one in `frontend/lazy/kernels.py` that defers kernels, the one in
`frozen/capture/` that records a plan, and the sharded one in `distributed/tensor/`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.graph.handles import Traced
from edgefuse.runtime.compiled import CompiledExecutor
from edgefuse.runtime.eager import Executor

_default = ContextVar("edgefuse executor", default=Executor())  # noqa: B039
_COMPILED = CompiledExecutor()


def executor_for(*values: object) -> Executor:
    """For these tensors and graphs. A sharded one names its executor as an attribute of its class."""
    if torch.compiler.is_compiling():
        return _COMPILED
    for value in values:
        if own := _COMPILED if type(value) is Traced else getattr(type(value), "executor", None):
            return own
    return watch.recorder.get() or _default.get()


@contextmanager
def using(executor: Executor) -> Iterator[None]:
    """In the place of the eager executor."""
    token = _default.set(executor)
    try:
        yield
    finally:
        _default.reset(token)


def varies(tensor: Tensor) -> bool:
    """Whether the next call will bring other values, so that these are not worth remembering."""
    return tensor.requires_grad or executor_for().is_from_input(tensor)


def is_finite(tensor: Tensor) -> bool:
    """It also says no if the values cannot be seen, or overflow in their sum. A plan assumes finite features."""
    executor = executor_for()
    if not executor.sees_values:
        return False
    if executor.is_known_finite(tensor):
        return True
    return math.isfinite(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


def is_positive(weights: Tensor) -> bool:
    """Finite and not negative. Weights of both signs cancel, and a projection before them loses the digits left."""
    if executor_for().is_from_input(weights) or not is_finite(weights):
        return False
    return not (weights.numel() and bool(weights.detach().min() < 0))
