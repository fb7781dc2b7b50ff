"""Reductions over a matrix's stored entries, and measures of its shape."""

import torch
from torch import Tensor

from edgefuse.extensions.scatter import scatter, segment_csr
from edgefuse.extensions.scatter.arguments import checked_reduction
from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.indexing import checked_dim


def reduction(src: SparseBase, dim: int | None = None, reduce: str = "sum") -> Tensor:
    """Without values, a sum counts the entries, and every other reduction is 1, even of an empty row."""
    reduce = checked_reduction(reduce)
    storage = src.storage
    value = storage.value()
    if dim is None:
        if value is None:
            return torch.tensor(src.nnz() if reduce == "sum" else 1, dtype=src.dtype(), device=src.device())
        return getattr(value, reduce)()
    dim = checked_dim(dim, src.dim())
    if value is None:
        counts = (storage.rowcount() if dim else storage.colcount()).to(src.dtype())
        return counts if reduce == "sum" else torch.ones_like(counts)
    if dim == 0:
        return scatter(value, storage.col(), 0, None, src.size(1), reduce)
    if dim == 1 and reduce == "sum" and not storage.has_rowptr():  # finding the pointers would take longer
        return scatter(value, storage.row(), 0, None, src.size(0))
    if dim == 1:
        return segment_csr(value, storage.rowptr(), None, reduce)
    out = getattr(value, reduce)(dim - 1)
    return out if isinstance(out, Tensor) else out.values


def sum(src: SparseBase, dim: int | None = None) -> Tensor:
    return reduction(src, dim, "sum")


def mean(src: SparseBase, dim: int | None = None) -> Tensor:
    return reduction(src, dim, "mean")


def min(src: SparseBase, dim: int | None = None) -> Tensor:
    return reduction(src, dim, "min")


def max(src: SparseBase, dim: int | None = None) -> Tensor:
    return reduction(src, dim, "max")


def density(src: SparseBase) -> float:
    return src.nnz() / (src.size(0) * src.size(1) or 1)


def sparsity(src: SparseBase) -> float:
    return 1 - density(src)


def avg_row_length(src: SparseBase) -> float:
    return src.nnz() / src.size(0)


def avg_col_length(src: SparseBase) -> float:
    return src.nnz() / src.size(1)


def _distances_from_diagonal(src: SparseBase) -> Tensor:
    return (src.storage.row() - src.storage.col()).abs()


def bandwidth(src: SparseBase) -> int:
    return int(_distances_from_diagonal(src).max())


def avg_bandwidth(src: SparseBase) -> float:
    return float(_distances_from_diagonal(src).float().mean())


def bandwidth_proportion(src: SparseBase, bandwidth: int) -> float:
    return int((_distances_from_diagonal(src) <= bandwidth).sum()) / src.nnz()
