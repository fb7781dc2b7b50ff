"""torch_cluster's clusterings: pairs of neighbours in a graph, and the cells of a grid. TorchScript compiles them."""

import torch
from torch import Tensor

from edgefuse.extensions.cluster.sampling import check_edges, count_nodes, row_pointers
from edgefuse.extensions.library import on_device_of, operator
from edgefuse.graph.matching import greedy_matching


def graclus_cluster(
    row: Tensor, col: Tensor, weight: Tensor | None = None, num_nodes: int | None = None
) -> Tensor:
    """Pairs nodes greedily in a random order, by the heaviest edge or else a random one. Loops are ignored.

    Each node's label is the lower index of its pair, or its own if it stays alone.
    """
    nodes = count_nodes([row, col]) if num_nodes is None else num_nodes
    check_edges(row, col, nodes)
    if weight is not None and weight.shape != row.shape:
        raise ValueError(f"weight must have shape {row.shape}, as the edges, but has {weight.shape}")
    edges = (row != col).nonzero().squeeze(1)
    if weight is None:
        edges = edges[torch.randperm(edges.numel(), device=edges.device)]
    edges = edges[row[edges].argsort()]
    return csr_graclus(row_pointers(row[edges], nodes), col[edges], None if weight is None else weight[edges])


@operator(
    "(Tensor rowptr, Tensor col, Tensor? weight=None) -> Tensor",
    lambda rowptr, *_: rowptr.new_empty(rowptr.shape[0] - 1, dtype=torch.long),
    is_random=True,
)
def csr_graclus(rowptr: Tensor, col: Tensor, weight: Tensor | None = None) -> Tensor:
    return on_device_of(rowptr, greedy_matching(rowptr, col, weight))


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """The index of each point's cell, in a grid of cells of `size` whose first axis runs fastest.

    The grid reaches from `start` to `end`, by default the points' least and greatest coordinates.
    """
    points = pos.unsqueeze(1) if pos.dim() == 1 else pos.flatten(1)
    if points.size(0) == 0:
        return points.new_empty(0, dtype=torch.long)
    low = points.amin(0) if start is None else start
    high = points.amax(0) if end is None else end
    counts = [size.numel(), low.numel(), high.numel()]
    if counts != [points.size(1)] * 3:
        raise ValueError(f"size, start and end need {points.size(1)} numbers each, but have {counts}")
    if not bool((size > 0).all()):
        raise ValueError(f"the cells' size must be positive, but is {size}")
    cells_along = ((high - low) / size).long().flatten() + 1
    strides = torch.cat([cells_along.new_ones(1), cells_along[:-1].cumprod(0)])
    return (((points - low) / size).long() * strides).sum(1)
