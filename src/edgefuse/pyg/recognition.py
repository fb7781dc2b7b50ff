"""From a call's edges to a prepared graph, through the cache."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import GraphError
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import Owned
from edgefuse.graph.handles import Traced, handle_for
from edgefuse.graph.indices import as_array, checked_copy, index_dtype
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.memo import Memo
from edgefuse.graph.resident import with_loops
from edgefuse.graph.topology import Topology
from edgefuse.ops.aggregate import Adjacency
from edgefuse.pyg.edges import Edges
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import is_positive, is_sharded, on_shards, varies

_BLOCK = 1 << 16
_MOST_RANKS = 1 << 24  # the order of tied edges is counted in float32

static_graphs = False  # set by `patch`


def memo_of(edges: Edges) -> Memo:
    matrix = edges.matrix
    return graphs.recognise((matrix.rows, matrix.columns), (matrix.shape, matrix.compressed), static_graphs)


def values_key(edges: Edges) -> Hashable:
    """Stands for the weights, and for all that decides how they are prepared."""
    values = edges.matrix.values
    content = None if values is None else graphs.contents([values], static_graphs)[0]
    return (content, tuple(edges.reductions), edges.ties, edges.promotes)


def validated(edges: Edges, build: Callable[[], Topology]) -> Topology:
    try:
        return build()
    except GraphError as error:
        if edges.stock_checks_indices:
            raise Unsupported(str(error)) from None
        raise


def adjacency_of(edges: Edges, x: Tensor) -> Adjacency:
    if torch.compiler.is_compiling() or is_sharded(edges.matrix.rows):  # the weights' values are not at hand
        weight = edges.matrix.values
        dtype = None if weight is None else weight.dtype
        return Adjacency(looped(edges, None), weight, None, dtype, edges.ties, weight is None)
    memo, values = memo_of(edges), edges.matrix.values
    topology = looped(edges, None, memo)
    if values is None or varies(values):
        return prepared(edges, topology, x)
    return memo.recent((values_key(edges), x.dtype), lambda: prepared(edges, topology, x))


def looped(edges: Edges, loops: int | None, memo: Memo | None = None) -> Topology:
    """In stock's order: the edges that are not loops, then a loop for each of the first `loops` nodes."""
    matrix = edges.matrix
    if is_sharded(matrix.rows):
        return on_shards(matrix.rows, looped, matrix.columns, matrix.rows, matrix.shape, loops)
    if torch.compiler.is_compiling():
        targets, sources = matrix.shape
        handle = torch.ops.edgefuse.recognise(matrix.columns, matrix.rows, sources, targets, loops)
        count = matrix.rows.shape[0] if loops is None else -1
        return cast(Topology, Traced(handle, sources, targets, count, f"{edges.kind} under torch.compile"))
    return _looped(edges, loops, memo or memo_of(edges))


def _looped(edges: Edges, loops: int | None, memo: Memo) -> Topology:
    matrix = edges.matrix
    if loops is None:
        return memo.once("as given", lambda: validated(edges, matrix.topology))

    def build() -> Topology:
        counts, dtype = matrix.shape[::-1], index_dtype(*matrix.shape)
        if resident := matrix.resident_coordinates():
            return Topology(*with_loops(*resident, loops), *counts)
        ends = list(map(checked_copy, matrix.coordinates(), counts, ("source", "target"), (dtype, dtype)))
        keep = ends[0] != ends[1]
        for side in range(2):
            ends[side] = np.concatenate([ends[side][keep], np.arange(loops, dtype=dtype)])
        return Topology(ends[0], ends[1], *counts)

    return memo.once(("looped", loops), lambda: validated(edges, build))


@torch.library.custom_op("edgefuse::recognise", mutates_args=())
def _recognise(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, loops: int | None
) -> Tensor:
    """`looped`, for compiled code."""
    edges = Edges(Matrix(targets, sources, None, (num_targets, num_sources)), [], Ties.SHARE, False, False)
    return handle_for(_looped(edges, loops, memo_of(edges)))


_recognise.register_fake(lambda sources, *_: sources.new_empty(1, dtype=torch.int64))


def prepared(edges: Edges, topology: Topology, x: Tensor) -> Adjacency:
    """Weights that are learned pass through. Others are copied, or dropped where the graph implies them."""
    values = edges.matrix.values
    ranked = edges.ties is Ties.FIRST and not {"max", "min"}.isdisjoint(edges.reductions)
    if ranked and topology.num_edges >= _MOST_RANKS and topology.degrees().max() >= _MOST_RANKS:
        raise Unsupported(f"a node has more than {_MOST_RANKS} edges")
    if values is None:
        return Adjacency(topology, ties=edges.ties)
    if not edges.promotes:
        values = values.to(x.dtype)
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
    scale, weights = topology.scales(DTYPES[values.dtype]).tensor().numpy(), as_array(values)
    sources, targets = edges.matrix.coordinates()
    for start in range(0, len(weights), _BLOCK):
        block = slice(start, start + _BLOCK)
        expected = scale[sources[block]] * scale[targets[block]]
        if not (abs(weights[block] - expected) <= 4 * np.finfo(scale.dtype).eps * expected).all():
            return False
    return True
