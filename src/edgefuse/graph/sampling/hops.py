"""Samples the neighbourhood of some seeds, hop by hop, in a graph of one or many types.

A hop expands only the nodes that the hop before found, one edge type after another. Edges come out by hop, then by
target, then in the order of drawing. So the first hops are a prefix of both the nodes and the edges.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.core.errors import GraphError
from edgefuse.graph.indices import as_vector
from edgefuse.graph.sampling import frontier
from edgefuse.graph.sampling.choice import choose
from edgefuse.graph.sampling.frontier import Strategy
from edgefuse.graph.sampling.index import Relation
from edgefuse.graph.sampling.numbering import DisjointNodes, Numbering, SharedNodes
from edgefuse.graph.sampling.random_bits import RandomBits


def _no_indices(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="cpu")


@dataclass
class Edges:
    """The sampled edges of one type."""

    edge_index: Tensor = field(default_factory=lambda: _no_indices(2, 0))
    positions: Tensor = field(default_factory=lambda: _no_indices(0))  # in the CSC matrix
    per_hop: list[int] = field(default_factory=list)

    def extend(self, count: int) -> dict[str, Any]:
        """Makes room for more, and gives it as arguments. Hops grow fast, so moving the earlier ones costs little."""
        done = self.positions.numel()
        before = (self.edge_index, self.positions)
        self.edge_index = self.edge_index.new_empty((2, done + count))
        self.positions = self.positions.new_empty(done + count)
        if done:
            self.edge_index[:, :done], self.positions[:done] = before
        room = {"first_edge": done, "num_edges": done + count}
        return {"edge_index": self.edge_index, "positions": self.positions, **room}


@dataclass
class Subgraph:
    nodes: dict[Any, Tensor]  # by node type
    nodes_per_hop: dict[Any, list[int]]
    seeds: dict[Any, Tensor] | None  # if disjoint: the seed that each node belongs to
    edges: dict[Any, Edges]  # by edge type


@dataclass(frozen=True)
class Request:
    seeds: Mapping[Any, Any]  # by node type
    seed_times: Tensor | None = None  # of all the seeds, in that order
    strategy: Strategy = field(default_factory=Strategy)
    disjoint: bool = False
    induced: bool = False  # give every edge between the sampled nodes


class NodeTables:
    """For each node type a table with an entry for each node. A batch borrows them, and clears only what it wrote."""

    def __init__(self, counts: Mapping[Any, int]) -> None:
        self.counts = counts
        self._spare: list[dict[Any, np.ndarray]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeTables, (self.counts,)

    def borrow(self) -> dict[Any, np.ndarray]:
        try:
            return self._spare.pop()
        except IndexError:  # the first batch, or another thread has them
            return {kind: np.zeros(count, np.int32) for kind, count in self.counts.items()}

    def give_back(self, tables: dict[Any, np.ndarray]) -> None:
        self._spare.append(tables)


def seed_vector(seeds: Any, name: str) -> np.ndarray:
    """An int64 copy. Like pyg-lib, it takes the column that `nonzero` gives, and whole numbers of a float type."""
    if isinstance(seeds, Tensor):
        if seeds.shape[1:] == (1,):
            seeds = seeds[:, 0]
        if seeds.is_floating_point() and (seeds.long() == seeds).all():
            seeds = seeds.long()
    return as_vector(seeds, name).astype(np.int64)


def checked_seeds(seeds: Any, kind: Any, count: int) -> np.ndarray:
    copy = seed_vector(seeds, "the seed nodes")
    if len(copy) and (copy.min() < 0 or copy.max() >= count):
        of_type = "" if kind is None else f" of type {kind!r}"
        raise GraphError(
            f"seed node {copy[(copy < 0) | (copy >= count)][0]} is out of range: the graph has {count} nodes"
            f"{of_type}, numbered from 0; check input_nodes or edge_label_index"
        )
    return copy


@watch.point("sample")
def sample(relations: Mapping[Any, Relation], tables: NodeTables, request: Request) -> Subgraph:
    """`tables` must have room for every node of `relations`."""
    seeds = {kind: checked_seeds(nodes, kind, tables.counts[kind]) for kind, nodes in request.seeds.items()}
    seeds |= {kind: np.empty(0, np.int64) for kind in tables.counts if kind not in seeds}
    if request.disjoint:
        firsts = np.cumsum([0, *map(len, seeds.values())]).tolist()
        pairs = {
            kind: DisjointNodes(nodes, first)
            for (kind, nodes), first in zip(seeds.items(), firsts, strict=False)
        }
        subgraph = _expand(relations, {kind: pairs[kind] for kind in tables.counts}, request)
        subgraph.seeds = {kind: pairs[kind].seed_numbers() for kind in tables.counts}
        return subgraph
    borrowed = tables.borrow()  # after an error they are not given back, as they may hold entries
    shared = {kind: SharedNodes(seeds[kind], table) for kind, table in borrowed.items()}
    subgraph = _expand(relations, shared, request)
    if request.induced:
        subgraph.edges = {kind: _induced(relation, shared) for kind, relation in relations.items()}
    for numbering in shared.values():
        numbering.close()
    tables.give_back(borrowed)
    return subgraph


def _expand(
    relations: Mapping[Any, Relation], numberings: Mapping[Any, Numbering], request: Request
) -> Subgraph:
    bits = RandomBits()
    edges = {kind: Edges() for kind in relations}
    nodes_per_hop = {kind: [numbering.count] for kind, numbering in numberings.items()}
    for hop in range(max((len(relation.fan_outs) for relation in relations.values()), default=0)):
        ends = {kind: numbering.count for kind, numbering in numberings.items()}
        for kind, relation in relations.items():
            targets = numberings[relation.target_type]
            rows = nodes_per_hop[relation.target_type][-1]
            first = ends[relation.target_type] - rows
            fan_out = relation.fan_outs[hop]
            count = 0
            if rows and fan_out:
                nodes = targets.frontier(first) | {"seed_times": request.seed_times}
                plan = frontier.plan(relation, fan_out, request.strategy, nodes, rows, bits.cursor)
                if count := plan.num_edges:
                    out = edges[kind].extend(count)
                    choose(relation, plan, request.strategy.replace, bits, out | {"first_target": first})
                    numberings[relation.source_type].add(count, out, targets)
            edges[kind].per_hop.append(count)
        for kind, numbering in numberings.items():
            nodes_per_hop[kind].append(numbering.count - ends[kind])
    return Subgraph({kind: each.node_ids() for kind, each in numberings.items()}, nodes_per_hop, None, edges)


def _induced(relation: Relation, numberings: Mapping[Any, SharedNodes]) -> Edges:
    """All edges between the sampled nodes."""
    targets = numberings[relation.target_type]
    whole = replace(relation, weights=None)
    edges = Edges()
    plan = frontier.plan(whole, -1, Strategy(), targets.frontier(0), targets.count, 0)
    choose(whole, plan, False, RandomBits(blocks=0), edges.extend(plan.num_edges) | {"first_target": 0})
    numbers = torch.from_numpy(numberings[relation.source_type].table)[edges.edge_index[0]]
    kept = numbers.nonzero().view(-1)
    return Edges(torch.stack([numbers[kept].long() - 1, edges.edge_index[1, kept]]), edges.positions[kept])
