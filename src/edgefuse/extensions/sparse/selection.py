"""Parts of a matrix: rows, columns or entries, by index, mask or range."""

import operator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.indexing import check_index, checked_dim, expand_ranges
from edgefuse.extensions.sparse.storage import SparseStorage, get_layout

S = TypeVar("S", bound=SparseBase)


def _at(src: S, positions: Tensor) -> S:
    row, col = (index.index_select(0, positions) for index in src.coo()[:2])
    return src.from_entries(row, col, src.values_at(positions), src.sparse_sizes())


def index_select(src: S, dim: int, idx: Tensor) -> S:
    dim = checked_dim(dim, src.dim())
    storage = src.storage
    idx = check_index(idx.long() if idx.dtype == torch.int32 else idx, "idx")
    if dim == 0:
        row, positions = expand_ranges(storage.rowptr()[:-1][idx], storage.rowcount()[idx])
        col = storage.col().index_select(0, positions)
        return src.from_entries(row, col, src.values_at(positions), (len(idx), src.size(1)))
    if dim == 1:
        col, in_column_order = expand_ranges(storage.colptr()[:-1][idx], storage.colcount()[idx])
        positions = storage.csr2csc().index_select(0, in_column_order)
        row = storage.row().index_select(0, positions)
        return src.from_entries(row, col, src.values_at(positions), (src.size(0), len(idx)), is_sorted=False)
    return src.set_value(src.values_or_ones().index_select(dim - 1, idx), "coo")


def index_select_nnz(src: S, idx: Tensor, layout: str | None = None) -> S:
    positions = torch.arange(src.nnz(), device=src.device())
    positions = (src.storage.csr2csc() if get_layout(layout) == "csc" else positions)[idx]
    return _at(src, positions.sort().values)


def _true_positions(mask: Tensor, length: int) -> Tensor:
    if mask.dtype not in (torch.bool, torch.uint8) or mask.shape != (length,):
        raise IndexError(
            f"the mask must be {length} booleans, but is {mask.dtype} of shape {list(mask.shape)}"
        )
    return mask.nonzero().view(-1)


def masked_select(src: S, dim: int, mask: Tensor) -> S:
    dim = checked_dim(dim, src.dim())
    kept = _true_positions(mask, src.size(dim))
    if dim != 1:
        return index_select(src, dim, kept)
    row, col, value = _at(src, mask[src.storage.col()].nonzero().view(-1)).coo()
    return src.from_entries(row, (mask.cumsum(0) - 1)[col], value, (src.size(0), len(kept)))


def masked_select_nnz(src: S, mask: Tensor, layout: str | None = None) -> S:
    return _at(src, _true_positions(src.storage.in_row_order(mask, layout), src.nnz()))


def narrow(src: S, dim: int, start: int, length: int) -> S:
    dim = checked_dim(dim, src.dim())
    start = int(start + src.size(dim) if start < 0 else start)
    length = int(length)
    if start < 0 or length < 0 or (dim != 1 and start + length > src.size(dim)):
        raise IndexError(f"dimension {dim} has size {src.size(dim)}, and no {length} indices from {start} on")
    if dim == 0:
        return narrow_block(src, (start, 0), (length, src.size(1)))
    if dim == 1:
        col = src.storage.col()
        row, col, value = _at(src, ((col >= start) & (col < start + length)).nonzero().view(-1)).coo()
        return src.from_entries(row, col - start, value, (src.size(0), length))
    return src.set_value(src.values_or_ones().narrow(dim - 1, start, length), "coo")


def narrow_block(src: S, start: tuple[int, int], length: tuple[int, int]) -> S:
    """One block of a block-diagonal matrix. Its rows must have no entry outside its columns."""
    rowptr, col, value = src.csr()
    rowptr = rowptr.narrow(0, int(start[0]), int(length[0]) + 1)
    entries = slice(int(rowptr[0]), int(rowptr[-1]))
    col = col[entries] - start[1] if start[1] else col[entries]
    value = None if value is None else value[entries]
    return src.from_storage(SparseStorage(None, rowptr - entries.start, col, value, length, is_sorted=True))


def select(src: S, dim: int, idx: int) -> S:
    """The dimension stays, with size 1."""
    return narrow(src, dim, idx, 1)


def permute(src: S, perm: Tensor) -> S:
    if not src.is_quadratic():
        raise ValueError(f"only a square matrix can be permuted, but this one has size {src.sparse_sizes()}")
    return index_select(index_select(src, 0, perm), 1, perm)


def subscript(src: S, index: Any) -> S:
    """`src[index]`. Each item selects along its own dimension, so two lists give a block and not pairs."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1 or len(items) - len(ellipses) > src.dim():
        raise IndexError(f"too many indices for a SparseTensor of {src.dim()} dimensions")
    for at, item in enumerate(items):
        if item is not Ellipsis:
            src = _along(src, at - len(items) + src.dim() if ellipses and at > ellipses[0] else at, item)
    return src


def _along(src: S, dim: int, item: Any) -> S:
    if isinstance(item, slice):
        start, stop, step = item.indices(src.size(dim))
        if step != 1:
            raise ValueError(f"a SparseTensor cannot be sliced with a step, but got {step}")
        return narrow(src, dim, start, max(stop - start, 0))
    if isinstance(item, list | tuple | np.ndarray):
        item = torch.as_tensor(item, dtype=None if len(item) else torch.long, device=src.device())
    if not isinstance(item, Tensor) or not item.dim():
        return select(src, dim, operator.index(item))
    return (masked_select if item.dtype == torch.bool else index_select)(src, dim, item)
