"""Products straight from a matrix's rows, for matrices too small to repay a layout and for every min and max."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError
from edgefuse.extensions.sparse import row_kernels
from edgefuse.extensions.sparse.groups import extremes, reduce_groups
from edgefuse.extensions.sparse.indexing import check_index, ptr2ind
from edgefuse.extensions.sparse.storage import SparseStorage
from edgefuse.graph.indices import as_array, checked_pointers, out_of_range
from edgefuse.jit.compiler import compiled
from edgefuse.jit.target import host
from edgefuse.runtime.torch_state import holds_plain_values

DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_MIN_PARALLEL_WORK = 1 << 16


class _IndexCopy:
    """A copy of an index tensor. Comparing bytes notices every later write, and costs far less than a hash."""

    def __init__(self, index: Tensor) -> None:
        self._bytes = bytearray(as_array(index).data)
        self._view = ctypes.c_char * len(self._bytes)
        self.array = np.frombuffer(self._bytes, np.int64)

    def matches(self, index: Tensor) -> bool:
        is_alike = index.dtype is torch.long and index.nbytes == len(self._bytes) and index.is_contiguous()
        return is_alike and self._bytes == self._view.from_address(index.data_ptr())


class CheckedRows:
    """A validated copy of a matrix's pointers and columns."""

    def __init__(self, storage: SparseStorage) -> None:
        self.sizes = rows, columns = storage.sparse_sizes()
        self.pointers = _IndexCopy(check_index(storage.rowptr(), "rowptr", rows + 1))
        self.columns = _IndexCopy(check_index(storage.col(), "col"))
        entries = self.columns.array
        checked_pointers(self.pointers.array, len(entries), "rowptr")
        if len(entries) and entries.view(np.uint64).max() >= columns:
            entry = int(entries.view(np.uint64).argmax())
            raise out_of_range(entry, "source", int(entries[entry]), columns)
        self.arguments = {"pointers": self.pointers.array.ctypes.data, "columns": entries.ctypes.data}
        self.arguments |= {"rows": rows, "entries": len(entries)}

    @classmethod
    def of(cls, storage: SparseStorage) -> CheckedRows:
        known = storage.prepared.get("rows")
        if known is None or not known._matches(storage):
            known = storage.prepared["rows"] = cls(storage)
        return known

    def _matches(self, storage: SparseStorage) -> bool:
        has_sizes = self.sizes == storage.sparse_sizes()
        return has_sizes and self.columns.matches(storage.col()) and self.pointers.matches(storage.rowptr())


def in_torch(
    row: Tensor, col: Tensor, weight: Tensor | None, x: Tensor, rows: int, reduce: str
) -> tuple[Tensor, Tensor | None]:
    """The product for any type and device, and the entries that won a min or max."""
    terms = x.index_select(0, col)
    terms = terms if weight is None else terms * weight.unsqueeze(1)
    if reduce in ("min", "max"):
        return extremes(terms, row, rows, reduce)
    return reduce_groups(terms, row, rows, reduce), None


def in_kernels(
    storage: SparseStorage, weight: Tensor | None, x: Tensor, reduce: str, with_winners: bool
) -> tuple[Tensor, Tensor | None]:
    """`x` is [columns, width] and `weight` has its type, one of `DTYPES`. Raises CompileError."""
    rows = CheckedRows.of(storage)
    if weight is not None and weight.shape != (rows.arguments["entries"],):
        raise ValueError(
            f"the matrix has {len(storage.col())} entries, but values of shape {list(weight.shape)}"
        )
    requires_grad = x.requires_grad or (weight is not None and weight.requires_grad)
    needs_backward = requires_grad and torch.is_grad_enabled()
    winners = None
    if (with_winners or needs_backward) and reduce in ("min", "max"):
        winners = x.new_empty((rows.sizes[0], x.shape[1]), dtype=torch.long)
    if not needs_backward:
        return _forward(rows, weight, x, reduce, winners), winners
    out = _Product.apply(weight, x, (rows, reduce, winners))
    return out, winners.clone() if with_winners and winners is not None else None


def _readable(tensor: Tensor) -> Tensor:
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def _remainder(x: Tensor) -> int:
    return x.shape[1] % (row_kernels.VECTORS_PER_PANEL * host().vector_bytes // x.itemsize)


def _forward(
    rows: CheckedRows, weight: Tensor | None, x: Tensor, reduce: str, winners: Tensor | None
) -> Tensor:
    x = _readable(x)
    width = x.shape[1]
    out = x.new_empty((rows.sizes[0], width))
    arguments = {**rows.arguments, "x": x.data_ptr(), "out": out.data_ptr(), "width": width}
    if weight is not None:
        weight = _readable(weight)
        arguments["weight"] = weight.data_ptr()
    if winners is not None:
        arguments["winners"] = winners.data_ptr()
    options = (reduce, weight is not None, winners is not None)
    kernel = compiled(row_kernels.product, DTYPES[x.dtype], _remainder(x), *options)
    kernel.share(arguments["entries"] * width >= _MIN_PARALLEL_WORK, arguments)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor | None, x: Tensor, call: tuple[CheckedRows, str, Tensor | None]
    ) -> Tensor:
        ctx.call = rows, reduce, winners = call
        ctx.save_for_backward(weight, x)
        return _forward(rows, weight, x, reduce, winners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        rows, reduce, winners = ctx.call
        of_weight, of_x, _ = ctx.needs_input_grad
        if not torch.is_grad_enabled() and holds_plain_values(gradient):
            try:
                return *_gradients(rows, reduce, winners, weight, x, gradient, of_weight, of_x), None
            except CompileError:
                pass
        pointers, col = torch.from_numpy(rows.pointers.array), torch.from_numpy(rows.columns.array)
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that the gradient of x does not also come through weights that depend on x.
            weight = None if weight is None else weight.view_as(weight)
            x = x.view_as(x)
            out, _ = in_torch(ptr2ind(pointers, len(col)), col, weight, x, rows.sizes[0], reduce)
        wanted: list[Any] = [each for each, is_needed in ((weight, of_weight), (x, of_x)) if is_needed]
        found = torch.autograd.grad(out, wanted, gradient, create_graph=keeps_graph)
        return found[0] if of_weight else None, found[-1] if of_x else None, None


def _gradients(
    rows: CheckedRows,
    reduce: str,
    winners: Tensor | None,
    weight: Tensor | None,
    x: Tensor,
    gradient: Tensor,
    of_weight: bool,
    of_x: bool,
) -> tuple[Tensor | None, Tensor | None]:
    entries = rows.arguments["entries"]
    dtype = DTYPES[gradient.dtype]
    # Autograd misses a change through `.data`.
    is_weight_intact = weight is None or (weight.shape, weight.dtype) == ((entries,), gradient.dtype)
    if not is_weight_intact or (x.shape, x.dtype) != ((rows.sizes[1], gradient.shape[1]), gradient.dtype):
        raise RuntimeError("an input of matmul changed its shape or type between forward and backward")
    tensors = {"gradient": _readable(gradient)}
    if weight is not None:
        tensors["weight"] = _readable(weight)
    if of_x:
        tensors["x_gradient"] = x.new_zeros(x.shape)
    if of_weight:
        tensors |= {"x": _readable(x), "weight_gradient": x.new_zeros(entries)}
    options = (weight is not None, of_x, of_weight)
    if winners is None:
        kernel = compiled(row_kernels.sum_gradients, dtype, _remainder(x), reduce == "mean", *options)
    else:
        tensors["winners"] = winners
        kernel = compiled(row_kernels.extreme_gradients, dtype, *options)
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    kernel.launch(1, {**rows.arguments, **addresses, "width": x.shape[1]})
    return tensors.get("weight_gradient"), tensors.get("x_gradient")
