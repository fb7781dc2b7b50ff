"""ChebConv: a Chebyshev polynomial in the scaled Laplacian, with a weight for each term."""

from typing import Any

from torch_geometric.nn import ChebConv

from edgefuse.ir.break_even import NORMALISED_SUM
from edgefuse.pyg.blocks.normalisation import negated_laplacian
from edgefuse.pyg.blocks.polynomials import Basis, checked_weights, polynomial
from edgefuse.pyg.preconditions import info_of
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(ChebConv, NORMALISED_SUM)
def cheb(
    layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, batch: Any = None, lambda_max: Any = None
) -> Outcome:
    weights = checked_weights(layer, x, edge_index)
    adjacency = negated_laplacian(layer, info_of(x, x), edge_index, edge_weight, batch, lambda_max)
    # Negating the matrix negates the odd terms.
    signed = [-weight if degree % 2 else weight for degree, weight in enumerate(weights)]
    return polynomial(Basis.CHEBYSHEV, adjacency, x, signed, layer.bias)
