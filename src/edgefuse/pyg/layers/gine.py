"""GINEConv: the sum of relu(x_j + edge_attr) and the node's own term in one kernel, and then the user's network.

On a batch of small graphs, the sum and the network run as replayed stages.
"""

import functools
from typing import Any

from torch import Tensor
from torch_geometric.nn import GINEConv

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frontend.lazy.snapshots import for_backward
from edgefuse.ir.break_even import STAGED_SUM
from edgefuse.ir.elementwise import call
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import MatMul
from edgefuse.ir.stage_graph import Arguments, StageGraph, scatter
from edgefuse.ops.aggregate import reduce_neighbours
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import check_edge_index, for_layer
from edgefuse.pyg.blocks.neighbours import for_network
from edgefuse.pyg.blocks.networks import Form, apply_forms, linear_step
from edgefuse.pyg.blocks.staged import check_rows, ends_of, network_after_sum, updated
from edgefuse.pyg.preconditions import (
    Unsupported,
    bipartite_features,
    check_tensor,
    is_autocast,
    is_plain_linear,
    only_reduction,
)
from edgefuse.pyg.registry import Outcome, fast_path, staged_path
from edgefuse.runtime import stage_graphs
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for


@graph_builder
def _summed(reduce: str, projects_edges: bool, adds_own: bool) -> Expr:
    edge: Expr = Input("edge_attr", Domain.EDGE)
    if projects_edges:
        edge = MatMul((edge,), Input("edge weight", Domain.SHARED), Input("edge bias", Domain.SHARED))
    total = reduce_neighbours(call("relu", Input("x", Domain.SOURCE) + edge), reduce)
    return (
        total + Input("own", Domain.TARGET) * Input("1 + eps", Domain.SHARED, wide=False)
        if adds_own
        else total
    )


@fast_path(GINEConv)
def gine(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Outcome:
    features = bipartite_features(layer, x)
    sources = features.sources
    targets = features.targets
    check_edge_index(edge_index)
    if layer.decomposed_layers > 1:
        raise Unsupported("it works chunk by chunk")
    check_tensor(edge_attr, "edge_attr")
    reduce = only_reduction(layer, ("sum", "mean"))
    edges = for_layer(layer, edge_index, None, features.info, size, weighted=False)
    lin = layer.lin
    if lin is not None and not (is_plain_linear(lin) and lin.bias is not None and not is_autocast(sources)):
        raise Unsupported("its projection of edge_attr has hooks, was replaced, or is under autocast")

    tensors = {"x": sources, "edge_attr": edge_attr}
    if lin is not None:
        tensors |= {"edge weight": lin.weight.t(), "edge bias": lin.bias}
    if targets is not None:
        tensors |= {"own": targets, "1 + eps": (1 + layer.eps).squeeze(0)}
    _check_regular(tensors, len(edges.matrix.rows))

    adjacency = adjacency_of(edges, sources.dtype)
    tensors |= adjacency.tensors(reduce, sources.dtype, sources.device)
    if lin is None:
        tensors["edge_attr"] = for_backward(edge_attr)
    graph = _summed(reduce, lin is not None, targets is not None)
    box = [executor_for(adjacency.topology).run(graph, adjacency.topology, tensors, sources.dtype)]
    return Outcome(
        layer.nn(for_network(layer, box)), f"sums relu(x_j + edge_attr) at width {sources.shape[-1]}"
    )


def _check_regular(tensors: dict[str, Tensor], edges: int) -> None:
    """Stock also broadcasts shapes and promotes types, which is left to its own code."""
    if not edges:
        raise Unsupported("it has no edges")
    x = tensors["x"]
    width = x.shape[-1]
    edge_width = len(tensors["edge weight"]) if "edge weight" in tensors else width
    shapes = {
        "x": (len(x), width),
        "edge_attr": (edges, edge_width),
        "edge weight": (edge_width, width),
        "edge bias": (width,),
        "own": (len(tensors.get("own", x)), width),
        "1 + eps": (),
    }
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name] or tensor.dtype != x.dtype or tensor.device != x.device:
            raise Unsupported(f"{name} does not have the shape, type and device that x implies")


@functools.cache
def _sum_of_messages(width: int, edge_width: int, projection: tuple[Form, ...]) -> StageGraph:
    arguments = Arguments()
    source = arguments.leaf(Domain.SOURCE, width)
    edge = arguments.leaf(Domain.EDGE, edge_width)
    message = call("relu", source + [edge, *apply_forms(edge, projection, arguments)][-1])
    return StageGraph(arguments.count, (scatter(message, Domain.TARGET),), kept=(message,))


@staged_path(GINEConv, STAGED_SUM)
def staged_gine(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Outcome:
    width = check_rows(x, "x", x.shape[0])
    edge_width = check_rows(edge_attr, "edge_attr", edge_index.shape[1])
    network = network_after_sum(layer, width, size)
    lin = linear_step(layer.lin, edge_width)
    if (lin is None) != (layer.lin is None) or (lin.form.width if lin else edge_width) != width:
        raise Unsupported("its projection of edge_attr has hooks, or edge_attr does not fit x")
    ends = ends_of(layer, edge_index, x)
    x = for_reading(x)
    graph = _sum_of_messages(width, edge_width, (lin.form,) if lin else ())
    (total,) = stage_graphs.run(graph, ends, x, for_reading(edge_attr), *(lin.tensors if lin else ()))
    return updated(layer, network, total, x)
