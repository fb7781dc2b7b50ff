"""Samples neighbours, walks and subgraphs. A call's cost depends on the rows it reads, not on the size of the graph."""

import torch
from torch import Tensor

from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.indexing import (
    check_index,
    check_range,
    expand_ranges,
    pointers_of,
    stable_order,
)
from edgefuse.extensions.sparse.selection import S
from edgefuse.graph.walks import WalkGraph

_MAX_TABLE_SLOTS_PER_LOOKUP = 16  # beyond this, a table with a slot for each node costs more than a sort


def _rows(rowptr: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Where the entries of each node's row start, and how many there are."""
    starts = rowptr.index_select(0, nodes)
    return starts, rowptr[1:].index_select(0, nodes) - starts


def _checked_nodes(nodes: Tensor, count: int, name: str) -> Tensor:
    nodes = check_index(nodes, name)
    check_range(nodes, count, name)
    return nodes


def _draw_below(limits: Tensor, count: int) -> Tensor:
    fractions = torch.rand(len(limits), count, dtype=torch.float64, device="cpu")
    return fractions.mul_(limits.cpu().unsqueeze(1)).long().to(limits.device)


def _distinct_below(limits: Tensor, count: int) -> Tensor:
    """For each limit, a uniform choice of `count` numbers below it, by Floyd's algorithm on all rows at once."""
    chosen = limits.new_empty(count, len(limits))
    for step in range(count):
        highest = limits - (count - step)
        draw = _draw_below(highest + 1, 1).view(-1)
        chosen[step] = highest.where((chosen[:step] == draw).any(0), draw)
    return chosen.t()


def _neighbours(
    starts: Tensor, degrees: Tensor, count: int, is_drawn: Tensor, replace: bool
) -> tuple[Tensor, Tensor]:
    """`count` entries of each row that `is_drawn`, and all of the others: the row of each, and its position."""
    counts = degrees.masked_fill(is_drawn, count)
    owners, positions = expand_ranges(starts, counts)
    if is_drawn.any():
        offsets = (_draw_below if replace else _distinct_below)(degrees[is_drawn], count)
        positions.masked_scatter_(is_drawn.index_select(0, owners), offsets + starts[is_drawn].unsqueeze(1))
    return owners, positions


def sample(src: SparseBase, num_neighbors: int, subset: Tensor | None = None) -> Tensor:
    """[rows, num_neighbors] columns, drawn with replacement. An empty row gives its own number."""
    rowptr, col, _ = src.csr()
    nodes = torch.arange(src.size(0), device=col.device) if subset is None else subset
    nodes = nodes.nonzero().view(-1) if nodes.dtype == torch.bool else nodes
    rows = _rows(rowptr, _checked_nodes(nodes, src.size(0), "subset"))
    starts, degrees = (each.unsqueeze(1) for each in rows)
    offsets = (torch.rand(len(nodes), num_neighbors, device=col.device) * degrees).long().minimum(degrees - 1)
    out = nodes.unsqueeze(1).repeat(1, num_neighbors)
    has_entries = degrees.view(-1) > 0
    out[has_entries] = col[(starts + offsets)[has_entries]]
    return out


def sample_adj(src: S, subset: Tensor, num_neighbors: int, replace: bool = False) -> tuple[S, Tensor]:
    """Up to `num_neighbors` entries of each row in `subset`, or all if it is negative, and the node of each column.

    Those nodes start with `subset`, and the rest follow in order of discovery.
    """
    rowptr, col, _ = src.csr()
    subset = _checked_nodes(subset, src.size(0), "subset")
    starts, degrees = _rows(rowptr, subset)
    is_drawn = (degrees > (0 if replace else num_neighbors)) & (num_neighbors >= 0)
    row, positions = _neighbours(starts, degrees, num_neighbors, is_drawn, replace)
    nodes, col = _numbered(subset, col.index_select(0, positions), max(src.sparse_sizes()))
    order = stable_order(torch.add(col, row, alpha=len(nodes)))
    value = src.values_at(positions.index_select(0, order)) if src.has_value() else None
    return src.from_entries(row, col.index_select(0, order), value, (len(subset), len(nodes))), nodes


def _numbered(seeds: Tensor, found: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """The seeds and then each new node, and the place among these of each node that was found."""
    all_nodes = torch.cat([seeds, found])
    slots = all_nodes
    if node_count > _MAX_TABLE_SLOTS_PER_LOOKUP * len(all_nodes):
        slots = all_nodes.unique(return_inverse=True)[1]
        node_count = len(all_nodes)
    places = torch.arange(len(all_nodes), device=seeds.device)
    table = seeds.new_empty(node_count).scatter_reduce_(0, slots, places, "amin", include_self=False)
    is_new = table.index_select(0, slots) == places
    is_new[: len(seeds)] = True
    firsts = is_new.nonzero().view(-1)
    table.scatter_reduce_(0, slots.index_select(0, firsts), places[: len(firsts)], "amax", include_self=False)
    return all_nodes.index_select(0, firsts), table.index_select(0, slots[len(seeds) :])


def _look_up(keys: Tensor, queries: Tensor, key_limit: int) -> tuple[Tensor, Tensor]:
    """Which of the queries are among the keys, and the place of each there."""
    if key_limit <= _MAX_TABLE_SLOTS_PER_LOOKUP * len(queries):
        table = torch.full((key_limit,), -1, device=keys.device)
        places = table.scatter_reduce_(0, keys, torch.arange(len(keys), device=keys.device), "amax")
        places = places.index_select(0, queries)
        hits = (places >= 0).nonzero().view(-1)
        return hits, places.index_select(0, hits)
    keys, order = keys.sort(stable=True)
    places = torch.searchsorted(keys, queries, right=True).sub_(1).clamp_(min=0)
    hits = (keys.index_select(0, places) == queries).nonzero().view(-1)
    return hits, order.index_select(0, places.index_select(0, hits))


def saint_subgraph(src: S, node_idx: Tensor) -> tuple[S, Tensor]:
    """The entries among these nodes, numbered by their place in `node_idx`, and the position of each in `src`."""
    rowptr, col, _ = src.csr()
    nodes = _checked_nodes(node_idx, src.size(0), "node_idx")
    row, positions = expand_ranges(*_rows(rowptr, nodes))
    hits, col = _look_up(nodes, col.index_select(0, positions), max(src.sparse_sizes()))
    row = row.index_select(0, hits)
    positions = positions.index_select(0, hits)
    if (nodes.diff() < 0).any():
        order = stable_order(torch.add(col, row, alpha=len(nodes)))
        col = col[order]
        positions = positions[order]
    return src.from_entries(row, col, src.values_at(positions), (len(nodes), len(nodes))), positions


def ego_k_hop_sample_adj(
    rowptr: Tensor, col: Tensor, idx: Tensor, depth: int, num_neighbors: int, replace: bool
) -> tuple[Tensor, ...]:
    """For each root in `idx`, the subgraph on the nodes sampled within `depth` hops, all in one block-diagonal graph.

    Returns its pointers and columns, its nodes, its entries' positions, where each block starts, and the roots.
    A node that is reached twice draws twice. A negative `num_neighbors` takes every neighbour.
    """
    count = len(rowptr) - 1
    nodes = _checked_nodes(idx, count, "idx")
    blocks = torch.arange(len(nodes), device=nodes.device)
    reached = [blocks * count + nodes]
    for _ in range(depth):
        starts, degrees = _rows(rowptr, nodes)
        is_drawn = (degrees > num_neighbors) & (num_neighbors >= 0)
        owners, positions = _neighbours(starts, degrees, num_neighbors, is_drawn, replace)
        blocks = blocks.index_select(0, owners)
        nodes = col.index_select(0, positions)
        reached.append(blocks * count + nodes)
    keys = torch.cat(reached).unique()
    nodes = keys % count
    row, positions = expand_ranges(*_rows(rowptr, nodes))
    ends = (keys - nodes).index_select(0, row).add_(col.index_select(0, positions))
    hits, new_col = _look_up(keys, ends, len(idx) * count)
    new_rowptr = pointers_of(row.index_select(0, hits).bincount(minlength=len(keys)))
    block_starts = torch.searchsorted(keys, torch.arange(len(idx) + 1, device=keys.device) * count)
    roots = torch.searchsorted(keys, reached[0])
    return new_rowptr, new_col, nodes, positions.index_select(0, hits), block_starts, roots


def walk_graph(src: SparseBase) -> WalkGraph:
    """Made once, and again if torch has written to the indices since."""
    indices = src.csr()[:2]
    versions = [(index.data_ptr(), 0 if index.is_inference() else index._version) for index in indices]
    prepared = src.storage.prepared
    if prepared.get("walk versions") != versions:
        square = src if src.size(0) >= src.size(1) else src.sparse_resize([src.size(1)] * 2)
        prepared["walks"] = WalkGraph(*square.csr()[:2])
        prepared["walk versions"] = versions
    return prepared["walks"]


def random_walk(src: SparseBase, start: Tensor, walk_length: int) -> Tensor:
    """[walks, walk_length + 1] nodes. A walk stays on a node whose row is empty."""
    return walk_graph(src).walk(start, walk_length).nodes
