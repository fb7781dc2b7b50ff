"""Picks the executor for a call, and asks it what may be known of a tensor's values.

There are four: `eager.py`, `compiled.py`, the one in `frozen/capture/` that records a plan, and the sharded one in
`distributed/tensor/`.
"""

import math

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.graph.handles import Traced
from edgefuse.runtime.compiled import CompiledExecutor
from edgefuse.runtime.eager import Executor

_EAGER = Executor()
_COMPILED = CompiledExecutor()


def executor_for(*values: object) -> Executor:
    """For these tensors and graphs. A sharded one names its executor as an attribute of its class."""
    if torch.compiler.is_compiling():
        return _COMPILED
    for value in values:
        if own := _COMPILED if type(value) is Traced else getattr(type(value), "executor", None):
            return own
    return watch.recorder.get() or _EAGER


def varies(tensor: Tensor) -> bool:
    """Whether the next call will bring other values, so that these are not worth remembering."""
    return tensor.requires_grad or executor_for().is_from_input(tensor)


def is_finite(tensor: Tensor) -> bool:
    """It also says no if the values cannot be seen, or overflow in their sum. A plan assumes finite features."""
    executor = executor_for()
    if not executor.sees_values:
        return False
    if executor.is_from_input(tensor):
        return True
    return math.isfinite(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


def is_positive(weights: Tensor) -> bool:
    """Finite and not negative. Weights of both signs cancel, and a projection before them loses the digits left."""
    if executor_for().is_from_input(weights) or not is_finite(weights):
        return False
    return not (weights.numel() and bool(weights.detach().min() < 0))
