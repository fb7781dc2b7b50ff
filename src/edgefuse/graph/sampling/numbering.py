"""Numbers the nodes of one type within a batch: the seeds first, then the others as they are found."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.jit import functions
from edgefuse.jit.calls import Arguments, Builder, Value, run

_PREFETCH_EDGES = 24
_MAX_NODES = 2**31 - 2  # a table holds a number plus one in 32 bits, and 0 for none


def _mark(k: Builder, args: Arguments, clear: bool) -> None:
    """Enters the nodes in the table, or clears them. It runs backwards, so a repeated seed keeps its first number."""
    with k.loop(0, args.count) as step:
        number = args.count - 1 - step
        args.table[args.nodes[number]] = k.constant(0) if clear else number + 1


def _number_nodes(k: Builder, args: Arguments) -> list[Value]:
    """Whether a node is new cannot be predicted, so nothing here branches on it. Returns the new count."""
    count = k.variable(args.count)
    with k.loop(args.first_edge, args.num_edges) as edge:
        (args.table + args.edge_index[(edge + _PREFETCH_EDGES).at_most(args.num_edges - 1)]).prefetch()
        node = args.edge_index[edge]
        entry = args.table[node]
        args.nodes[count.value] = node
        count.value = entry.equals(0).select(count.value + 1, count.value)
        entry = entry.equals(0).select(count.value, entry)
        args.table[node] = entry
        args.edge_index[edge] = entry - 1
    return [count.value]


def _rehash_pairs(k: Builder, args: Arguments) -> None:
    """Fills a new table from the numbered pairs."""
    with k.loop(0, args.count) as number:
        slot = k.variable(functions.split_mix(args.nodes[number], args.seeds[number]) & args.mask)
        with k.repeat(lambda: args.table[slot.value] > 0):
            slot.value = (slot.value + 1) & args.mask
        args.table[slot.value] = number + 1


def _number_pairs(k: Builder, args: Arguments) -> list[Value]:
    """A hash table with linear probing, at most half full. Returns the new count."""
    count = k.variable(args.count)
    targets = args.edge_index + args.num_edges

    def pair(edge: Value) -> tuple[Value, Value]:
        return args.edge_index[edge], args.target_seeds[targets[edge]]

    with k.loop(args.first_edge, args.num_edges) as edge:
        later = (edge + _PREFETCH_EDGES).at_most(args.num_edges - 1)
        (args.table + (functions.split_mix(*pair(later)) & args.mask)).prefetch()
        node, seed = pair(edge)
        args.nodes[count.value] = node  # so that an empty slot reads as a match
        args.seeds[count.value] = seed
        slot = k.variable(functions.split_mix(node, seed) & args.mask)
        entry = k.variable(count.value)

        def is_other_pair() -> Value:
            entry.value = args.table[slot.value].equals(0).select(count.value, args.table[slot.value] - 1)
            return args.nodes[entry.value].differs(node) | args.seeds[entry.value].differs(seed)

        with k.repeat(is_other_pair):
            slot.value = (slot.value + 1) & args.mask
        args.table[slot.value] = entry.value + 1
        args.edge_index[edge] = entry.value
        count.value = entry.value.equals(count.value).select(count.value + 1, count.value)
    return [count.value]


class Numbering:
    """The first `count` entries of `nodes` are each number's node in the graph."""

    def __init__(self, seeds: np.ndarray) -> None:
        self.nodes = seeds
        self.count = len(seeds)

    def frontier(self, start: int) -> dict[str, Any]:
        """Arguments for kernels, from the node with that number on."""
        return {"nodes": self.nodes[start:]}

    def add(self, edges: int, out: dict[str, Any], targets: "Numbering") -> None:
        """Replaces the source of each new edge by its number. `out` is what `Edges.extend` gave."""
        raise NotImplementedError

    def _grown(self, values: np.ndarray, more: int) -> np.ndarray:
        if self.count + more > _MAX_NODES:
            raise ValueError(
                f"a batch may have at most {_MAX_NODES} nodes; lower the fan-outs or the batch size"
            )
        grown = np.empty(self.count + more + 1, np.int64)  # the kernels write one entry ahead
        grown[: self.count] = values[: self.count]
        return grown

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values[: self.count]).clone()

    def node_ids(self) -> Tensor:
        return self._tensor(self.nodes)


class SharedNodes(Numbering):
    """A node has one number, whichever seed reaches it. `table` is all zeros, and is again after `close`."""

    def __init__(self, seeds: np.ndarray, table: np.ndarray) -> None:
        super().__init__(seeds)
        self.table = table
        run(_mark, False, nodes=seeds, table=table, count=self.count)

    def add(self, edges: int, out: dict[str, Any], targets: Numbering) -> None:
        self.nodes = self._grown(self.nodes, min(edges, len(self.table)))
        self.count = run(_number_nodes, nodes=self.nodes, table=self.table, count=self.count, **out)[0]

    def close(self) -> None:
        run(_mark, True, nodes=self.nodes, table=self.table, count=self.count)


class DisjointNodes(Numbering):
    """A node has a number for each seed that reaches it."""

    def __init__(self, seeds: np.ndarray, first_seed: int) -> None:
        super().__init__(seeds)
        self.seeds = np.arange(first_seed, first_seed + len(seeds), dtype=np.int64)
        self._table = np.zeros(0, np.int32)

    def frontier(self, start: int) -> dict[str, Any]:
        return super().frontier(start) | {"seeds": self.seeds[start:]}

    def add(self, edges: int, out: dict[str, Any], targets: Numbering) -> None:
        assert isinstance(targets, DisjointNodes)
        self.nodes = self._grown(self.nodes, edges)
        self.seeds = self._grown(self.seeds, edges)
        slots = max(1 << (2 * (self.count + edges)).bit_length(), len(self._table))
        pairs = self.frontier(0) | {"count": self.count, "mask": slots - 1}
        if slots > len(self._table):
            self._table = np.zeros(slots, np.int32)
            run(_rehash_pairs, table=self._table, **pairs)
        self.count = run(_number_pairs, table=self._table, target_seeds=targets.seeds, **pairs, **out)[0]

    def seed_numbers(self) -> Tensor:
        return self._tensor(self.seeds)
