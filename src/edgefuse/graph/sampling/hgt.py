"""The layer-wise sampler of the Heterogeneous Graph Transformer (Hu et al., 2020), in NumPy.

Each sampled node shares a budget of 1 for each edge type among its neighbours. A hop draws so many nodes of each type,
without replacement, in proportion to the square of their budgets. Nothing here is as large as the graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

EdgeType = tuple[str, str, str]

MAX_NEIGHBOURS = 50  # of a node under one edge type; if it has more, this many are drawn anew each time
_EMPTY = np.empty(0, np.int64)


@dataclass(frozen=True)
class Columns:
    """The edges of one type, sorted by target. Targets past the last pointer have none."""

    pointers: np.ndarray
    sources: np.ndarray


@dataclass(frozen=True)
class Edges:
    sources: np.ndarray  # as places among the sampled nodes
    targets: np.ndarray
    positions: np.ndarray  # in `Columns.sources`


class _Nodes:
    """The sampled nodes of one type, and the budgets of their candidates."""

    def __init__(self) -> None:
        self.sampled = self._sorted = self._places = _EMPTY
        self._candidates: list[np.ndarray] = [_EMPTY]  # a candidate may be listed many times
        self._budgets: list[np.ndarray] = [np.empty(0)]

    def add(self, nodes: np.ndarray) -> None:
        if len(nodes):
            self.sampled = np.concatenate([self.sampled, nodes])
            self._places = np.argsort(self.sampled, kind="stable")
            self._sorted = self.sampled[self._places]

    def find(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these nodes were sampled, and where each of those is. A repeated seed is at its last place."""
        if not len(self.sampled):
            return _EMPTY, _EMPTY
        # A table of the lowest bits rules out most nodes, at a tenth of the cost of a search.
        table = np.zeros(16 << len(self.sampled).bit_length(), bool)
        table[self.sampled & (len(table) - 1)] = True
        likely = np.flatnonzero(table[nodes & (len(table) - 1)])
        ranks = np.searchsorted(self._sorted, nodes[likely], "right") - 1
        is_found = self._sorted[ranks] == nodes[likely]
        return likely[is_found], self._places[ranks[is_found]]

    def add_budgets(self, nodes: np.ndarray, amounts: np.ndarray) -> None:
        self._candidates.append(nodes)
        self._budgets.append(amounts)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Samples up to `count` candidates, and gives them in the order of drawing."""
        candidates, owners = np.unique(np.concatenate(self._candidates), return_inverse=True)
        budgets = np.bincount(owners, np.concatenate(self._budgets), len(candidates))
        is_new = np.ones(len(candidates), bool)
        is_new[self.find(candidates)[0]] = False
        candidates = candidates[is_new]
        budgets = budgets[is_new]
        self._candidates = [candidates]
        self._budgets = [budgets]
        if count < len(candidates):
            # Sorting exponential draws with these rates is a weighted sample without replacement.
            times = random.standard_exponential(len(candidates)) / (budgets * budgets)
            first = np.argpartition(times, count)[:count]
            candidates = candidates[first[np.argsort(times[first])]]
        self.add(candidates)
        return candidates


def sample(
    graph: Mapping[EdgeType, Columns],
    seed_type: str,
    seeds: np.ndarray,
    counts: Mapping[str, Sequence[int]],
    random: np.random.Generator,
) -> tuple[dict[str, np.ndarray], dict[EdgeType, Edges]]:
    """The nodes of each type, seeds first, and the edges between them.

    `counts` has every node type, with a count for each hop. The graph and the seeds must be valid.
    """
    nodes = {kind: _Nodes() for kind in counts}
    nodes[seed_type].add(seeds)
    latest = {seed_type: seeds}
    for hop in range(len(counts[seed_type])):
        for (source, _, target), columns in graph.items():
            if len(targets := latest.get(target, _EMPTY)):
                positions, degrees = _neighbourhoods(columns, targets, random)
                shares = np.repeat(1 / np.maximum(degrees, 1), degrees)
                nodes[source].add_budgets(columns.sources[positions], shares)
        latest = {kind: each.draw(counts[kind][hop], random) for kind, each in nodes.items()}

    edges = {}
    for kind, columns in graph.items():
        positions, degrees = _neighbourhoods(columns, nodes[kind[2]].sampled, random)
        kept, places = nodes[kind[0]].find(columns.sources[positions])
        edges[kind] = Edges(places, np.repeat(np.arange(len(degrees)), degrees)[kept], positions[kept])
    return {kind: each.sampled for kind, each in nodes.items()}, edges


def _neighbourhoods(
    columns: Columns, targets: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of up to `MAX_NEIGHBOURS` edges of each target, and how many each has got."""
    starts = columns.pointers.take(targets, mode="clip")
    degrees = columns.pointers.take(targets + 1, mode="clip") - starts
    taken = np.minimum(degrees, MAX_NEIGHBOURS)
    offsets = np.cumsum(taken) - taken
    positions = np.repeat(starts - offsets, taken) + np.arange(taken.sum())
    if len(hubs := np.flatnonzero(degrees > MAX_NEIGHBOURS)):
        slots = offsets[hubs] + np.arange(MAX_NEIGHBOURS)[:, None]
        positions[slots] = starts[hubs] + _distinct_draws(degrees[hubs], random)
    return positions, taken


def _distinct_draws(degrees: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A column of `MAX_NEIGHBOURS` different numbers below each degree, by Floyd's algorithm on all at once."""
    highest = degrees - MAX_NEIGHBOURS + np.arange(MAX_NEIGHBOURS)[:, None]
    draws = random.integers(highest + 1)
    for step in range(1, MAX_NEIGHBOURS):
        np.copyto(draws[step], highest[step], where=(draws[:step] == draws[step]).any(0))
    return draws
