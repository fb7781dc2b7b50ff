"""`SparseStorage`: a matrix's entries, sorted by row and then by column, and the indices derived from them.

Its attributes have the original's names, since programs read them and saved files hold them.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions.sparse import indexing
from edgefuse.extensions.sparse.entries import CACHES, Entries
from edgefuse.extensions.sparse.indexing import check_index, check_range, entry_keys, stable_order


def get_layout(layout: str | None = None) -> str:
    if layout is None:
        warnings.warn('no `layout` was given, so the values are taken to be in "coo" order', stacklevel=3)
    elif layout not in ("coo", "csr", "csc"):
        raise ValueError(f"layout must be 'coo', 'csr' or 'csc', but is {layout!r}")
    return layout or "coo"


def _cached(compute: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    attribute = f"_{compute.__name__}"

    @functools.wraps(compute)
    def read(self: Any) -> Tensor:
        if getattr(self, attribute) is None:
            with torch.inference_mode(False):  # or training could not use it afterwards
                setattr(self, attribute, compute(self))
        return getattr(self, attribute)

    return read


def _has(name: str) -> Callable[[Any], bool]:
    return lambda self: getattr(self, f"_{name}") is not None


class SparseStorage(Entries):
    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sequence[int | None] | None = None,
        rowcount: Tensor | None = None,
        colptr: Tensor | None = None,
        colcount: Tensor | None = None,
        csr2csc: Tensor | None = None,
        csc2csr: Tensor | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        if col is None or (row is None and rowptr is None):
            raise ValueError("a SparseTensor needs col, and either row or rowptr")
        self._col = check_index(col, "col")
        nnz = self._col.shape[0]
        self._row = self._optional_index(row, "row", nnz)
        rows, columns = (None if size is None else int(size) for size in (sparse_sizes or (None, None))[:2])
        if rows is None and rowptr is not None:
            rows = rowptr.numel() - 1
        if self._row is not None and (rows is None or not trust_data):
            rows = check_range(self._row, rows, "row")
        if columns is None or not trust_data:
            columns = check_range(self._col, columns, "col")
        assert rows is not None
        self._sparse_sizes = (rows, columns)
        self._rowptr = self._optional_index(rowptr, "rowptr", rows + 1)
        self._rowcount = self._optional_index(rowcount, "rowcount", rows)
        self._colptr = self._optional_index(colptr, "colptr", columns + 1)
        self._colcount = self._optional_index(colcount, "colcount", columns)
        self._csr2csc = self._optional_index(csr2csc, "csr2csc", nnz)
        self._csc2csr = self._optional_index(csc2csr, "csc2csr", nnz)
        self.prepared: dict[str, Any] = {}  # what kernels keep, shared by all copies with these indices
        self._value: Tensor | None = None
        self.set_value_(value, "coo")
        if not is_sorted:
            self._sort()

    def _optional_index(self, index: Tensor | None, name: str, length: int) -> Tensor | None:
        return None if index is None else self.on_my_device(check_index(index, name, length), name)

    def on_my_device(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.device != self._col.device:
            raise ValueError(f"{name} is on {tensor.device}, but col is on {self._col.device}")
        return tensor

    def keys(self) -> Tensor:
        return entry_keys(self.row(), self._col, self._sparse_sizes)

    def _sort(self) -> None:
        keys = self.keys()
        if (keys[1:] < keys[:-1]).any():
            order = stable_order(keys)
            self._row = self.row().index_select(0, order)
            self._col = self._col.index_select(0, order)
            self._value = None if self._value is None else self._value[order]
            self._csr2csc = self._csc2csr = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prepared"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, prepared={})

    @classmethod
    def empty(cls) -> SparseStorage:
        nothing = torch.empty(0, dtype=torch.long)
        return SparseStorage(nothing, None, nothing)

    @staticmethod
    def of_sorted(
        row: Tensor, col: Tensor, value: Tensor | None, sizes: Sequence[int], trust_data: bool = False
    ) -> SparseStorage:
        return SparseStorage(row, None, col, value, sizes, is_sorted=True, trust_data=trust_data)

    @property
    def storage(self) -> SparseStorage:  # type: ignore[override]
        return self

    def _holding(self, storage: SparseStorage) -> SparseStorage:
        return storage

    def copy(self) -> SparseStorage:
        copy = object.__new__(SparseStorage)
        vars(copy).update(vars(self))
        return copy

    has_row, has_rowptr = map(_has, ("row", "rowptr"))
    has_rowcount, has_colptr, has_colcount, has_csr2csc, has_csc2csr = map(_has, CACHES)

    def col(self) -> Tensor:
        return self._col

    def value(self) -> Tensor | None:
        return self._value

    @_cached
    def row(self) -> Tensor:
        return indexing.ptr2ind(self.rowptr(), len(self._col))

    @_cached
    def rowptr(self) -> Tensor:
        return indexing.ind2ptr(self.row(), self._sparse_sizes[0])

    @_cached
    def rowcount(self) -> Tensor:
        return self.rowptr().diff()

    @_cached
    def colptr(self) -> Tensor:
        return indexing.pointers_of(self.colcount())

    @_cached
    def colcount(self) -> Tensor:
        return self._col.new_zeros(self._sparse_sizes[1]).index_add_(0, self._col, torch.ones_like(self._col))

    @_cached
    def csr2csc(self) -> Tensor:
        """The position of each entry in row order, listed in column order."""
        return stable_order(self._col)

    @_cached
    def csc2csr(self) -> Tensor:
        order = self.csr2csc()
        return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))

    def cached_keys(self) -> list[str]:
        return [name for name in CACHES if getattr(self, f"_{name}") is not None]

    def num_cached_keys(self) -> int:
        return len(self.cached_keys())

    def in_row_order(self, per_entry: Tensor, layout: str | None) -> Tensor:
        if per_entry.shape[:1] != self._col.shape:
            raise ValueError(
                f"the SparseTensor has {len(self._col)} entries, but got a tensor of shape {list(per_entry.shape)}"
            )
        return per_entry[self.csc2csr()] if get_layout(layout) == "csc" else per_entry
