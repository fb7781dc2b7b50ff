"""Sums, means and regression losses over all of a lazy tensor, such as `(z[src] - z[dst]).square().mean()`.

Torch's backward of each makes a real gradient as large as the tensor. These rules, which `decompositions.py` lists, sum
each row first, whose gradient is lazy. Each returns None where torch should run the call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.members import Call
from edgefuse.frontend.lazy.tensor import awaits_stage, is_permuted, spans_cell


def _is_wide(x: Any) -> bool:
    """Whether it is a wide float32 tensor that has not been computed."""
    if not (awaits_stage(x) and x.dtype == torch.float32 and spans_cell(x)):
        return False
    return x.cell.width > NARROW and not x.cell.is_stored()


def total(how: str, call: Call, input: Any) -> Tensor | None:
    """`how` is "sum" or "mean"."""
    if not (_is_wide(input) and input.requires_grad and torch.is_grad_enabled()):
        return None
    out = call(torch.sum, input, tuple(range(1, input.dim()))).sum()
    return out / input.numel() if how == "mean" else out


def _huber(difference: Tensor, delta: Any) -> Tensor | None:
    if not (type(delta) in (int, float) and 0 < delta < math.inf):
        return None
    slope = difference.clamp(-delta, delta)
    # In this form an infinite difference gets a finite gradient, as in stock, and a NaN gets a NaN.
    return slope * (difference - slope * 0.5)


def _smooth_l1(difference: Tensor, beta: Any) -> Tensor | None:
    out = _huber(difference, beta)
    return None if out is None else out / beta


def _regression_loss(
    of_difference: Callable[..., Tensor | None],
    call: Call,
    input: Any,
    target: Any,
    *,
    reduction: Any,
    **options: Any,
) -> Tensor | None:
    are_tensors = all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in (input, target))
    if not (are_tensors and input.shape == target.shape and (_is_wide(input) or _is_wide(target))):
        return None
    if is_permuted(input) or is_permuted(target) or reduction not in ("mean", "sum", "none"):
        return None
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce", "weight")):
        return None
    losses = of_difference(call(torch.sub, input, target), **options)
    return losses if losses is None or reduction == "none" else call(getattr(torch, reduction), losses)


LOSSES: dict[str, Callable[..., Tensor | None]] = {
    "mse_loss": functools.partial(_regression_loss, torch.square),
    "l1_loss": functools.partial(_regression_loss, torch.abs),
    "huber_loss": functools.partial(_regression_loss, _huber),
    "smooth_l1_loss": functools.partial(_regression_loss, _smooth_l1),
}
