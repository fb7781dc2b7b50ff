"""The reductions in torch's own ops, for any device and transform. TorchScript can compile all of it.

`dim` counts from the front, and an index is int64 and not yet broadcast.
"""

import torch
from torch import Tensor

from edgefuse.extensions.scatter.arguments import aligned, broadcast, resized


def is_half(values: Tensor) -> bool:
    return values.dtype == torch.float16 or values.dtype == torch.bfloat16


def total(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    index = broadcast(index, src, dim)
    shape = resized(src, dim, size)
    if is_half(src):
        return src.new_zeros(shape, dtype=torch.float32).scatter_add_(dim, index, src.float()).to(src.dtype)
    return src.new_zeros(shape).scatter_add_(dim, index, src)


def group_sizes(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The size of each group, in a shape that broadcasts against a result."""
    index = aligned(index, src.dim(), dim)
    index = index.expand(resized(index, dim, src.size(dim)))
    return index.new_zeros(resized(index, dim, size)).scatter_add_(dim, index, torch.ones_like(index))


def divided(totals: Tensor, counts: Tensor, rounding: str) -> Tensor:
    """A count of 0 divides as 1. `rounding` is for integers."""
    counts = counts.clamp(min=1)
    if is_half(totals):
        return (totals.float() / counts).to(totals.dtype)
    if totals.is_floating_point() or totals.is_complex():
        return totals / counts
    return totals.div(counts, rounding_mode=rounding).to(totals.dtype)


def product(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The gradient is the product divided by the factor, or 0 where that is NaN, as it is for a factor of zero."""
    index = broadcast(index, src, dim)
    values = src.float() if is_half(src) else src
    ones = values.new_ones(resized(src, dim, size))
    if not src.is_floating_point():
        return ones.scatter_reduce(dim, index, values, "prod")
    products = ones.scatter_reduce(dim, index, values.detach(), "prod")
    # Torch's own "prod" silently lacks a forward derivative. `unit` is exactly 1, and carries the derivatives.
    factors = values.masked_fill((values == 0) | ~values.isfinite(), 1)
    unit = total((factors / factors.detach()).log(), index, dim, size).exp()
    return (products * unit.masked_fill(products.isnan(), 1)).to(src.dtype)


def threshold(like: Tensor, reduce: str, is_infinite: bool) -> Tensor:
    """What a value must beat to win a "max" or a "min": the end of its type's range, or else infinity."""
    if like.is_floating_point():
        end = like.new_full([1], -float("inf") if reduce == "max" else float("inf"))
        return end if is_infinite else end.nan_to_num()
    if like.dtype == torch.uint8:
        return like.new_full([1], 0 if reduce == "max" else 255)
    highest = 2 * ((1 << (8 * like.element_size() - 2)) - 1) + 1
    return like.new_full([1], -highest - 1 if reduce == "max" else highest)


def winners(src: Tensor, index: Tensor, dim: int, size: int, reduce: str, is_infinite: bool) -> Tensor:
    """The position of each group's first maximum or minimum, or `src.size(dim)` if it has none. NaN never wins."""
    src = src.detach()
    index = broadcast(index, src, dim)
    shape = resized(src, dim, size)
    length = src.size(dim)
    start = threshold(src, reduce, is_infinite)
    may_win = src > start if reduce == "max" else src < start
    how = "amax" if reduce == "max" else "amin"
    best = start.expand(shape).scatter_reduce(dim, index, torch.where(may_win, src, start), how)
    positions = aligned(torch.arange(length, device=src.device), src.dim(), dim)
    candidates = torch.where(may_win & (src == best.gather(dim, index)), positions, length)
    return index.new_full(shape, length).scatter_reduce(dim, index, candidates, "amin")


def picked(src: Tensor, positions: Tensor, dim: int) -> Tensor:
    """The values of the winners, and 0 where there is none."""
    length = src.size(dim)
    if length == 0:
        return src.sum(dim, keepdim=True, dtype=src.dtype).expand(positions.shape).contiguous()
    return src.gather(dim, positions.clamp(max=length - 1)).masked_fill(positions == length, 0)


def segment_lengths(indptr: Tensor, dims: int) -> Tensor:
    """The length of each segment, in a shape that broadcasts against a result."""
    return aligned(indptr[..., 1:] - indptr[..., :-1], dims, indptr.dim() - 1)


def check_pointers(indptr: Tensor, length: int) -> None:
    if indptr.is_meta or indptr.size(-1) == 0:
        return
    is_bad = (indptr < 0) | (indptr > length) | (indptr.diff(prepend=indptr[..., :1]) < 0)
    if bool(is_bad.any()):
        place = int(is_bad.flatten().nonzero()[0]) % indptr.size(-1)
        raise RuntimeError(
            f"indptr holds {int(indptr[is_bad][0])} at position {place}, but must rise within 0 to {length}"
        )


def segment_index(indptr: Tensor, length: int) -> Tensor:
    """The segment of each position. Those outside all segments form one more, after the last."""
    zeros = indptr.new_zeros(resized(indptr, -1, length + 1))
    starts = zeros.scatter_add(-1, indptr, torch.ones_like(indptr))
    index = starts[..., :length].cumsum(-1) - 1
    return index.masked_fill(index < 0, max(indptr.size(-1) - 1, 0))


def by_pointers(src: Tensor, indptr: Tensor, dim: int, size: int, kind: str, reduce: str) -> Tensor:
    """The "sum" or the "mean" of each "segment", or its transpose, a "spread". The result has `size` at `dim`."""
    if kind == "spread":
        if reduce == "mean":
            src = divided(src, segment_lengths(indptr, src.dim()), "trunc")
        padded = torch.cat([src, src.new_zeros(resized(src, dim, 1))], dim)
        return gathered(padded, segment_index(indptr, size), dim, size)
    values = src.float() if is_half(src) else src
    out = total(values, segment_index(indptr, src.size(dim)), dim, size + 1).narrow(dim, 0, size)
    out = divided(out, segment_lengths(indptr, src.dim()), "trunc") if reduce == "mean" else out.contiguous()
    return out.to(src.dtype)


def gathered(src: Tensor, index: Tensor, dim: int, length: int) -> Tensor:
    """The transpose of `total`."""
    if index.dim() == 1 and index.size(0) == length:
        return src.index_select(dim, index)
    return src.gather(dim, aligned(index, src.dim(), dim).expand(resized(src, dim, length)))
