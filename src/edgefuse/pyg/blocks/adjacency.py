"""From a call's edges to a prepared graph and its weights, which are remembered by their content."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import GraphError
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import Owned
from edgefuse.graph.indices import as_array
from edgefuse.graph.memo import Memo
from edgefuse.graph.topology import Topology
from edgefuse.ops.aggregate import Adjacency
from edgefuse.pyg.blocks.edges import Edges
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime import topologies
from edgefuse.runtime.executors import executor_for, is_positive, varies
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.launch import DTYPES

_EDGES_A_BLOCK = 1 << 16
_MAX_RANKS = 1 << 24  # the order of tied edges is counted in float32


def can_remember(edges: Edges) -> bool:
    """Whether all of their indices and weights are at hand, to be known again by their content."""
    executor = executor_for(edges.matrix.rows)
    return executor.sees_values and executor.holds_all_rows


def weights_key(edges: Edges) -> Hashable:
    """Stands for the weights, and for all that decides how they are prepared."""
    values = edges.matrix.values
    content = None if values is None else graphs.contents([values], topologies.static_graphs)[0]
    return (content, tuple(edges.reductions), edges.ties, edges.promotes)


def validated(edges: Edges, build: Callable[[], Topology]) -> Topology:
    try:
        return build()
    except GraphError as error:
        if edges.stock_checks_indices:
            raise Unsupported(str(error)) from None
        raise


def topology_for(edges: Edges, loops: int | None = None, memo: Memo | None = None) -> Topology:
    """With `loops` as in `topologies.with_self_loops`. Giving the edges' `memo` saves reading them again."""
    matrix = edges.matrix
    if memo is not None:
        return validated(edges, lambda: topologies.with_self_loops(matrix, loops, memo))
    return validated(edges, lambda: executor_for(matrix.rows).topology(matrix, loops, edges.kind))


def adjacency_of(edges: Edges, dtype: torch.dtype) -> Adjacency:
    """For features of that type."""
    weight = edges.matrix.values
    if not can_remember(edges):
        weight_type = None if weight is None else weight.dtype
        return Adjacency(topology_for(edges), weight, None, weight_type, edges.ties, positive=weight is None)
    memo = topologies.memo_of(edges.matrix)
    topology = topology_for(edges, None, memo)
    if weight is None or varies(weight):
        return with_weights(edges, topology, dtype)
    return memo.recent((weights_key(edges), dtype), lambda: with_weights(edges, topology, dtype))


def with_weights(edges: Edges, topology: Topology, dtype: torch.dtype) -> Adjacency:
    """Weights that are learned pass through. Others are copied, or dropped where the graph implies them."""
    values = edges.matrix.values
    ranked = edges.ties is Ties.FIRST and not {"max", "min"}.isdisjoint(edges.reductions)
    if ranked and topology.num_edges >= _MAX_RANKS and topology.degrees().max() >= _MAX_RANKS:
        raise Unsupported(f"a node has more than {_MAX_RANKS} edges")
    if values is None:
        return Adjacency(topology, ties=edges.ties)
    if not edges.promotes:
        values = values.to(dtype)
    plain = Adjacency(topology, dtype=values.dtype if edges.promotes else None, ties=edges.ties)
    if varies(values):
        return replace(plain, weight=values)
    if values[:1].eq(1).all() and values.eq(1).all():
        return plain
    if edges.reductions == ["sum"] and _is_normalisation(edges, values, topology):
        return replace(plain, scale=values.dtype)
    return replace(plain, weight=Owned.copy_of(values), positive=is_positive(values))


def _is_normalisation(edges: Edges, values: Tensor, topology: Topology) -> bool:
    """Whether the weights are GCN's normalisation of an unweighted graph, which one number a node replaces."""
    if topology.num_sources != topology.num_targets or values.element_size() < 4 or not values.is_cpu:
        return False
    scale = topology.host_values("scales", DTYPES[values.dtype]).tensor().numpy()
    weights = as_array(values)
    sources, targets = edges.matrix.coordinates()
    for start in range(0, len(weights), _EDGES_A_BLOCK):
        block = slice(start, start + _EDGES_A_BLOCK)
        expected = scale[sources[block]] * scale[targets[block]]
        if not (abs(weights[block] - expected) <= 4 * np.finfo(scale.dtype).eps * expected).all():
            return False
    return True
