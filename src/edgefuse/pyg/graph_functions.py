"""PyG's functions that layers call on the graph: remembered, or run on our kernels."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from edgefuse.core import decisions
from edgefuse.extensions.sparse.adjacency import AdjacencyTensor
from edgefuse.frontend.lazy.edge_sets import EdgeSet, End
from edgefuse.frontend.lazy.entry import can_gather, gather, reduce_messages, to_plain
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frontend.lazy.tensor import Lazy, is_pending, is_permuted
from edgefuse.graph.cache import graphs
from edgefuse.graph.matrices import as_matrix
from edgefuse.ops.aggregate import REDUCTIONS, aggregate
from edgefuse.ops.softmax import normalise
from edgefuse.pyg import break_even, own_code, preconditions, replacements
from edgefuse.pyg.blocks import edges
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.attention import softmax_dtype
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime import topologies
from edgefuse.runtime.executors import varies
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

Stock = Callable[..., Any]


def sparse_product(name: str, stock: Stock, src: Any, other: Any, reduce: str = "sum") -> Tensor:
    """PyG's `spmm` or torch-sparse's, which have one signature, or torch's own product."""
    layer = own_code.current()
    caller = layer.caller if layer else decisions.named(name)
    how = "sum" if reduce == "add" else reduce
    other = for_reading(other)
    try:
        preconditions.check_untraced()
        preconditions.check_kernels(caller, other)
        preconditions.check_features(other)
        if layer is None and break_even.is_tiny_product(src, other):
            raise Unsupported(break_even.TINY)
        if how not in REDUCTIONS or not (edges.is_sparse(src) or type(src) is EdgeIndex):
            raise Unsupported(f"a {reduce} over a {type(src).__name__}")
        describe = edges.for_sorted_product if type(src) is EdgeIndex else edges.for_product
        adjacency = adjacency_of(describe(src, preconditions.info_of(other, None), how), other.dtype)
    except Unsupported as refusal:
        if layer:
            layer.refusal = Unsupported(*refusal.args)
        else:
            caller.fell_back(str(refusal), refusal.cause)
    else:
        with decisions.calling(caller):
            out = aggregate(adjacency, other, how)
        if layer:
            layer.products += 1
        else:
            caller.ran("called directly")
        return out
    if isinstance(src, Tensor) and src.layout is not torch.strided:
        return own_code.run_stock(stock, src, other, reduce)  # or its `torch.sparse.mm` would come back here
    return stock(src, other, reduce)


def softmax(
    stock: Stock, src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
) -> Tensor:
    call = own_code.current()
    end = _end_for_softmax(call, src, index, dim) if call and not replacements.found_in_softmax() else None
    if end is None:
        return stock(src, index, ptr, num_nodes, dim)
    edges, side = end
    fits = num_nodes is None or num_nodes >= edges.needed[side]
    if fits and is_pending(src) and src.shape[1:].numel() > NARROW:  # a softmax for each feature stays lazy
        rows = edges.nodes(side)
        weights = (src - gather(edges, reduce_messages(edges, src.detach(), side, rows, "max"), side)).exp()
        return weights / gather(edges, reduce_messages(edges, weights, side, rows), side)
    src = to_plain(src)
    if fits and can_gather(src, len(src)):
        return normalise(edges.topology, src.to(softmax_dtype(src, src.dtype)), side)
    return stock(src, index, ptr, num_nodes, dim)


def _end_for_softmax(call: own_code.LayerCall, src: Any, index: Any, dim: int) -> End | None:
    """The end of an edge set that `index` lists. If `src` is lazy, the edge set is its own."""
    if not (isinstance(src, Tensor) and isinstance(index, Tensor) and src.dim()):
        return None
    if dim not in (0, -src.dim()) or src.shape[:1] != index.shape:
        return None
    if isinstance(src, Lazy) and is_pending(src):
        edges = src.cell.row_set
        side = edges.end_of(index)
        end = End(edges, side) if side and isinstance(edges, EdgeSet) else call.edge_sets.known(index)
    else:
        end = call.edge_sets.known(index)
    return (
        None if end is None or is_permuted(src) else end
    )  # stock's result would lie in memory as `src` does


@dataclass(frozen=True)
class _Stored:
    """A tensor out of the caller's reach, with no trace of the mode that it was made in."""

    parts: tuple[np.ndarray, ...]
    sparse_size: tuple[int, ...] | None

    def copy(self) -> Tensor:
        tensors = [torch.from_numpy(part).clone() for part in self.parts]
        if self.sparse_size is None:
            return tensors[0]
        pointers, columns, values = tensors
        return torch.sparse_csr_tensor(pointers, columns, values, self.sparse_size, check_invariants=False)


@dataclass(frozen=True)
class _Results:
    stored: list[_Stored | int | None]  # an int stands for the argument in that position

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for each in self.stored if isinstance(each, _Stored) for part in each.parts)


def _vectors(tensor: Tensor) -> tuple[Tensor, ...]:
    """The data of a tensor that can be remembered."""
    is_plain = type(tensor) in (Tensor, AdjacencyTensor)
    if not is_plain or varies(tensor) or not tensor.is_cpu or tensor.dtype == torch.bfloat16:
        raise Unsupported
    if tensor.layout == torch.sparse_csr and tensor.dim() == 2:
        matrix = as_matrix(tensor)
        return matrix.rows, matrix.columns, tensor.values()
    if not holds_plain_values(tensor) or tensor.is_complex():
        raise Unsupported
    return tensor.unbind() if tensor.shape[:-1] == (2,) else (tensor.reshape(-1),)


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return tuple(value.shape), *graphs.contents(_vectors(value), topologies.static_graphs)
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)  # which tells 1 from 1.0 and True
    raise Unsupported


def remembered(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """`gcn_norm` or a self-loop helper, for a layer that calls it at every step. Each caller gets its own copy."""
    given = [*args, *kwargs.values()]
    if active_transform() or not (args and isinstance(args[0], Tensor)):
        return stock(*args, **kwargs)
    try:
        graph = _vectors(args[0])
        key = (
            stock,
            replacements.called_by(stock),
            tuple(kwargs),
            _key(given[1:]),
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
        )

        def compute() -> _Results:
            # As a stock call, or the helpers that it calls would store their results too.
            results = own_code.run_stock(stock, *args, **kwargs)
            return _Results([_store(result, given) for result in results])

        memo = graphs.recognise(graph, ("helpers", tuple(args[0].shape)), topologies.static_graphs)
        results = memo.recent(key, compute)
    except Unsupported:
        return stock(*args, **kwargs)
    return tuple(
        each.copy() if isinstance(each, _Stored) else None if each is None else given[each]
        for each in results.stored
    )


def _store(result: Tensor | None, given: list[Any]) -> _Stored | int | None:
    if result is None:
        return None
    if any(result is argument for argument in given):
        return [result is argument for argument in given].index(True)
    parts = _vectors(result)
    if result.layout == torch.strided:
        return _Stored((result.numpy(),), None)
    return _Stored(tuple(part.clone().numpy() for part in parts), tuple(result.shape))
