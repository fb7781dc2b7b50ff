"""GINConv: the user's network on the neighbours' sum plus the node itself. Its first Linear may move before the sum.

On a batch of small graphs, the sum and the network run as replayed stages.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MLP, GINConv

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.ir.break_even import PLAIN_SUM, STAGED_SUM
from edgefuse.ir.expressions import Domain
from edgefuse.ir.stage_graph import Leaf, StageGraph, scatter
from edgefuse.ops.aggregate import aggregate, combined_aggregate
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import for_layer
from edgefuse.pyg.blocks.neighbours import aggregated_first, for_network, projected_first
from edgefuse.pyg.blocks.projections import project_early
from edgefuse.pyg.blocks.staged import check_rows, ends_of, network_after_sum, updated
from edgefuse.pyg.preconditions import Unsupported, bipartite_features, is_untouched
from edgefuse.pyg.registry import Outcome, fast_path, staged_path
from edgefuse.runtime import stage_graphs
from edgefuse.runtime.executors import executor_for, is_positive

_MAX_NARROWING = 2  # beyond which it is cheaper to project before the sum


@fast_path(GINConv, PLAIN_SUM, may_defer=True)
def gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Outcome:
    features = bipartite_features(layer, x)
    sources = features.sources
    targets = features.targets
    edges = for_layer(layer, edge_index, None, features.info, size, weighted=False)
    adjacency = adjacency_of(edges, sources.dtype)
    first = _first_module(layer.nn)
    own_weight = 1 + layer.eps
    may_reorder = sources is targets and own_weight.dtype == sources.dtype and is_positive(own_weight)
    if may_reorder and (
        early := project_early(adjacency, sources, first, edges.reductions, layer.eps.requires_grad)
    ):
        own = _scaled(own_weight, early[0])
        offset = own if first.bias is None else own + first.bias
        out = for_network(layer, [aggregate(adjacency, early[0], edges.reductions[0], offset)])
        return Outcome(_after_first(layer.nn, out), projected_first(out.shape[-1]))
    offset = None if targets is None else _scaled(own_weight, targets)
    box = [combined_aggregate(layer.aggr_module, adjacency, sources, edges.reductions, offset)]
    return Outcome(layer.nn(for_network(layer, box)), aggregated_first(sources.shape[-1]))


def _scaled(weight: Tensor, x: Tensor) -> Tensor:
    """weight * x, or x itself for the default `eps`, which is fixed at 0."""
    executor = executor_for()
    is_fixed = executor.sees_values and not executor.records_ops and not weight.requires_grad
    is_plain = is_fixed and weight.is_cpu and (weight.shape, weight.dtype) == ((1,), x.dtype)
    return x if is_plain and weight.item() == 1 else weight * x


def _first_module(network: Any) -> Any:
    """The module that sees the network's input, if that can be known."""
    if type(network) in (torch.nn.Sequential, MLP) and is_untouched(network):
        return next(iter(network.lins if type(network) is MLP else network), None)
    return network


def _after_first(network: Any, x: Tensor) -> Tensor:
    if type(network) is MLP:
        rest = copy.copy(network)  # shares every parameter and buffer
        rest._modules = network._modules | {
            "lins": torch.nn.ModuleList([torch.nn.Identity(), *network.lins[1:]])
        }
        return rest(x)
    for module in list(network)[1:] if type(network) is torch.nn.Sequential else ():
        x = module(x)
    return x


@functools.cache
def _sum_of_sources(width: int) -> StageGraph:
    return StageGraph(1, (scatter(Leaf(0, Domain.SOURCE, width), Domain.TARGET),))


@staged_path(GINConv, STAGED_SUM)
def staged_gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Outcome:
    width = check_rows(x, "x", x.shape[0])
    network = network_after_sum(layer, width, size)
    if not network.steps or width > _MAX_NARROWING * network.steps[0].form.width:
        raise Unsupported("its network does not begin with a plain module that is at least half as wide as x")
    ends = ends_of(layer, edge_index, x)
    x = for_reading(x)
    (total,) = stage_graphs.run(_sum_of_sources(width), ends, x)
    return updated(layer, network, total, x)
