"""The methods that `SparseStorage` and `SparseTensor` share. Each reads `self.storage`, and a storage is its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from edgefuse.extensions.sparse.groups import reduce_groups

if TYPE_CHECKING:
    from edgefuse.extensions.sparse.storage import SparseStorage

CACHES = ("rowcount", "colptr", "colcount", "csr2csc", "csc2csr")


class Entries:
    storage: SparseStorage
    copy: Callable[[], Self]  # which shares every tensor
    _holding: Callable[[SparseStorage], Self]  # an object of this class for that storage

    def has_value(self) -> bool:
        return self.storage._value is not None

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Self:
        storage = self.storage
        if value is not None:
            value = storage.in_row_order(storage.on_my_device(value, "value"), layout).contiguous()
        storage._value = value
        return self

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Self:
        return self.copy().set_value_(value, layout)

    def sparse_sizes(self) -> tuple[int, int]:
        return self.storage._sparse_sizes

    def sparse_size(self, dim: int) -> int:
        return self.storage._sparse_sizes[dim]

    def sparse_resize(self, sparse_sizes: Sequence[int]) -> Self:
        storage = self.storage
        return self._holding(storage.of_sorted(storage.row(), storage.col(), storage.value(), sparse_sizes))

    def sparse_reshape(self, num_rows: int, num_cols: int) -> Self:
        storage = self.storage
        total = self.sparse_size(0) * self.sparse_size(1)
        rows = total // num_cols if num_rows == -1 and num_cols > 0 else num_rows
        columns = total // num_rows if num_cols == -1 and num_rows > 0 else num_cols
        if min(rows, columns) <= 0 or rows * columns != total or total >= 2**63:
            raise ValueError(f"a matrix of size {self.sparse_sizes()} cannot become ({num_rows}, {num_cols})")
        keys = storage.keys()
        return self._holding(
            storage.of_sorted(keys // columns, keys % columns, storage.value(), (rows, columns))
        )

    def is_coalesced(self) -> bool:
        return bool((self.storage.keys().diff() > 0).all())

    def coalesce(self, reduce: str = "sum") -> Self:
        storage = self.storage
        keys = storage.keys()
        is_first = keys.diff(prepend=keys[:1] - 1) > 0
        if is_first.all():
            return self._holding(storage)
        firsts = is_first.nonzero().view(-1)
        value = storage.value()
        if value is not None:
            value = reduce_groups(value, is_first.cumsum(0) - 1, len(firsts), reduce)
        row, col = (index.index_select(0, firsts) for index in (storage.row(), storage.col()))
        return self._holding(storage.of_sorted(row, col, value, self.sparse_sizes(), trust_data=True))

    def fill_cache_(self) -> Self:
        for name in ("row", "rowptr", *CACHES):
            getattr(self.storage, name)()
        return self

    def clear_cache_(self) -> Self:
        vars(self.storage).update({f"_{name}": None for name in CACHES}, prepared={})
        return self

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self.storage).items() if isinstance(value, Tensor)}

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        copy = self.copy()
        vars(copy.storage).update(
            {name: function(each) for name, each in self._tensors().items()}, prepared={}
        )
        return copy

    def clone(self) -> Self:
        return self._mapped(Tensor.clone)

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> Self:
        value = self.storage.value()
        if value is None or value.dtype == dtype:
            return self
        return self.set_value(value.to(dtype, non_blocking), "coo")

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> Self:
        return self.type(tensor.dtype, non_blocking)

    def to_device(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        col = self.storage.col()
        if col.new_empty(0, device=device).device == col.device:
            return self
        return self._mapped(operator.methodcaller("to", device, non_blocking=non_blocking))

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> Self:
        return self.to_device(tensor.device, non_blocking)

    def cuda(self, device: torch.device | str | int | None = None, non_blocking: bool = False) -> Self:
        return self.to_device("cuda" if device is None else device, non_blocking)

    def pin_memory(self) -> Self:
        return self._mapped(Tensor.pin_memory)

    def is_pinned(self) -> bool:
        return all(tensor.is_pinned() for tensor in self._tensors().values())

    def share_memory_(self) -> Self:
        self._mapped(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return all(tensor.is_shared() for tensor in self._tensors().values())
