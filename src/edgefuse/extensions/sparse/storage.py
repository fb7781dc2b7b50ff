"""`SparseStorage`: a matrix's entries, sorted by row and then by column, and the indices derived from them.

Its attributes have the original's names, since programs read them and saved files hold them.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from edgefuse.extensions.sparse import indexing
from edgefuse.extensions.sparse.groups import reduce_groups
from edgefuse.extensions.sparse.indexing import check_index, check_range, entry_keys, stable_order

_CACHES = ("rowcount", "colptr", "colcount", "csr2csc", "csc2csr")
_TENSORS = tuple(f"_{name}" for name in ("row", "rowptr", "col", "value", *_CACHES))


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


class _Base:
    """Python lets the patch add PyG's placeholder as a base class only where `object` is not the direct one."""


class SparseStorage(_Base):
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
        return None if index is None else self._on_my_device(check_index(index, name, length), name)

    def _on_my_device(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.device != self._col.device:
            raise ValueError(f"{name} is on {tensor.device}, but col is on {self._col.device}")
        return tensor

    def keys(self) -> Tensor:
        return entry_keys(self.row(), self._col, self._sparse_sizes)

    def _sort(self) -> None:
        keys = self.keys()
        if (keys[1:] < keys[:-1]).any():
            order = stable_order(keys)
            self._row, self._col = self.row().index_select(0, order), self._col.index_select(0, order)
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

    has_row, has_rowptr, has_value = map(_has, ("row", "rowptr", "value"))
    has_rowcount, has_colptr, has_colcount, has_csr2csc, has_csc2csr = map(_has, _CACHES)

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

    def fill_cache_(self) -> Self:
        for name in ("row", "rowptr", *_CACHES):
            getattr(self, name)()
        return self

    def clear_cache_(self) -> Self:
        vars(self).update({f"_{name}": None for name in _CACHES}, prepared={})
        return self

    def cached_keys(self) -> list[str]:
        return [name for name in _CACHES if getattr(self, f"_{name}") is not None]

    def num_cached_keys(self) -> int:
        return len(self.cached_keys())

    def in_row_order(self, per_entry: Tensor, layout: str | None) -> Tensor:
        if per_entry.shape[:1] != self._col.shape:
            raise ValueError(
                f"the SparseTensor has {len(self._col)} entries, but got a tensor of shape {list(per_entry.shape)}"
            )
        return per_entry[self.csc2csr()] if get_layout(layout) == "csc" else per_entry

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Self:
        if value is not None:
            value = self.in_row_order(self._on_my_device(value, "value"), layout).contiguous()
        self._value = value
        return self

    def set_value(self, value: Tensor | None, layout: str | None = None) -> SparseStorage:
        return self.copy().set_value_(value, layout)

    def sparse_sizes(self) -> tuple[int, int]:
        return self._sparse_sizes

    def sparse_size(self, dim: int) -> int:
        return self._sparse_sizes[dim]

    def sparse_resize(self, sparse_sizes: Sequence[int]) -> SparseStorage:
        return SparseStorage(self.row(), None, self._col, self._value, sparse_sizes, is_sorted=True)

    def sparse_reshape(self, num_rows: int, num_cols: int) -> SparseStorage:
        total = self._sparse_sizes[0] * self._sparse_sizes[1]
        rows = total // num_cols if num_rows == -1 and num_cols > 0 else num_rows
        columns = total // num_rows if num_cols == -1 and num_rows > 0 else num_cols
        if min(rows, columns) <= 0 or rows * columns != total or total >= 2**63:
            raise ValueError(f"a matrix of size {self._sparse_sizes} cannot become ({num_rows}, {num_cols})")
        keys = self.keys()
        return SparseStorage(
            keys // columns, None, keys % columns, self._value, (rows, columns), is_sorted=True
        )

    def is_coalesced(self) -> bool:
        return bool((self.keys().diff() > 0).all())

    def coalesce(self, reduce: str = "add") -> SparseStorage:
        keys = self.keys()
        is_first = keys.diff(prepend=keys[:1] - 1) > 0
        if is_first.all():
            return self
        firsts = is_first.nonzero().view(-1)
        value = self._value
        if value is not None:
            value = reduce_groups(value, is_first.cumsum(0) - 1, len(firsts), reduce)
        row, col = self.row().index_select(0, firsts), self._col.index_select(0, firsts)
        return SparseStorage(row, None, col, value, self._sparse_sizes, is_sorted=True, trust_data=True)

    def copy(self) -> SparseStorage:
        """Shares every tensor."""
        copy = object.__new__(SparseStorage)
        vars(copy).update(vars(self))
        return copy

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> SparseStorage:
        copy = self.copy()
        vars(copy).update({name: function(tensor) for name, tensor in self._tensors().items()}, prepared={})
        return copy

    def clone(self) -> SparseStorage:
        return self._mapped(Tensor.clone)

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> SparseStorage:
        if self._value is None or self._value.dtype == dtype:
            return self
        return self.set_value(self._value.to(dtype, non_blocking), "coo")

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> SparseStorage:
        return self.type(tensor.dtype, non_blocking)

    def to_device(self, device: torch.device | str | int, non_blocking: bool = False) -> SparseStorage:
        if self._col.new_empty(0, device=device).device == self._col.device:
            return self
        return self._mapped(operator.methodcaller("to", device, non_blocking=non_blocking))

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> SparseStorage:
        return self.to_device(tensor.device, non_blocking)

    def cuda(self) -> SparseStorage:
        return self.to_device("cuda")

    def pin_memory(self) -> SparseStorage:
        return self._mapped(Tensor.pin_memory)

    def is_pinned(self) -> bool:
        return all(tensor.is_pinned() for tensor in self._tensors().values())

    def share_memory_(self) -> Self:
        self._mapped(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return all(tensor.is_shared() for tensor in self._tensors().values())
