"""Torch's casts, copies, sums, ReLU and products for the executors, written into recycled memory.

On a large tensor, the page faults of a fresh result take several times as long as the op.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.runtime.pruning import none_for_none, wanted_gradients
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks

_TORCH_LINEAR = torch.ops.aten.linear.default  # the program may have replaced `F.linear`


def may_write_in_place() -> bool:
    """A selective checkpoint refuses a write to a tensor that it has kept, and it may keep an empty one."""
    return not active_transform() and saved_tensor_hooks() is None


def gains(x: Tensor) -> bool:
    """Whether a result of its size is worth recycled memory, and may have it."""
    is_large = holds_plain_values(x) and x.is_cpu and x.nbytes >= memory.MIN_RECYCLED_BYTES
    return is_large and x.is_contiguous() and may_write_in_place()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x.to(dtype)"""
    return _Cast.apply(x, dtype) if x.dtype != dtype and gains(x) else x.to(dtype)


def clone(x: Tensor) -> Tensor:
    return _Cast.apply(x, x.dtype) if gains(x) else x.clone()


def add(x: Tensor, offset: Tensor) -> Tensor:
    """x + offset"""
    fits = offset.shape in (x.shape, x.shape[-1:]) and offset.dtype == x.dtype and offset.is_cpu
    return _Add.apply(x, offset) if fits and holds_plain_values(offset) and gains(x) else x + offset


def relu(x: Tensor) -> Tensor:
    return _Relu.apply(x) if x.is_floating_point() and gains(x) else x.relu()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Torch's `linear`, for operands that autocast would leave as they are."""
    fits = x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1] and x.dtype == weight.dtype
    fits = fits and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype))
    if fits and holds_plain_values(x) and holds_plain_values(weight) and may_write_in_place():
        return _Linear.apply(x, weight, bias)
    return _TORCH_LINEAR(x, weight, bias)


@none_for_none
class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return memory.result(tuple(x.shape), dtype).copy_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return cast(gradient, ctx.dtype), None


@none_for_none
class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offset: Tensor) -> Tensor:
        ctx.shape = offset.shape
        return torch.add(x, offset, out=memory.result(tuple(x.shape), x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        return gradient, gradient.sum_to_size(ctx.shape) if ctx.needs_input_grad[1] else None


@none_for_none
class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.clamp_min(x, 0, out=memory.result(tuple(x.shape), x.dtype))
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (out,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not gains(gradient):
            return torch.ops.aten.threshold_backward(gradient, out, 0)
        into = memory.result(tuple(out.shape), gradient.dtype)
        return torch.ops.aten.threshold_backward(gradient, out, 0, grad_input=into)


@none_for_none
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wanted = ctx.needs_input_grad
        # Only what torch would save, so that the same tensors may be changed in place.
        ctx.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)
        out = memory.result((len(x), len(weight)), x.dtype)
        return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = wanted_gradients(ctx)
        return (
            linear(gradient, weight.t()) if wanted[0] else None,
            gradient.t() @ x if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
