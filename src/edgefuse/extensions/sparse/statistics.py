"""Reductions over a matrix's stored entries."""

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
