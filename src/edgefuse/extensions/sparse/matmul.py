"""Matrix products. Large sums run on the tuned kernels, the rest on `row_products.py` or in plain torch."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.core import decisions, settings, watch
from edgefuse.core.errors import CompileError
from edgefuse.extensions.scatter.arguments import checked_reduction
from edgefuse.extensions.sparse import row_products
from edgefuse.extensions.sparse.base import SparseBase, as_operand
from edgefuse.extensions.sparse.conversions import to_torch_sparse_coo_tensor
from edgefuse.extensions.sparse.selection import S
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.cache import graphs
from edgefuse.graph.devices import uses_triton
from edgefuse.graph.matrices import Matrix
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.runtime import cpu
from edgefuse.runtime.executors import is_finite
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.topologies import with_self_loops
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

_MIN_TUNED_WORK = 1 << 24  # entries times width
_CALLER = decisions.named("torch_sparse.matmul")


def matmul(src: SparseBase, other: Any, reduce: str = "sum") -> Any:
    """`src` times a dense tensor, as `spmm`, or times another SparseTensor, as `spspmm`."""
    src = as_operand(src)
    other = as_operand(other)
    if isinstance(other, Tensor):
        return _product(src, other, reduce)[0]
    if not isinstance(other, SparseBase):
        raise TypeError(f"other must be a Tensor or a SparseTensor, but is {type(other).__name__}")
    return spspmm(src, other, reduce)


def spmm(src: SparseBase, other: Tensor, reduce: str = "sum") -> Tensor:
    """out[row] = reduce of value * other[col] over the row's entries, and 0 if it has none.

    `other` is [..., columns, width], and its type is the result's. The first of several tied extremes takes the
    gradient, and a NaN never wins.
    """
    return _product(src, other, reduce)[0]


def spmm_sum(src: SparseBase, other: Tensor) -> Tensor:
    return spmm(src, other, "sum")


def spmm_mean(src: SparseBase, other: Tensor) -> Tensor:
    return spmm(src, other, "mean")


def spmm_min(src: SparseBase, other: Tensor) -> tuple[Tensor, Tensor | None]:
    """With the entry that each result came from, or `src.nnz()` if from none."""
    return _product(src, other, "min", with_winners=True)


def spmm_max(src: SparseBase, other: Tensor) -> tuple[Tensor, Tensor | None]:
    return _product(src, other, "max", with_winners=True)


def spspmm(src: S, other: SparseBase, reduce: str = "sum") -> S:
    """The result has values if either factor has. As in the original, no gradient flows through it."""
    if checked_reduction(reduce) != "sum":
        raise NotImplementedError(f"the product of two SparseTensors can only sum, but reduce is {reduce!r}")
    dtype = (src if src.has_value() else other).dtype()
    left, right = (to_torch_sparse_coo_tensor(each.detach(), dtype) for each in (src, other))
    product = torch.sparse.mm(left, right).coalesce()
    row, col = product.indices()
    value = product.values() if src.has_value() or other.has_value() else None
    return src.from_entries(row, col, value, product.shape, is_sorted=False)


def spspmm_sum(src: S, other: SparseBase) -> S:
    return spspmm(src, other)


spmm_add = spmm_sum
spspmm_add = spspmm_sum


def _product(
    src: SparseBase, x: Tensor, reduce: str, with_winners: bool = False
) -> tuple[Tensor, Tensor | None]:
    if torch.compiler.is_compiling():
        return _untraced_product(src, x, reduce, with_winners)
    storage = src.storage
    reduce = checked_reduction(reduce)
    shape = x.shape
    weight = storage.value()
    rows, columns = storage.sparse_sizes()
    if len(shape) != 2 or shape[0] != columns:
        return _reshaped_product(src, x, reduce, with_winners)
    if weight is not None:
        if weight.dim() != 1:
            raise ValueError(f"matmul needs one number in each entry, but the matrix has size {src.sizes()}")
        weight = weight if weight.dtype is x.dtype else weight.to(x.dtype)
    is_on_cpu = x.is_cpu and storage.col().is_cpu and (weight is None or weight.is_cpu)
    if not is_on_cpu and x.device != src.device():
        raise ValueError(f"the matrix is on {src.device()}, but the dense tensor is on {x.device}")
    x = for_reading(x)
    weight = for_reading(weight)
    obstacle = _obstacle(weight, x)
    if not obstacle and not with_winners and _prefers_tuned_kernels(src, weight, x, reduce):
        return _tuned(src, weight, x, reduce), None
    if not obstacle and is_on_cpu and row_products.can_read(storage):
        if x.dtype not in row_products.DTYPES:
            out, winners = _product(src.type(x.dtype), x.float(), reduce, with_winners)
            return out.to(x.dtype), winners
        try:
            result = row_products.in_kernels(storage, weight, x, reduce, with_winners)
        except CompileError as error:
            cpu.warn_of(error)
            obstacle = "compiling failed"
        else:
            _CALLER.ran("called directly")
            return result
    _CALLER.fell_back(obstacle or f"there is no kernel for this {reduce} on {x.device.type}")
    return row_products.in_torch(storage.row(), storage.col(), weight, x, rows, reduce)


_untraced_product = torch.compiler.disable(_product)


def _reshaped_product(
    src: SparseBase, x: Tensor, reduce: str, with_winners: bool
) -> tuple[Tensor, Tensor | None]:
    """A batch shares the matrix, so it is just more features."""
    if x.dim() < 2:
        raise ValueError(
            f"the dense tensor must have shape [..., {src.size(1)}, width], but has {list(x.shape)}"
        )
    # The original never compares the sizes, and programs rely on it where the last nodes have no edges.
    src = src if x.shape[-2] == src.size(1) else src.sparse_resize((src.size(0), x.shape[-2]))
    out, winners = _product(src, x.movedim(-2, 0).flatten(1), reduce, with_winners)

    def as_batch(flat: Tensor) -> Tensor:
        return flat.view(len(flat), *x.shape[:-2], x.shape[-1]).movedim(0, -2).contiguous()

    return as_batch(out), None if winners is None else as_batch(winners)


def _obstacle(weight: Tensor | None, x: Tensor) -> str:
    """Why only plain torch will do, or ""."""
    if x.dtype not in DTYPES:
        return f"the dense tensor is {x.dtype}"
    if not holds_plain_values(x) or not (weight is None or holds_plain_values(weight)):
        return "a tensor is a subclass or a wrapper"
    is_reference = settings.backend() == "reference"
    return active_transform() or ("EDGEFUSE_BACKEND is reference" if is_reference else "")


def _prefers_tuned_kernels(src: SparseBase, weight: Tensor | None, x: Tensor, reduce: str) -> bool:
    """Only the tuned kernels run on a GPU, and only they can be seen by `freeze` and the profiler."""
    is_sum = reduce in ("sum", "mean")
    if x.is_cpu and watch.recorder.get() is None and watch.observer is None:
        return is_sum and src.nnz() * x.shape[1] >= _MIN_TUNED_WORK
    if not (x.is_cpu or uses_triton(x.device)):
        return False
    if not x.is_cpu and src.nnz() * x.shape[1] < _MIN_TUNED_WORK and settings.backend() == "auto":
        return False
    has_exact_ranks = src.nnz() < 1 << 24 or int(src.storage.rowcount().max()) < 1 << 24  # counted in float32
    return is_sum or (has_exact_ranks and is_finite(x) and (weight is None or is_finite(weight)))


def _tuned(src: SparseBase, weight: Tensor | None, x: Tensor, reduce: str) -> Tensor:
    matrix = Matrix(*src.csr()[:2], None, src.sparse_sizes(), "rows")
    with decisions.calling(_CALLER):
        indices = (matrix.rows, matrix.columns)
        memo = graphs.recognise(indices, (matrix.shape, matrix.compressed), static=False)
        out = aggregate(Adjacency(with_self_loops(matrix, None, memo), weight, ties=Ties.FIRST), x, reduce)
    _CALLER.ran("called directly")
    return out
