"""Torch's cast and sum for the eager executor, written into recycled memory.

On a large tensor, the page faults of a fresh result take several times as long as the op.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks


def may_write_in_place() -> bool:
    """A selective checkpoint refuses a write to a tensor that it has kept, and it may keep an empty one."""
    return not active_transform() and saved_tensor_hooks() is None


def _gains(x: Tensor) -> bool:
    is_large = holds_plain_values(x) and x.is_cpu and x.nbytes >= memory.MIN_RECYCLED_BYTES
    return is_large and x.is_contiguous() and may_write_in_place()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x.to(dtype)"""
    return _Cast.apply(x, dtype) if x.dtype != dtype and _gains(x) else x.to(dtype)


def add(x: Tensor, offset: Tensor) -> Tensor:
    """x + offset"""
    fits = offset.shape in (x.shape, x.shape[-1:]) and offset.dtype == x.dtype and offset.is_cpu
    return _Add.apply(x, offset) if fits and holds_plain_values(offset) and _gains(x) else x + offset


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return memory.result(tuple(x.shape), dtype).copy_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return cast(gradient, ctx.dtype), None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offset: Tensor) -> Tensor:
        ctx.shape = offset.shape
        return torch.add(x, offset, out=memory.result(tuple(x.shape), x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        return gradient, gradient.sum_to_size(ctx.shape) if ctx.needs_input_grad[1] else None
