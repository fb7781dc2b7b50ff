"""The CPU's kernels under autograd. `reduced` gives None for a call that the kernels do not support.

Every backward pass is made of differentiable steps, so derivatives of any order work.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core import settings, watch
from edgefuse.core.errors import CompileError
from edgefuse.extensions.scatter import plain, runner
from edgefuse.extensions.scatter.arguments import broadcast, resized
from edgefuse.extensions.scatter.runner import Reduction
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.runtime import cpu
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

Result = tuple[Tensor, Any]  # with the winners, if they were asked for

# A sum is one op of torch's, which beats a kernel's launch, and autograd in Python, below so many elements.
_MIN_SUM_ELEMENTS = 1 << 13
_MIN_SUM_ELEMENTS_WITH_GRADIENT = 1 << 17
_TORCH_VECTOR_WIDTH = 16  # its `scatter_add_` takes narrower rows an element at a time


class _Call(NamedTuple):
    """The runner's arguments after `src`, as one: autograd takes longer over each further argument or output."""

    indices: Tensor
    dim: int
    size: int
    how: Reduction
    extras: list[Tensor | None]  # receives the kernel's `extra`


def _is_supported(src: Tensor, index: Tensor, reduce: str) -> bool:
    if not (src.is_cpu and index.is_cpu and src.dtype in (DTYPES if reduce == "mean" else runner.DTYPES)):
        return False
    if not (holds_plain_values(src) and holds_plain_values(index) and src.numel() > 0):
        return False
    return not (active_transform() or watch.recorder.get() is not None or settings.backend() == "reference")


def reduced(src: Tensor, index: Tensor, dim: int, size: int, how: Reduction) -> Result | None:
    """The result has `size` at `dim`. For segments, `index` holds pointers."""
    is_scatter = how.kind == "scatter"
    if is_scatter and how.reduce == "sum" and _is_small_sum(src):
        return None
    if not (is_scatter and how.reduce in ("sum", "mean")):  # a lazy tensor fuses those itself
        src = for_reading(src)
    if (size == 0 and how.kind == "segment") or not _is_supported(src, index, how.reduce):
        return None
    if is_scatter:
        vector = as_vector(index, src, dim)
        if vector is None:
            return None if how.reduce in ("sum", "mean") else _scatter_elements(src, index, dim, size, how)
        index = vector
    elif (src.shape[dim] if how.kind == "spread" else size) != index.shape[-1] - 1:
        return None
    elif dim and index.numel() != index.size(-1):  # then each batch has pointers of its own
        index = index.expand(*src.shape[: index.dim() - 1], -1)
    try:
        if not (src.requires_grad and torch.is_grad_enabled()):
            return runner.RUN[how.kind](src, index, dim, size, how)
        if how.reduce in ("min", "max"):
            how = Reduction(how.kind, how.reduce, True, how.is_infinite)
        call = _Call(index, dim, size, how, [])
        return _Reduced.apply(src, call), call.extras[0]
    except CompileError as error:
        if settings.backend() == "cpu":
            raise
        cpu.warn_of(error)
        return None


def as_vector(index: Tensor, src: Tensor, dim: int) -> Tensor | None:
    """The index, if it varies along `dim` alone."""
    if index.dim() == 1 and index.size(0) == src.size(dim):
        return index
    index = broadcast(index, src, dim)
    others = [other for other in range(index.dim()) if other != dim]
    if index.numel() == 0 or any(index.size(other) > 1 and index.stride(other) for other in others):
        return None
    return index[tuple(0 if other in others else slice(None) for other in range(index.dim()))]


def _is_small_sum(src: Tensor) -> bool:
    elements = src.numel()
    if elements < _MIN_SUM_ELEMENTS:
        return True
    is_fast_in_torch = src.dim() == 1 or src.shape[-1] >= _TORCH_VECTOR_WIDTH
    return elements < _MIN_SUM_ELEMENTS_WITH_GRADIENT and src.requires_grad and is_fast_in_torch


def _scatter_elements(src: Tensor, index: Tensor, dim: int, size: int, how: Reduction) -> Result | None:
    """For an index that differs between columns: as one scatter of the flattened tensor."""
    lowest, highest = index.aminmax()
    if lowest < 0 or highest >= size:
        raise runner.out_of_range(index, size)
    shape = resized(src, dim, size)
    length = src.size(dim)
    width = math.prod(shape[dim + 1 :])
    batch_starts = torch.arange(math.prod(shape[:dim]), device="cpu")[:, None] * (size * width)
    offsets = batch_starts + torch.arange(width, device="cpu")
    flat_index = offsets.view(resized(src, dim, 1)).add(broadcast(index, src, dim), alpha=width)
    found = reduced(src.flatten(), flat_index.flatten(), 0, math.prod(shape), how)
    if found is None:
        return None
    out, winners = found
    if how.has_winners:
        winners = torch.where(winners < src.numel(), winners // width % length, length).view(shape)
    return out.view(shape), winners


def _is_large_and_final(gradient: Tensor, dim: int, length: int) -> bool:
    """Whether to allocate the input's gradient on huge pages: page faults would take longer than filling it."""
    is_large = gradient.nbytes * length >= memory.MIN_RECYCLED_BYTES * gradient.shape[dim]
    return is_large and not (torch.is_grad_enabled() or active_transform()) and holds_plain_values(gradient)


def _to_members(gradient: Tensor, index: Tensor, dim: int, length: int) -> Tensor:
    select = torch.gather if gradient.dim() == 1 else torch.index_select  # which has one thread for a vector
    if not _is_large_and_final(gradient, dim, length):
        return select(gradient, dim, index)
    out = memory.empty(tuple(resized(gradient, dim, length)), gradient.dtype)
    return select(gradient.contiguous(), dim, index, out=out)


def _to_winners(gradient: Tensor, winners: Tensor, dim: int, length: int) -> Tensor:
    shape = resized(gradient, dim, length + 1)  # groups without a winner write past the end
    if _is_large_and_final(gradient, dim, length):
        zeros = memory.empty(tuple(shape), gradient.dtype).zero_()
    else:
        zeros = gradient.new_zeros(shape)
    return zeros.scatter_(dim, winners, gradient).narrow(dim, 0, length)


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, call: _Call) -> Tensor:
        index, dim, size, how, extras = call
        out, extra = runner.RUN[how.kind](src, index, dim, size, how)
        extras.append(extra)
        ctx.call = dim, src.shape[dim], how
        if how.reduce == "mul":
            ctx.save_for_backward(index, src, out)
        else:
            ctx.save_for_backward(None if how.has_winners else index, extra)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        dim, length, how = ctx.call
        index, *saved = ctx.saved_tensors
        if how.has_winners:
            return _to_winners(gradient, saved[0], dim, length), None
        if how.kind != "scatter":
            how = how.transposed()
            found = reduced(gradient, index, dim, length, how)
            return found[0] if found else plain.by_pointers(
                gradient, index, dim, length, how.kind, how.reduce
            ), None
        if how.reduce == "mul":
            src, out = saved
            quotients = _to_members(gradient * out, index, dim, length).div_(src)
            return quotients.nan_to_num_(0.0, math.inf, -math.inf), None  # a factor of zero gets none
        shares = plain.divided(gradient, saved[0], "floor") if how.reduce == "mean" else gradient
        return _to_members(shares, index, dim, length), None
