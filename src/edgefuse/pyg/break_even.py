"""Which calls are too small to gain. This runs at every call, so it reads little but two shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, strided
from torch.fx.experimental import symbolic_shapes

from edgefuse.core import settings
from edgefuse.core.trees import tensors_in
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.graph.matrices import is_sparse_tensor
from edgefuse.ir.break_even import (
    ANY_MESSAGE,
    MIN_SHARE_FOR_PRODUCTS,
    MIN_STAGED_EDGES,
    MIN_STAGED_MULTIPLY_ADDS,
    MIN_STEPS_ON_GPU,
    PLAIN_SUM,
    PROJECTED_MESSAGE,
    BreakEven,
)
from edgefuse.pyg.registry import FAST_PATHS, STAGED_PATHS
from edgefuse.pyg.typed.sizes import LAYER_RULES
from edgefuse.runtime import matmul
from edgefuse.runtime.executors import executor_for

TINY = "the graph is so small that stock is faster"
TINY_GATHERS = "it gathers so few edges at a time that stock is faster"

_MIN_SHARE_OF_GRAPH = 0.9  # for a gather to count as the whole graph's, as after self loops were removed
_MIN_EDGES_A_NODE = 2  # a lazy gather copies every node's row, and stock only those that it reads
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def edges_in(graph: Any) -> Any:
    if isinstance(graph, Tensor):
        return graph.shape[1] if graph.layout is strided else graph._nnz()
    return None if graph is None else graph.nnz()  # torch-sparse's


def is_tiny(layer: Any, x: Any, graph: Any) -> bool:
    if graph is None:
        return False
    path = FAST_PATHS.get(type(layer))
    limit = ANY_MESSAGE if path is None else path.break_even
    is_on_gpu = isinstance(graph, Tensor) and not graph.is_cpu and graph.layout is strided
    if not is_on_gpu or path is None or path.edge_width:
        return _is_below(limit, graph, width_of(layer, x))
    # Products are torch's there, so only the width of stock's messages counts.
    if path.projects_first:
        return _is_below(limit, graph, outputs_of(layer))
    has_backward = any(each.requires_grad for each in tensors_in(x))  # which is half of stock's time
    return _is_below(limit, graph, _input_width(x), parts=1 if has_backward else 2)


def is_plainly_tiny(layer: Any, x: Any, graph: Any) -> bool:
    """A shortcut for the usual tiny call, on which `is_tiny` and the rules beside it would take a tenth of its time."""
    if type(x) is not Tensor or type(graph) is not Tensor or graph.dtype is not torch.int64 or x.is_nested:
        return False
    kind = type(layer)
    shape = x.shape
    ends = graph.shape
    if len(shape) != 2 or len(ends) != 2 or type(ends[0]) is not int or ends[0] != 2 or kind in LAYER_RULES:
        return False
    path = FAST_PATHS.get(kind)
    limit = ANY_MESSAGE if path is None else path.break_even
    width = path.edge_width(layer) if path and path.edge_width else max(shape[1], outputs_of(layer))
    return (
        _has_few_steps(limit, ends[1], width, graph.is_cpu)
        and (kind not in STAGED_PATHS or ends[1] < MIN_STAGED_EDGES or not graph.is_cpu)
        and _may_choose(graph)
    )


def suits_stages(layer: Any, x: Any, graph: Any) -> bool:
    """Whether to try the staged path that this kind of layer has."""
    if type(x) not in (Tensor, torch.nn.Parameter, Lazy) or type(graph) is not Tensor:
        return False
    if graph.layout is not strided or x.is_nested or x.dim() != 2 or torch.jit.is_tracing():
        return False
    nodes = x.shape[0]
    edges = graph.shape[1]
    if not (type(nodes) is type(edges) is int and _stages_pay(layer, nodes, edges, width_of(layer, x))):
        return False
    is_plain = x.dtype is torch.float32 and graph.dtype is torch.int64 and graph.is_cpu
    return (
        is_plain
        and deferral.can_stage(x)
        and not torch.is_autocast_enabled("cpu")
        and settings.backend() != "reference"
    )


def _stages_pay(layer: Any, nodes: int, edges: int, width: int) -> bool:
    share = STAGED_PATHS[type(layer)].sizes.share_of_least(nodes, edges, width)
    if not MIN_SHARE_FOR_PRODUCTS <= share < 1:
        return share >= 1
    weights = sum(each.numel() for each in layer.parameters() if type(each) is torch.nn.Parameter)
    return nodes * weights >= MIN_STAGED_MULTIPLY_ADDS and matmul.outruns_torch()


def is_tiny_product(matrix: Any, x: Any, parts: int = 1) -> bool:
    is_dense = type(x) in (Tensor, torch.nn.Parameter, Lazy) and x.dim() >= 2
    has_sizes = is_dense and (is_sparse_matrix(matrix) or is_edge_index(matrix))
    return has_sizes and _is_below(PLAIN_SUM, matrix, x.numel() // (x.shape[-2] or 1), parts)


def outputs_of(layer: Any) -> int:
    """The width of its result over all heads, or 0 if it does not say."""
    outputs = layer.__dict__.get("out_channels")
    heads = layer.__dict__.get("heads", 1)
    return outputs * heads if type(outputs) is int and type(heads) is int else 0


def width_of(layer: Any, x: Any) -> int:
    """What the size rule counts for this input. By default it is the wider of that and the output."""
    if edge_width := _edge_width(layer):
        return edge_width(layer)
    outputs = outputs_of(layer)
    return max(_input_width(x), outputs) if outputs else _input_width(x)


def _input_width(x: Any) -> int:
    """As far as it can be seen."""
    x = x[0] if type(x) is tuple and x else x
    shape = x.shape if (type(x) is Tensor or type(x) is Lazy) and not x.is_nested else ()
    return shape[1] if len(shape) == 2 else x.numel() // (shape[-2] or 1) if len(shape) > 2 else 0


def _edge_width(layer: Any) -> Callable[[Any], int] | None:
    path = FAST_PATHS.get(type(layer))
    return None if path is None else path.edge_width


def is_tiny_gather(layer: Any, x: Tensor, index: Tensor, edges_in_graph: int | None) -> bool:
    """A layer may project a wide input first, or cut a large graph into many small ones, as RGCNConv does."""
    edges = index.numel()
    is_whole = edges_in_graph is not None and edges >= _MIN_SHARE_OF_GRAPH * edges_in_graph
    # An explained layer has passed the lower limit of its fast path, which it cannot take.
    if is_whole and not (_edge_width(layer) or layer.explain):
        width = x.shape[1:].numel()
        is_projected = width == outputs_of(layer)
        return (
            is_projected
            and _has_few_steps(PROJECTED_MESSAGE, edges, width, index.is_cpu)
            and _may_choose(index)
        )
    is_small = _has_few_steps(ANY_MESSAGE, edges, x.shape[1:].numel(), index.is_cpu)
    return (is_small or edges < _MIN_EDGES_A_NODE * len(x)) and _may_choose(index)


def _has_few_steps(limit: BreakEven, edges: int, width: int, is_cpu: bool) -> bool:
    if is_cpu:
        return limit.steps(edges, width) < limit.min_steps
    return limit.steps_on_gpu(edges, width) < MIN_STEPS_ON_GPU


def _is_below(limit: BreakEven, graph: Any, width: int, parts: int = 1) -> bool:
    """For one of so many `parts` of its edges."""
    is_cpu = graph.is_cpu if isinstance(graph, Tensor) else not graph.is_cuda()
    small = _has_few_steps(limit, edges_in(graph) // parts, width, is_cpu)
    if torch.compiler.is_compiling():
        small = symbolic_shapes.guard_or_false(small)  # the size may depend on data
    return type(small) is bool and small and _may_choose(graph)  # a tracer's sizes are not numbers


def _may_choose(graph: Any) -> bool:
    return settings.backend() == "auto" and executor_for(graph).may_run_stock


def is_sparse_matrix(value: Any) -> bool:
    return value.layout in _SPARSE_LAYOUTS if isinstance(value, Tensor) else is_sparse_tensor(value)


def is_edge_index(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is strided
        and not value.dtype.is_floating_point
        and value.dim() == 2
        and value.shape[0] == 2
    )
