"""Checks and normalises the index, `dim` and `out` arguments of the scatters. TorchScript can compile all of it."""

import torch
from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` expanded to the shape of `other`. A vector lies along `dim`, and anything else leads."""
    if src.dim() == other.dim():
        return src if src.shape == other.shape else src.expand(other.shape)
    return aligned(src, other.dim(), dim + other.dim() if dim < 0 else dim).expand(other.shape)


def aligned(index: Tensor, dims: int, dim: int) -> Tensor:
    """As `broadcast`, but with sizes of 1 where that would repeat the index."""
    if index.dim() == 1 and dims > 1:
        shape = [1] * dims
        shape[dim] = index.size(0)
        return index.view(shape)
    for _ in range(index.dim(), dims):
        index = index.unsqueeze(-1)
    return index


def resized(like: Tensor, dim: int, size: int) -> list[int]:
    """The shape of `like`, with another size at `dim`."""
    shape = list(like.shape)
    shape[dim] = size
    return shape


def checked_index(index: Tensor) -> Tensor:
    """`index` as int64."""
    if index.dtype == torch.int64:
        return index
    if index.dtype != torch.int32:
        raise RuntimeError(f"an index must hold int64 or int32, but holds {index.dtype}; use .long()")
    return index.long()


def segment_dim(src: Tensor, index: Tensor) -> int:
    """Segments lie along the last dimension of their index or pointers."""
    if index.dim() < 1 or index.dim() > src.dim():
        raise RuntimeError(f"the index has {index.dim()} dimensions, but needs from 1 to src's {src.dim()}")
    return index.dim() - 1


def checked_groups(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[Tensor, int, int]:
    """The index as int64, `dim` counted from the front, and the number of groups."""
    dims = src.dim()
    if dim < -dims or dim >= dims:
        raise IndexError(f"dim is {dim}, but src has {dims} dimensions")
    dim = dim + dims if dim < 0 else dim
    index = checked_index(index)
    if out is not None:
        return index, dim, out.size(dim)
    if dim_size is not None:
        return index, dim, int(dim_size) if isinstance(dim_size, Tensor) else dim_size
    return index, dim, max(int(index.max()) + 1, 0) if index.numel() > 0 else 0


def check_out(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape or out.dtype != result.dtype:
        raise RuntimeError(
            f"out has shape {list(out.shape)} and {out.dtype}, but needs {list(result.shape)} and {result.dtype}"
        )


def checked_reduction(reduce: str) -> str:
    if reduce not in ["sum", "add", "mean", "min", "max"]:
        raise ValueError(f"reduce is '{reduce}', but must be 'sum', 'add', 'mean', 'min' or 'max'")
    return "sum" if reduce == "add" else reduce
