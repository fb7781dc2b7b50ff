"""The part of `SparseTensor` that only holds a storage: its formats, sizes, density, values, types and devices.

The other modules' functions are written against this class, and `tensor.py` makes methods of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, cast

import torch
from torch import Tensor

from edgefuse.extensions.sparse.entries import Entries
from edgefuse.extensions.sparse.storage import SparseStorage

# The class has methods with these types' names.
Flag: TypeAlias = bool
Count: TypeAlias = int
Number: TypeAlias = float


def _cast(dtype: torch.dtype) -> Callable[[Any], Any]:
    return lambda self: self.type(dtype)


class SparseBase(Entries):
    is_sparse_tensor = True  # graph/matrices.py recognises the class by this
    storage = cast(SparseStorage, None)  # hides the property of PyG's placeholder, once that is a base class

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sequence[Count | None] | None = None,
        is_sorted: Flag = False,
        trust_data: Flag = False,
    ) -> None:
        self.storage = SparseStorage(
            row, rowptr, col, value, sparse_sizes, is_sorted=is_sorted, trust_data=trust_data
        )

    @classmethod
    def from_storage(cls, storage: SparseStorage) -> Self:
        matrix = object.__new__(cls)
        matrix.storage = storage.copy()
        return matrix

    @classmethod
    def from_entries(
        cls, row: Tensor, col: Tensor, value: Tensor | None, sizes: Sequence[Count], is_sorted: Flag = True
    ) -> Self:
        """A matrix of indices that are known to be in range."""
        storage = SparseStorage(row, None, col, value, sizes, is_sorted=is_sorted, trust_data=True)
        return cls.from_storage(storage)

    _holding = from_storage

    def copy(self) -> Self:
        return self.from_storage(self.storage)

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.storage.row(), self.storage.col(), self.storage.value()

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.storage.rowptr(), self.storage.col(), self.storage.value()

    def csc(self) -> tuple[Tensor, Tensor, Tensor | None]:
        order = self.storage.csr2csc()
        return self.storage.colptr(), self.storage.row().index_select(0, order), self.values_at(order)

    def values_at(self, positions: Tensor) -> Tensor | None:
        value = self.storage.value()
        return None if value is None else value.index_select(0, positions)

    def values_or_ones(self, dtype: torch.dtype | None = None) -> Tensor:
        value = self.storage.value()
        return torch.ones(self.nnz(), dtype=dtype, device=self.device()) if value is None else value

    def fill_value_(self, fill_value: Number, dtype: torch.dtype | None = None) -> Self:
        value = torch.full((self.nnz(),), fill_value, dtype=dtype, device=self.device())
        return self.set_value_(value, "coo")

    def fill_value(self, fill_value: Number, dtype: torch.dtype | None = None) -> Self:
        return self.copy().fill_value_(fill_value, dtype)

    def sizes(self) -> list[Count]:
        value = self.storage.value()
        return [*self.sparse_sizes(), *(() if value is None else value.shape[1:])]

    def size(self, dim: Count) -> Count:
        return self.sizes()[dim]

    def dim(self) -> Count:
        return len(self.sizes())

    def nnz(self) -> Count:
        return self.storage.col().shape[0]

    def numel(self) -> Count:
        value = self.storage.value()
        return self.nnz() if value is None else value.numel()

    def is_quadratic(self) -> Flag:
        return self.sparse_size(0) == self.sparse_size(1)

    def density(self) -> Number:
        return self.nnz() / (self.size(0) * self.size(1) or 1)

    def sparsity(self) -> Number:
        return 1 - self.density()

    def avg_row_length(self) -> Number:
        return self.nnz() / self.size(0)

    def avg_col_length(self) -> Number:
        return self.nnz() / self.size(1)

    def _distances_from_diagonal(self) -> Tensor:
        return (self.storage.row() - self.storage.col()).abs()

    def bandwidth(self) -> Count:
        return int(self._distances_from_diagonal().max())

    def avg_bandwidth(self) -> Number:
        return float(self._distances_from_diagonal().float().mean())

    def bandwidth_proportion(self, bandwidth: Count) -> Number:
        return int((self._distances_from_diagonal() <= bandwidth).sum()) / self.nnz()

    def requires_grad(self) -> Flag:
        return getattr(self.storage.value(), "requires_grad", False)

    def requires_grad_(self, requires_grad: Flag = True, dtype: torch.dtype | None = None) -> Self:
        if requires_grad or self.has_value():
            self.set_value_(self.values_or_ones(dtype).requires_grad_(requires_grad), "coo")
        return self

    def detach(self) -> Self:
        return self.set_value(self.values_or_ones().detach(), "coo") if self.has_value() else self.copy()

    def detach_(self) -> Self:
        if self.has_value():
            self.values_or_ones().detach_()
        return self

    def device(self) -> torch.device:
        return self.storage.col().device

    def is_cuda(self) -> Flag:
        return self.storage.col().is_cuda

    def dtype(self) -> torch.dtype:
        return getattr(self.storage.value(), "dtype", torch.float32)

    def is_floating_point(self) -> Flag:
        return self.dtype().is_floating_point

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes what `Tensor.to` takes. The type applies to the values alone."""
        sample = torch.empty(0, dtype=self.dtype(), device=self.device()).to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", any(argument is True for argument in args))
        return self.type_as(sample, non_blocking).device_as(sample, non_blocking)

    def cpu(self) -> Self:
        return self.to_device("cpu")

    bfloat16, half, float, double = map(_cast, (torch.bfloat16, torch.half, torch.float, torch.double))
    bool, byte, char = map(_cast, (torch.bool, torch.uint8, torch.int8))
    short, int, long = map(_cast, (torch.short, torch.int, torch.long))


def as_operand(other: Any) -> Any:
    """The `adj_t` of PyG's ToSparseTensor is a Tensor, but takes part in sums and products as a SparseTensor."""
    return other.as_sparse_tensor() if hasattr(type(other), "as_sparse_tensor") else other
