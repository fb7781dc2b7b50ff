"""GCNConv: a projection and a normalised sum, in whichever order is cheaper."""

from typing import Any

from torch_geometric.nn import GCNConv

from edgefuse.ir.break_even import NORMALISED_SUM
from edgefuse.ops.aggregate import combined_aggregate
from edgefuse.pyg.blocks.input_cache import cached_aggregate
from edgefuse.pyg.blocks.neighbours import aggregated_first, projected_first
from edgefuse.pyg.blocks.normalisation import gcn_adjacency
from edgefuse.pyg.blocks.projections import applied, exact_linear, may_project_late
from edgefuse.pyg.preconditions import check_features, info_of, reductions
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime.torch_state import writable_later


@fast_path(GCNConv, NORMALISED_SUM, may_defer=True, projects_first=True)
def gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    check_features(x, layer.node_dim)
    names = reductions(layer)
    lin = layer.lin
    adjacency = gcn_adjacency(layer, info_of(x, x), edge_index, edge_weight)
    if may_project_late(adjacency, x, lin, names):
        sums = cached_aggregate(adjacency, x, names[0])
        # Backward needs the weight for learned edge weights, where stock's does not and lets it change.
        weight = lin.weight.clone() if sums.requires_grad and not x.requires_grad else lin.weight
        out = exact_linear(sums, weight, layer.bias)
        return Outcome(writable_later(out) if x.dim() > 2 else out, aggregated_first(x.shape[-1]))
    projected = applied(lin, x)
    out = combined_aggregate(layer.aggr_module, adjacency, projected, names, layer.bias)
    return Outcome(out, projected_first(projected.shape[-1]))
