"""Reductions of adjacent elements, and their transposes. They run along the last dimension of the index.

The `_coo` functions take a sorted index, and are scatters. The `_csr` functions take pointers: segment r is
src[..., indptr[r] : indptr[r + 1], ...], and they overwrite `out`. An empty segment gives 0, a mean of integers rounds
towards zero, and winners are those of `scatter_max`.
"""

import torch
from torch import Tensor

from edgefuse.extensions.scatter import dispatch, plain, scatters
from edgefuse.extensions.scatter.arguments import (
    aligned,
    check_out,
    checked_index,
    checked_reduction,
    segment_dim,
)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatters.scatter_sum(src, index, segment_dim(src, index), out, dim_size)


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_sum_coo(src, index, out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatters.mean(src, index, segment_dim(src, index), out, dim_size, "trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatters.scatter_min(src, index, segment_dim(src, index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatters.scatter_max(src, index, segment_dim(src, index), out, dim_size)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """`reduce` is "sum" (or "add"), "mean", "min" or "max"."""
    if checked_reduction(reduce) == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    return scatters.scatter(src, index, segment_dim(src, index), out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """out[..., i, ...] = src[..., index[..., i], ...]"""
    return _into(out, plain.gathered(src, checked_index(index), segment_dim(src, index), index.size(-1)), src)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "min", True)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "max", True)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """`reduce` is "sum" (or "add"), "mean", "min" or "max"."""
    reduce = checked_reduction(reduce)
    if reduce == "min" or reduce == "max":
        return _extreme(src, indptr, out, reduce, False)[0]
    dim = segment_dim(src, indptr)
    size = max(indptr.shape[-1] - 1, 0)
    return _into(out, dispatch.by_pointers(src, checked_index(indptr), dim, size, "segment", reduce), src)


def _extreme(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str, has_winners: bool
) -> tuple[Tensor, Tensor]:
    dim = segment_dim(src, indptr)
    size = max(indptr.shape[-1] - 1, 0)
    values, winners = dispatch.segment_extreme(src, checked_index(indptr), dim, size, reduce, has_winners)
    return _into(out, values, src), winners


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats src[..., r, ...] over segment r. Elements before or after all segments are 0, or stay in `out`."""
    dim = segment_dim(src, indptr)
    indptr = checked_index(indptr)
    if src.size(dim) == 0:
        return src.clone() if out is None else out
    if src.size(dim) != indptr.size(-1) - 1:
        raise RuntimeError(f"src has {src.size(dim)} segments, but indptr has {indptr.size(-1)} pointers")
    if out is None:
        return dispatch.by_pointers(src, indptr, dim, max(int(indptr.flatten()[-1]), 0), "spread", "sum")
    values = dispatch.by_pointers(src, indptr, dim, out.size(dim), "spread", "sum")
    check_out(out, values)
    positions = torch.arange(out.size(dim), device=out.device)
    is_covered = (indptr[..., :1] <= positions) & (positions < indptr[..., -1:])
    return out.copy_(torch.where(aligned(is_covered, out.dim(), dim), values, out.detach()))


def _into(out: Tensor | None, result: Tensor, src: Tensor) -> Tensor:
    if out is None:
        return result
    check_out(out, result)
    return out.copy_(result) if src.numel() > 0 else out.add_(result)  # an empty `src` leaves it as it was
