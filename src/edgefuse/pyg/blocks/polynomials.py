"""The sum over k of `P_k(A) @ x @ W_k.T`, for polynomials P_k of an adjacency matrix A.

The products come before the hops if their results are narrower than x, and otherwise after them, as in stock.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.pyg.blocks.edges import check_edge_index
from edgefuse.pyg.blocks.projections import values_commute
from edgefuse.pyg.preconditions import (
    Unsupported,
    check_features,
    is_autocast,
    is_plain_linear,
    only_reduction,
)
from edgefuse.pyg.registry import Outcome
from edgefuse.runtime.executors import executor_for


class Basis(enum.Enum):
    POWERS = enum.auto()  # P_k = A P_(k-1)
    CHEBYSHEV = enum.auto()  # P_1 = A, and then P_k = 2 A P_(k-1) - P_(k-2)


def checked_weights(layer: Any, x: Any, edge_index: Any) -> list[Tensor]:
    """Those of the layer's `lins`. Raises Unsupported unless `polynomial` suits the call."""
    check_features(x, layer.node_dim)
    check_edge_index(edge_index)
    only_reduction(layer, ("sum",))
    if len(layer.lins) < 2:
        raise Unsupported("it makes no hop")
    if not all(is_plain_linear(lin) and lin.bias is None for lin in layer.lins):
        raise Unsupported("its Linear modules are lazy, hooked or replaced")
    types = {each.dtype for each in (x, layer.bias, *(lin.weight for lin in layer.lins)) if each is not None}
    if is_autocast(x) or types not in ({torch.float32}, {torch.float64}):
        raise Unsupported("it runs in half or mixed precision")
    return [lin.weight for lin in layer.lins]


def polynomial(
    basis: Basis, adjacency: Adjacency, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None
) -> Outcome:
    if adjacency.result_dtype(x.dtype) != x.dtype:
        raise Unsupported("its edge weights are of a wider type than x")
    outputs, inputs = weights[0].shape
    executor = executor_for(x)
    hops = len(weights) - 1
    # Stock's backward keeps x only for the first weight. Without that one, the caller may change x in place.
    may_keep_x = weights[0].requires_grad or not any(weight.requires_grad for weight in weights)
    if outputs < inputs and may_keep_x and x.numel() and values_commute(adjacency):
        terms = executor.project([x], [([weights[0]], bias), *(([weight], None) for weight in weights[1:])])
        if values_commute(adjacency, *terms[1:]):
            out = _nested_sum(basis, adjacency, terms)
            return Outcome(out, f"projects, then aggregates {hops} times at width {outputs}")
    (out,) = executor.project(_basis_values(basis, adjacency, x, hops), [(weights, bias)])
    return Outcome(out, f"aggregates {hops} times at width {inputs}, then projects")


def _basis_values(basis: Basis, adjacency: Adjacency, x: Tensor, hops: int) -> list[Tensor]:
    """P_k(A) @ x for each k."""
    values = [x, aggregate(adjacency, x, "sum")]
    for _ in range(1, hops):
        moved = aggregate(adjacency, values[-1], "sum")
        values.append(moved if basis is Basis.POWERS else moved * 2 - values[-2])
    return values


def _nested_sum(basis: Basis, adjacency: Adjacency, terms: Sequence[Tensor]) -> Tensor:
    """The sum of P_k(A) @ terms[k], with one hop for each k, by Horner's rule or Clenshaw's."""
    total = terms[-1]
    previous: Tensor | None = None  # the total before the latest hop, which only Clenshaw's rule needs
    for degree in reversed(range(len(terms) - 1)):
        offset = terms[degree] if previous is None else terms[degree] - previous
        if basis is Basis.CHEBYSHEV:
            previous = total
            total = total * 2 if degree else total
        total = aggregate(adjacency, total, "sum", offset)
    return total
