"""Renumberings of a graph's nodes: by part, and for a narrow band."""

import torch
from torch import Tensor

from edgefuse.extensions.sparse import conversions, structure
from edgefuse.extensions.sparse.indexing import ind2ptr
from edgefuse.extensions.sparse.selection import S, permute


def partition(
    src: S,
    num_parts: int,
    recursive: bool = False,
    weighted: bool = False,
    node_weight: Tensor | None = None,
    balance_edge: bool = False,
) -> tuple[S, Tensor, Tensor]:
    """The matrix with each part's nodes together, where each part starts, and the old number of each node."""
    from edgefuse.graph.partitioning import parts

    if balance_edge and node_weight is not None:
        raise ValueError("balance_edge weighs each node by its edges, so node_weight must be None")
    row, col, value = src.coo()
    node_weight = src.storage.colcount() if balance_edge else node_weight
    edge_weight = value if weighted else None
    labels = parts.partition(row, col, src.size(0), num_parts, recursive, edge_weight, node_weight)
    labels, order = labels.sort(stable=True)
    return permute(src, order), ind2ptr(labels, num_parts), order


def reverse_cuthill_mckee(src: S, is_symmetric: bool | None = None) -> tuple[S, Tensor]:
    """The matrix, made symmetric and renumbered, and the old number of each node."""
    from scipy.sparse import csgraph

    if not (structure.is_symmetric(src) if is_symmetric is None else is_symmetric):
        src = structure.to_symmetric(src)
    pattern = conversions.to_scipy(src.set_value(None), "csr")
    found = csgraph.reverse_cuthill_mckee(pattern, symmetric_mode=True)
    order = torch.from_numpy(found.astype("int64")).to(src.device())
    return permute(src, order), order
