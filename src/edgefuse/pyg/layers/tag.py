"""TAGConv: a polynomial in the normalised adjacency matrix, with a weight for each power."""

from typing import Any

from torch_geometric.nn import TAGConv

from edgefuse.ir.break_even import NORMALISED_SUM
from edgefuse.pyg.blocks.normalisation import gcn_adjacency
from edgefuse.pyg.blocks.polynomials import Basis, checked_weights, polynomial
from edgefuse.pyg.preconditions import info_of
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(TAGConv, NORMALISED_SUM)
def tag(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    weights = checked_weights(layer, x, edge_index)
    adjacency = gcn_adjacency(layer, info_of(x, x), edge_index, edge_weight)
    return polynomial(Basis.POWERS, adjacency, x, weights, layer.bias)
