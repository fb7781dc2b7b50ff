"""torch_cluster's random walks and sampling of edges, and the ops on CSR graphs behind PyG's walks."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.extensions.library import operator
from edgefuse.graph.content import location
from edgefuse.graph.walks import WalkGraph

_WALK = "(Tensor rowptr, Tensor col, Tensor start, int walk_length, float p, float q)"


def random_walk(
    row: Tensor,
    col: Tensor,
    start: Tensor,
    walk_length: int,
    p: float = 1.0,
    q: float = 1.0,
    coalesced: bool = True,
    num_nodes: int | None = None,
    return_edge_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The nodes of a walk from each start, as (starts, walk_length + 1), with node2vec's bias p and q.

    `coalesced` sorts the edges first; without it they must be sorted by row. Edge indices count the sorted edges,
    and are -1 where a walk stayed on a node that has none.
    """
    nodes = count_nodes([row, col, start]) if num_nodes is None else num_nodes
    check_edges(row, col, nodes)
    if coalesced:
        keys = row.long() * nodes + col
        if not _is_sorted(keys):
            order = keys.argsort()
            row = row[order]
            col = col[order]
    elif not _is_sorted(row):
        raise ValueError("with coalesced=False the edges must be sorted by row; pass coalesced=True")
    pointers = row_pointers(row, nodes)
    if return_edge_indices:
        return walk_with_edges(pointers, col, start, walk_length, p, q)
    return walk_as_torch_cluster(pointers, col, start, walk_length, p, q)


def neighbor_sampler(start: Tensor, rowptr: Tensor, size: float) -> Tensor:
    """The positions of random edges of each start, without replacement: `size` of them, or that share if it is <= 1."""
    if not size > 0:
        raise ValueError(f"size must be positive, but is {size}")
    _check_nodes(start, rowptr.numel() - 1, "start")
    degrees = rowptr[start + 1] - rowptr[start]
    wanted = (degrees.cpu().double() * size).ceil().to(degrees) if size <= 1 else degrees.clamp(max=int(size))
    owners = torch.repeat_interleave(degrees)
    ranks = torch.arange(owners.numel(), device=owners.device) - (degrees.cumsum(0) - degrees)[owners]
    shuffled = torch.randperm(owners.numel(), device=owners.device)
    shuffled = shuffled[owners[shuffled].argsort(stable=True)]
    return (rowptr[start][owners] + ranks[shuffled])[ranks < wanted[owners]]


def count_nodes(indices: list[Tensor]) -> int:
    count = 0
    for each in indices:
        if each.numel() > 0:
            count = max(count, int(each.max()) + 1)
    return count


def check_edges(row: Tensor, col: Tensor, num_nodes: int) -> None:
    if row.dim() != 1 or row.shape != col.shape:
        raise ValueError(
            f"row and col must be vectors of one length, but have shapes {row.shape} and {col.shape}"
        )
    _check_nodes(row, num_nodes, "row")


def _check_nodes(nodes: Tensor, count: int, name: str) -> None:
    if nodes.is_floating_point():
        raise TypeError(f"{name} must hold integers; use .long()")
    if nodes.numel() > 0:
        low, high = torch.aminmax(nodes)
        if int(low) < 0 or int(high) >= count:
            raise IndexError(
                f"{name} runs from {int(low)} to {int(high)}, but there are {count} nodes, numbered from 0"
            )


def row_pointers(sorted_rows: Tensor, num_nodes: int) -> Tensor:
    bounds = torch.arange(num_nodes + 1, dtype=sorted_rows.dtype, device=sorted_rows.device)
    return torch.searchsorted(sorted_rows.contiguous(), bounds)


def _is_sorted(values: Tensor) -> bool:
    return not bool((values[1:] < values[:-1]).any())


def _fake_walks(rowptr: Tensor, col: Tensor, start: Tensor, steps: int, *_: float) -> Tensor:
    return start.new_empty((start.shape[0], steps + 1), dtype=torch.long)


def _fake_walks_and_edges(
    rowptr: Tensor, col: Tensor, start: Tensor, steps: int, *_: float
) -> tuple[Tensor, ...]:
    return _fake_walks(rowptr, col, start, steps), _fake_walks(rowptr, col, start, steps - 1)


@operator(f"{_WALK} -> (Tensor, Tensor)", _fake_walks_and_edges, is_random=True)
def walk_with_edges(rowptr: Tensor, col: Tensor, start: Tensor, steps: int, p: float, q: float) -> tuple:
    return tuple(WalkGraph(rowptr, col).walk(start, steps, p, q, with_edges=True))


@operator(f"{_WALK} -> Tensor", _fake_walks, is_random=True)
def walk_as_torch_cluster(
    rowptr: Tensor, col: Tensor, start: Tensor, steps: int, p: float, q: float
) -> Tensor:
    return WalkGraph(rowptr, col).walk(start, steps, p, q).nodes


@operator(f"{_WALK} -> Tensor", _fake_walks, is_random=True)
def walk_as_pyg_lib(rowptr: Tensor, col: Tensor, start: Tensor, steps: int, p: float, q: float) -> Tensor:
    return WalkGraph(rowptr, col).walk(start, steps, p, q, draws="pyg_lib").nodes


@operator(f"{_WALK} -> Tensor", _fake_walks, is_random=True)
def walk_on_kept_graph(rowptr: Tensor, col: Tensor, start: Tensor, steps: int, p: float, q: float) -> Tensor:
    return cached_graph(rowptr, col).walk(start, steps, p, q, draws="pyg_lib").nodes


def node2vec_walk(rowptr: Tensor, col: Tensor, start: Tensor, steps: int, p: float, q: float) -> Tensor:
    """A model's `random_walk_fn`. It is a function because an op cannot be pickled for a spawned worker."""
    return walk_on_kept_graph(rowptr, col, start, steps, p, q)


class _CachedGraph(NamedTuple):
    key: Hashable
    rowptr_storage: torch.UntypedStorage  # holding it keeps another tensor from taking its address
    graph: WalkGraph


def cached_graph(rowptr: Tensor, col: Tensor) -> WalkGraph:
    """The validated copy of a model's graph, which lives as long as `col` does.

    It is made again if torch has changed either tensor. Their content is not hashed, as that would read every edge.
    """
    attributes = vars(col.untyped_storage())
    key = (location(rowptr), location(col))
    cached = attributes.get("_edgefuse_walks")
    if cached is None or cached.key != key:
        cached = _CachedGraph(key, rowptr.untyped_storage(), WalkGraph(rowptr, col))
        attributes["_edgefuse_walks"] = cached
    return cached.graph
