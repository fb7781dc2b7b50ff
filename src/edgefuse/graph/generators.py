"""Seeded graphs with the traits of real ones, for the demo and the benchmarks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MAX_DRAWS = 1 << 22


@dataclass(frozen=True)
class Labelled:
    """A node classification problem."""

    x: Tensor
    edge_index: Tensor
    y: Tensor

    def to(self, device: torch.device) -> "Labelled":
        return Labelled(self.x.to(device), self.edge_index.to(device), self.y.to(device))


def communities(
    nodes: int, edges: int, inside: float, features: int, classes: int, seed: int = 0
) -> Labelled:
    """An undirected graph with heavy-tailed degrees, planted communities as labels, and shuffled ids.

    It stores `edges` edges, each pair both ways and sorted by source, with no loops or duplicates.
    The share `inside` of them join two nodes of one community. Features are a faint, noisy hint of the label.
    """
    random = np.random.default_rng(seed)
    labels = np.arange(nodes) * classes // nodes
    inner = round(edges // 2 * inside)
    inner_pairs = int((np.bincount(labels) * (np.bincount(labels) - 1) // 2).sum())
    if 2 * inner > inner_pairs or 2 * (edges // 2 - inner) > nodes * (nodes - 1) // 2 - inner_pairs:
        raise ValueError(f"{edges} edges are too many for {nodes} nodes in {classes} communities")

    # Drawing from this urn picks nodes in proportion to a Pareto weight.
    weights = np.minimum(random.pareto(2.0, nodes) + 0.25, np.sqrt(nodes) / 4 + 1)
    tickets = np.ceil(weights * 8).astype(np.int64)
    urn = np.repeat(np.arange(nodes, dtype=np.int32), tickets)
    ends = np.cumsum(np.bincount(labels, tickets)).astype(np.int64)
    starts = np.concatenate([[0], ends[:-1]])
    ids = random.permutation(nodes)

    def draw(count: int, within: bool) -> np.ndarray:
        one = urn[random.integers(0, len(urn), count)]
        low, high = (starts[labels[one]], ends[labels[one]]) if within else (0, len(urn))
        other = urn[random.integers(low, high, count)]
        keep = one != other if within else labels[one] != labels[other]
        one = ids[one[keep]]
        other = ids[other[keep]]
        return np.minimum(one, other) * nodes + np.maximum(one, other)

    def distinct(count: int, within: bool) -> np.ndarray:
        pairs = np.empty(0, np.int64)
        while missing := count - len(pairs):
            batches = [
                draw(min(_MAX_DRAWS, missing - done), within) for done in range(0, missing, _MAX_DRAWS)
            ]
            fresh = np.sort(np.concatenate(batches))
            fresh = fresh[np.diff(fresh, prepend=-1) != 0]
            at = np.searchsorted(pairs, fresh)
            is_new = np.append(pairs, -1)[at] != fresh
            pairs = np.insert(pairs, at[is_new], fresh[is_new])
        return pairs

    pairs = np.concatenate([distinct(inner, True), distinct(edges // 2 - inner, False)])
    edge_index = np.empty((2, 2 * len(pairs)), np.int64)
    edge_index[0, : len(pairs)] = pairs
    edge_index[0, len(pairs) :] = pairs % nodes * nodes + pairs // nodes
    del pairs
    edge_index[0].sort()
    np.divmod(edge_index[0], nodes, out=(edge_index[0], edge_index[1]))

    y = np.empty(nodes, np.int64)
    y[ids] = labels
    x = random.standard_normal((nodes, features), np.float32)
    x += (random.standard_normal((classes, features)) / np.sqrt(features)).astype(np.float32)[y]
    return Labelled(torch.from_numpy(x), torch.from_numpy(edge_index), torch.from_numpy(y))
