"""Fast paths: each takes the arguments of one stock layer's `forward`, and also says what it did."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import MLP, GCNConv, GINConv, GraphConv, SAGEConv

from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.pyg import ordering
from edgefuse.pyg.edges import for_layer
from edgefuse.pyg.inputs import aggregated
from edgefuse.pyg.normalisation import normalised
from edgefuse.pyg.preconditions import check_features, feature_pair, is_plain_linear, is_untouched, reductions
from edgefuse.pyg.projections import applied, summed
from edgefuse.pyg.recognition import adjacency_of
from edgefuse.runtime.matmul import linear

Outcome = tuple[Tensor, str]


def gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    check_features(x, layer.node_dim)
    names, lin = reductions(layer), layer.lin
    if layer.normalize:
        adjacency = normalised(layer, x, edge_index, edge_weight)
    else:
        adjacency = adjacency_of(for_layer(layer, edge_index, edge_weight, (x, x), None, weighted=True), x)
    if (
        ordering.commutes(adjacency, x, lin, names)
        and lin.bias is None
        and not ordering.is_cheaper_first(adjacency, lin)
        and (x.is_cpu or lin.weight.shape[0] > lin.weight.shape[1])  # on a GPU, a tie is not worth a wait
        and ordering.values_commute(adjacency, x, lin.weight)
    ):
        sums = aggregated(adjacency, x, names[0])
        # Backward needs the weight for learned edge weights, where stock's does not and lets it change.
        weight = lin.weight.clone() if sums.requires_grad and not x.requires_grad else lin.weight
        return linear(sums, weight, layer.bias), _aggregated_first(x)
    projected = applied(lin, x)
    return _reduce(layer, adjacency, projected, names, layer.bias), _projected_first(projected)


def sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Outcome:
    sources, targets = pair = feature_pair(layer, x)
    edges = for_layer(layer, edge_index, None, pair, size, weighted=False)
    adjacency = adjacency_of(edges, sources)
    if layer.project and hasattr(layer, "lin"):
        sources = applied(layer.lin, sources).relu()
    root = layer.lin_r if layer.root_weight and targets is not None else None
    out, method = _neighbours_and_root(
        layer, adjacency, edges.reductions, (sources, targets), layer.lin_l, root
    )
    return functional.normalize(out, p=2.0, dim=-1) if layer.normalize else out, method


def graph_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Outcome:
    sources, targets = pair = feature_pair(layer, x)
    edges = for_layer(layer, edge_index, edge_weight, pair, size, weighted=True)
    root = None if targets is None else layer.lin_root
    return _neighbours_and_root(
        layer, adjacency_of(edges, sources), edges.reductions, pair, layer.lin_rel, root
    )


def gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Outcome:
    sources, targets = pair = feature_pair(layer, x)
    edges = for_layer(layer, edge_index, None, pair, size, weighted=False)
    adjacency, names = adjacency_of(edges, sources), edges.reductions
    first = _first_module(layer.nn)
    alike = sources is targets and layer.eps.dtype == sources.dtype
    movable = alike and not torch.compiler.is_compiling() and (layer.eps >= -1).all()
    if movable and (
        early := ordering.project_early(adjacency, sources, first, names, layer.eps.requires_grad)
    ):
        own = (1 + layer.eps) * early[0]
        out = aggregate(adjacency, early[0], names[0], own if first.bias is None else own.add_(first.bias))
        return _after_first(layer.nn, out), _projected_first(early[0])
    own = None if targets is None else (1 + layer.eps) * targets
    return layer.nn(_reduce(layer, adjacency, sources, names, own)), _aggregated_first(sources)


FAST_PATHS: dict[Any, Callable[..., Outcome]] = {
    GCNConv: gcn,
    SAGEConv: sage,
    GraphConv: graph_conv,
    GINConv: gin,
}


def _aggregated_first(x: Tensor) -> str:
    return f"aggregates at width {x.shape[-1]}, then projects"


def _projected_first(projected: Tensor) -> str:
    return f"projects, then aggregates at width {projected.shape[-1]}"


def _reduce(
    layer: Any, adjacency: Adjacency, x: Tensor, names: list[str], offset: Tensor | None = None
) -> Tensor:
    if len(names) == 1:
        return aggregate(adjacency, x, names[0], offset)
    out = layer.aggr_module.combine([aggregate(adjacency, x, name) for name in names])
    return out if offset is None else out + offset


def _neighbours_and_root(
    layer: Any, adjacency: Adjacency, names: list[str], x: tuple[Tensor, Any], lin: Any, root: Any
) -> Outcome:
    """lin(aggregate(sources)) + root(targets), in as few passes over memory as the two modules allow."""
    sources, targets = x
    plain_root = is_plain_linear(root) and root.bias is None
    saved = plain_root and root.weight.requires_grad and _base(sources) is _base(targets)
    shares_x = root is not None and sources is targets
    if (plain_root or root is None) and (
        early := ordering.project_early(adjacency, sources, lin, names, saved, root if shares_x else None)
    ):
        offset = (
            early[1] if shares_x else lin.bias if root is None else linear(targets, root.weight, lin.bias)
        )
        return aggregate(adjacency, early[0], names[0], offset), _projected_first(early[0])
    is_private = len(names) == 1 and is_plain_linear(lin)
    reduced = (
        aggregated(adjacency, sources, names[0]) if is_private else _reduce(layer, adjacency, sources, names)
    )
    out = applied(lin, reduced) if root is None else summed(lin, reduced, root, targets)
    return out, _aggregated_first(sources)


def _base(tensor: Tensor) -> Tensor:
    """Views of one base share the counter by which autograd notices a change."""
    return tensor if tensor._base is None else tensor._base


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
