"""Sums and products of a matrix's stored entries. A matrix without values counts as holding ones."""

import torch
from torch import Tensor

from edgefuse.extensions.sparse.base import SparseBase, as_operand
from edgefuse.extensions.sparse.indexing import entry_keys
from edgefuse.extensions.sparse.selection import S


def _for_each_entry(src: SparseBase, other: Tensor) -> Tensor:
    """Expands `other`, which holds a value for each row or for each column, to one for each entry."""
    rows, columns = src.sparse_sizes()
    if not isinstance(other, Tensor):
        raise TypeError(
            f"a SparseTensor combines with a Tensor or another SparseTensor, not {type(other).__name__}"
        )
    if other.shape[:2] == (rows, 1):
        return other.squeeze(1).index_select(0, src.storage.row())
    if other.shape[:2] == (1, columns):
        return other.squeeze(0).index_select(0, src.storage.col())
    raise ValueError(
        f"the tensor must have shape [{rows}, 1, ...] or [1, {columns}, ...], but has {list(other.shape)}"
    )


def add_nnz(src: S, other: Tensor, layout: str | None = None) -> S:
    value, other = _operands(src, other, layout)
    return src.set_value(other + 1 if value is None else value + other, "coo")


def add_nnz_(src: S, other: Tensor, layout: str | None = None) -> S:
    value, other = _operands(src, other, layout)
    return src.set_value_(other + 1 if value is None else value.add_(other), "coo")


def mul_nnz(src: S, other: Tensor, layout: str | None = None) -> S:
    value, other = _operands(src, other, layout)
    return src.set_value(other if value is None else value * other, "coo")


def mul_nnz_(src: S, other: Tensor, layout: str | None = None) -> S:
    value, other = _operands(src, other, layout)
    return src.set_value_(other if value is None else value.mul_(other), "coo")


def _operands(src: SparseBase, other: Tensor, layout: str | None) -> tuple[Tensor | None, Tensor]:
    """The matrix's values, and `other` in their order and type. That may also broadcast, as one number does."""
    value = src.storage.value()
    other = src.storage.in_row_order(other, layout) if other.shape[:1] == (src.nnz(),) else other
    return value, other if value is None else other.to(value.dtype)


def _common_sizes(src: SparseBase, other: SparseBase) -> tuple[int, int]:
    return max(src.size(0), other.size(0)), max(src.size(1), other.size(1))


def add(src: S, other: Tensor | SparseBase) -> S:
    """The sum of two matrices is coalesced, and has values only if both have."""
    other = as_operand(other)
    if not isinstance(other, SparseBase):
        return add_nnz(src, _for_each_entry(src, other), "coo")
    row, col, value = src.coo()
    other_row, other_col, other_value = other.coo()
    value = None if value is None or other_value is None else torch.cat([value, other_value])
    row = torch.cat([row, other_row])
    col = torch.cat([col, other_col])
    return src.from_entries(row, col, value, _common_sizes(src, other), is_sorted=False).coalesce()


def add_(src: S, other: Tensor) -> S:
    return add_nnz_(src, _for_each_entry(src, other), "coo")


def mul(src: S, other: Tensor | SparseBase) -> S:
    """The product of two matrices has the entries that both have."""
    other = as_operand(other)
    if not isinstance(other, SparseBase):
        return mul_nnz(src, _for_each_entry(src, other), "coo")
    row, col, value = src.coo()
    other_row, other_col, other_value = other.coo()
    if value is None or other_value is None or not (src.is_coalesced() and other.is_coalesced()):
        raise ValueError("two SparseTensors can be multiplied only if both are coalesced and have values")
    sizes = _common_sizes(src, other)
    keys = entry_keys(torch.cat([row, other_row]), torch.cat([col, other_col]), sizes)
    mine, theirs = keys.split([len(row), len(other_row)])
    is_shared = torch.isin(mine, theirs, assume_unique=True)
    product = value[is_shared] * other_value[torch.searchsorted(theirs, mine[is_shared])]
    return src.from_entries(row[is_shared], col[is_shared], product, sizes)


def mul_(src: S, other: Tensor) -> S:
    return mul_nnz_(src, _for_each_entry(src, other), "coo")
