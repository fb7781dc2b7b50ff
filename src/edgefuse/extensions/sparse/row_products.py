"""Products straight from a matrix's rows, for matrices too small to repay a layout and for every min and max."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.core.errors import CompileError
from edgefuse.extensions.scatter import runner
from edgefuse.extensions.scatter.loops import FAILED
from edgefuse.extensions.sparse import row_kernels
from edgefuse.extensions.sparse.groups import extremes, reduce_groups
from edgefuse.extensions.sparse.indexing import check_index, ptr2ind
from edgefuse.extensions.sparse.storage import SparseStorage
from edgefuse.graph.indices import as_array, check_nodes, checked_pointers, out_of_range
from edgefuse.jit.launch import CHUNKS_PER_THREAD, thread_count
from edgefuse.runtime.pruning import wanted_gradients
from edgefuse.runtime.torch_state import holds_plain_values

DTYPES = (torch.float32, torch.float64)

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor]  # the matrix's pointers, columns and weights, and x


def in_torch(
    row: Tensor, col: Tensor, weight: Tensor | None, x: Tensor, rows: int, reduce: str
) -> tuple[Tensor, Tensor | None]:
    """The product for any type and device, and the entries that won a min or max."""
    terms = x.index_select(0, col)
    terms = terms if weight is None else terms * weight.unsqueeze(1)
    if reduce in ("min", "max"):
        return extremes(terms, row, rows, reduce)
    return reduce_groups(terms, row, rows, reduce), None


def can_read(storage: SparseStorage) -> bool:
    """Whether the kernels may read a CPU matrix's indices from memory, which `freeze` would not see."""
    return watch.recorder.get() is None and type(storage.col()) is type(storage.rowptr()) is Tensor


def in_kernels(
    storage: SparseStorage, weight: Tensor | None, x: Tensor, reduce: str, with_winners: bool
) -> tuple[Tensor, Tensor | None]:
    """`x` is [columns, width] and `weight` has its type, one of `DTYPES`. Raises CompileError."""
    shape = (storage.sparse_size(0), x.shape[1])
    operands = (storage.rowptr(), storage.col(), weight, x)
    requires_grad = x.requires_grad or (weight is not None and weight.requires_grad)
    needs_backward = requires_grad and torch.is_grad_enabled()
    winners = None
    if (with_winners or needs_backward) and reduce in ("min", "max"):
        winners = x.new_empty(shape, dtype=torch.long)
    if not needs_backward:
        return _launch(row_kernels.product, operands, reduce, x.new_empty(shape), winners), winners
    out = _Product.apply(weight, x, (operands, shape, reduce, winners))
    return out, winners.clone() if with_winners and winners is not None else None


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _launch(
    generator: Callable[..., None],
    operands: Operands,
    reduce: str,
    out: Tensor,
    winners: Tensor | None,
    *gradients: Tensor | None,
) -> Tensor:
    """Returns `out`. The kernels check each index that they follow, so only types and sizes are checked here."""
    rowptr, col, weight, x = operands
    rows, width = out.shape
    rowptr = check_index(rowptr, "rowptr", rows + 1)
    col = check_index(col, "col")
    entries = col.shape[0]
    if entries and not x.shape[0]:
        raise out_of_range(0, "source", int(col[0]), 0)
    x = runner.readable(x)
    if weight is not None:
        if weight.shape != col.shape:
            raise ValueError(f"the matrix has {entries} entries, but values of shape {list(weight.shape)}")
        weight = runner.readable(weight)
    own_columns = torch.empty_like(col) if generator is row_kernels.extreme_gradients else None
    options = [each is not None for each in (weight, *gradients)]
    kernel = runner.kernel_for(generator, x.dtype, reduce, winners is not None, False, width, *options)
    threads = thread_count() if entries * width >= runner.MIN_PARALLEL_ELEMENTS and not gradients else 1
    block = kernel.launch_in_order(
        threads,
        *(0, x.data_ptr(), rowptr.data_ptr(), out.data_ptr(), _address(winners)),
        *(1, entries, rows, width, 1 if threads == 1 else threads * CHUNKS_PER_THREAD, 0),
        *(x.shape[0], col.data_ptr(), *map(_address, (weight, own_columns, *gradients))),
    )
    if block[FAILED]:
        checked_pointers(rowptr, entries, "rowptr")
        check_nodes(as_array(col), x.shape[0], "source")
        raise RuntimeError("the matrix's indices changed while they were read")
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor | None, x: Tensor, call: tuple[Any, ...]) -> Tensor:
        operands, shape, ctx.reduce, ctx.winners = call
        indices = [index.clone() if index.is_inference() else index for index in operands[:2]]
        ctx.save_for_backward(*indices, weight, x)
        return _launch(row_kernels.product, operands, ctx.reduce, x.new_empty(shape), ctx.winners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rowptr, col, weight, x = operands = ctx.saved_tensors
        of_weight, of_x, _ = wanted_gradients(ctx)
        if not (of_weight or of_x):
            return None, None, None
        # Autograd misses a change through `.data`.
        has_types = x.dtype == gradient.dtype and (weight is None or weight.dtype == x.dtype)
        if not has_types or x.shape[1:] != gradient.shape[1:]:
            raise RuntimeError("an input of matmul changed its shape or type between forward and backward")
        keeps_graph = torch.is_grad_enabled()
        if not keeps_graph and holds_plain_values(gradient):
            generator = row_kernels.sum_gradients if ctx.winners is None else row_kernels.extreme_gradients
            gradient = runner.readable(gradient)
            x_gradient = x.new_zeros(x.shape) if of_x else None
            weight_gradient = x.new_zeros(col.shape) if of_weight else None
            with contextlib.suppress(CompileError):
                _launch(generator, operands, ctx.reduce, gradient, ctx.winners, x_gradient, weight_gradient)
                return weight_gradient, x_gradient, None
        with torch.enable_grad():
            # Views, so that the gradient of x does not also come through weights that depend on x.
            weight = None if weight is None else weight.view_as(weight)
            x = x.view_as(x)
            out, _ = in_torch(ptr2ind(rowptr, len(col)), col, weight, x, len(rowptr) - 1, ctx.reduce)
        wanted: list[Any] = [each for each, is_needed in ((weight, of_weight), (x, of_x)) if is_needed]
        found = torch.autograd.grad(out, wanted, gradient, create_graph=keeps_graph)
        return found[0] if of_weight else None, found[-1] if of_x else None, None
