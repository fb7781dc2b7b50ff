"""What each of PyG's graph arguments means, quirks included. Its two paths differ, so each keeps its own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric import EdgeIndex

from edgefuse.core import internals
from edgefuse.core.decisions import Cause
from edgefuse.graph.matrices import Matrix, as_matrix, is_sparse_tensor
from edgefuse.ops.arguments import checked_weight
from edgefuse.pyg.preconditions import FeatureInfo, Unsupported, check_tensor, reductions
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.launch import DTYPES


@dataclass(frozen=True)
class Edges:
    matrix: Matrix
    reductions: list[str]
    ties: Ties
    promotes: bool  # whether the weights' dtype takes part in the result's
    stock_checks_indices: bool  # if not, stock may crash on a bad one, and we raise instead of stepping aside
    kind: str = ""  # of the layer


def is_sparse(edge_index: Any) -> bool:
    return is_sparse_tensor(edge_index) or (
        isinstance(edge_index, Tensor) and edge_index.layout != torch.strided
    )


def check_edge_index(edge_index: Any) -> None:
    if is_sparse(edge_index):
        raise Unsupported("its fast path takes an edge_index")


def _is_extreme(names: list[str]) -> bool:
    return "max" in names or "min" in names


def _check_on_cpu(x: FeatureInfo, index: Tensor) -> None:
    if x.device.type != "cpu" or not index.is_cpu:
        raise Unsupported(
            "on a GPU, sparse matrices and sorted products are left to cuSPARSE", Cause.SPARSE_MATRIX
        )


def _check_finite(reduce: str, x: FeatureInfo, *others: Tensor | None) -> None:
    if not (x.is_finite() and all(is_finite(tensor) for tensor in others if tensor is not None)):
        raise Unsupported(f"sparse libraries each treat NaN and infinity in a {reduce} in their own way")


def _sparse_matrix(adj_t: Any, x: FeatureInfo) -> Matrix:
    if isinstance(adj_t, Tensor):
        if adj_t.dim() != 2 or adj_t.dense_dim() or len(x.shape) != 2:
            raise Unsupported("the sparse matrix or x is batched", Cause.SPARSE_MATRIX)
        if adj_t.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            raise Unsupported(f"the sparse matrix is {adj_t.layout}", Cause.SPARSE_MATRIX)
    elif len(adj_t.sizes()) != 2:
        raise Unsupported("the sparse matrix has several values in an entry", Cause.SPARSE_MATRIX)
    matrix = as_matrix(adj_t)
    check_tensor(matrix.columns, "the sparse matrix")
    _check_on_cpu(x, matrix.columns)
    if matrix.shape[1] != x.shape[-2]:
        raise Unsupported(
            f"the sparse matrix has {matrix.shape[1]} columns, and x {x.shape[-2]} rows", Cause.SPARSE_MATRIX
        )
    return matrix


def _sums_duplicates(reduce: str) -> bool:
    """Then an uncoalesced matrix need not be sorted at every call."""
    return reduce == "sum" and not internals.UNCOALESCED.obstacle


def for_product(adj_t: Any, x: FeatureInfo, reduce: str, factors: tuple[Tensor, ...] = ()) -> Edges:
    """`spmm(adj_t, x, reduce)`. `factors` are whatever else enters x before the product."""
    if isinstance(adj_t, Tensor) and adj_t.layout == torch.sparse_coo and not _sums_duplicates(reduce):
        adj_t = adj_t.coalesce()  # as stock's conversion to CSR does
    matrix = _sparse_matrix(adj_t, x)
    if isinstance(adj_t, Tensor) and (adj_t.dtype != x.dtype or torch.is_autocast_enabled("cpu")):
        raise Unsupported("torch's sparse product decides what mixed precision means")
    if matrix.values is not None and matrix.values.dtype not in DTYPES:
        raise Unsupported(f"the sparse matrix holds {matrix.values.dtype}", Cause.SPARSE_MATRIX)
    if _is_extreme([reduce]):
        _check_finite(reduce, x, matrix.values, *factors)
    return Edges(matrix, [reduce], Ties.FIRST, promotes=False, stock_checks_indices=False)


def for_sorted_product(edge_index: Any, x: FeatureInfo, reduce: str) -> Edges:
    """`spmm` of an EdgeIndex, whose row 0 holds the rows of a matrix."""
    if not edge_index.is_sorted_by_row or len(x.shape) != 2 or _is_extreme([reduce]):
        raise Unsupported("of an EdgeIndex only sums and means of sorted rows are accelerated")
    rows, columns = _index_rows(edge_index.as_tensor())
    _check_on_cpu(x, rows)
    shape = tuple(edge_index.get_sparse_size())
    if shape[1] != x.shape[0] or torch.is_autocast_enabled("cpu"):
        raise Unsupported("x does not match the EdgeIndex, or autocast is on")
    return Edges(
        Matrix(rows, columns, None, (shape[0], shape[1])),
        [reduce],
        Ties.FIRST,
        promotes=False,
        stock_checks_indices=False,
    )


def for_layer(layer: Any, edge_index: Any, weight: Any, x: FeatureInfo, size: Any, weighted: bool) -> Edges:
    """The layer's `propagate`. `weighted` says whether its `message` takes an edge weight."""
    names = reductions(layer)
    if not is_sparse(edge_index):
        return _for_edge_index(layer, edge_index, weight, x, size, names)
    if layer.flow != "source_to_target":
        raise Unsupported("PyG refuses a sparse matrix with flow='target_to_source'", Cause.SPARSE_MATRIX)
    if layer.fuse:
        if layer.aggr.replace("add", "sum") != names[0]:
            raise Unsupported("its aggr and aggr_module disagree")
        # Torch's values always count. A SparseTensor's count only where the message is weighted.
        if is_sparse_tensor(edge_index) and not weighted:
            edge_index = edge_index.set_value(None, layout=None)
        return for_product(edge_index, x, names[0], _made_parameters(layer) if _is_extreme(names) else ())

    matrix = _sparse_matrix(edge_index, x)
    is_torch_coo = isinstance(edge_index, Tensor) and edge_index.layout == torch.sparse_coo
    if matrix.compressed == "columns" or (is_torch_coo and not edge_index.is_coalesced()):
        raise Unsupported("PyG gathers only from a CSR or coalesced COO matrix")
    _sizes(matrix.shape[::-1], x)
    _check_no_segments(layer, names)
    values = (
        _edge_weight(matrix.values if weight is None else weight, len(matrix.columns), x)
        if weighted
        else None
    )
    return Edges(
        replace(matrix, values=values), names, Ties.SHARE_WITH_ZERO, promotes=True, stock_checks_indices=True
    )


def _made_parameters(layer: Any) -> tuple[Tensor, ...]:
    return tuple(each for each in layer.parameters() if not torch.nn.parameter.is_lazy(each))


def _for_edge_index(
    layer: Any, edge_index: Any, weight: Any, x: FeatureInfo, size: Any, names: list[str]
) -> Edges:
    forward = layer.flow == "source_to_target"
    fused = False
    if type(edge_index) is EdgeIndex:
        fused = layer.fuse and layer.SUPPORTS_FUSED_EDGE_INDEX and edge_index.is_sorted_by_col
        size = edge_index.get_sparse_size() if fused else edge_index.sparse_size()
        special = _is_extreme(names) and torch_geometric.typing.WITH_TORCH_SPARSE
        if fused and (not forward or special or len(x.shape) != 2):
            raise Unsupported("PyG's own product of a sorted EdgeIndex has other rules for this case")
        if edge_index.is_sorted:
            _check_no_segments(layer, names)
        edge_index = edge_index.as_tensor()
    first, second = _index_rows(edge_index)
    if fused:
        _check_on_cpu(x, first)
    if not (first.is_cpu and x.device.type == "cpu") and first.device != x.device:
        raise Unsupported("x and edge_index are on different devices")
    holds_all_edges = executor_for(edge_index).holds_all_rows
    if holds_all_edges and not x.holds_all_rows:
        raise Unsupported("x is sharded, but edge_index is not; take it from the closure's argument")
    if not holds_all_edges and len(x.shape) != 2:
        raise Unsupported("x is a batch")
    sizes = _sizes(size, x)
    if not forward and sizes[0] != sizes[1]:
        raise Unsupported("flow='target_to_source' on a bipartite graph")
    values = _edge_weight(weight, len(first), x)
    rows, columns = (second, first) if forward else (first, second)
    return Edges(
        Matrix(rows, columns, values, (sizes[1], sizes[0])),
        names,
        _scatter_ties(layer, names, x, values),
        promotes=True,
        stock_checks_indices=not fused
        and first.is_cpu,  # on a GPU, its check ends the process's use of the device
        kind=type(layer).__name__,
    )


def _scatter_ties(layer: Any, names: list[str], x: FeatureInfo, values: Tensor | None) -> Ties:
    """On a GPU, PyG gives a max or min to torch-scatter if it is installed. That picks any one of the ties."""
    if x.device.type == "cpu" or not (_is_extreme(names) and torch_geometric.typing.WITH_TORCH_SCATTER):
        return Ties.SHARE_WITH_ZERO
    _check_finite("max or min", x, values, *_made_parameters(layer))
    return Ties.FIRST


def _index_rows(edge_index: Any) -> tuple[Tensor, ...]:
    check_tensor(edge_index, "edge_index")
    if edge_index.dtype not in (torch.int32, torch.int64) or edge_index.dim() != 2 or len(edge_index) != 2:
        raise Unsupported(f"edge_index is {edge_index.dtype} with shape {list(edge_index.shape)}")
    return edge_index.unbind()


def _sizes(size: Any, x: FeatureInfo) -> tuple[int, int]:
    """The number of sources and of targets."""
    sources = x.shape[-2]
    targets = x.targets
    stated = (None, None) if size is None else tuple(size)
    if (
        len(stated) != 2
        or stated[0] not in (None, sources)
        or (targets is not None and stated[1] not in (None, targets))
    ):
        raise Unsupported(f"the graph's size {stated} does not match x")
    return sources, next(int(count) for count in (targets, stated[1], sources) if count is not None)


def _check_no_segments(layer: Any, names: list[str]) -> None:
    if _is_extreme(names) and any(
        getattr(part, "_deterministic", False) for part in layer.aggr_module.modules()
    ):
        raise Unsupported(
            "with deterministic algorithms on, PyG's max and min of sorted edges follow other rules"
        )


def _edge_weight(weight: Any, edges: int, x: FeatureInfo) -> Tensor | None:
    if weight is None:
        return None
    check_tensor(weight, "edge_weight")
    try:
        return checked_weight(weight, x.dtype, x.device, edges)
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
