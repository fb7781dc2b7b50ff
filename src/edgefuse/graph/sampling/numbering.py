"""Numbers the nodes of one type within a batch: the seeds first, then the others as they are found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.layouts import address
from edgefuse.jit import functions
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

_PREFETCH_EDGES = 24
_MAX_NODES = 2**31 - 2  # a table holds a number plus one in 32 bits, and 0 for none


def _mark(k: Builder, clear: bool) -> None:
    """Enters the nodes in the table, or clears them. It runs backwards, so a repeated seed keeps its first number."""
    nodes, table, count = k.array("nodes", "int64"), k.array("table", "int32"), k.integer("count")
    with k.loop(0, count) as step:
        number = count - 1 - step
        table[nodes[number]] = k.constant(0) if clear else number + 1


def _number_nodes(k: Builder) -> None:
    """Whether a node is new cannot be predicted, so nothing here branches on it."""
    found, nodes, table = k.array("found", "int64"), k.array("nodes", "int64"), k.array("table", "int32")
    edges = k.integer("edges")
    count = k.variable(k.integer("count"))
    with k.loop(0, edges) as edge:
        (table + found[(edge + _PREFETCH_EDGES).at_most(edges - 1)]).prefetch()
        node = found[edge]
        entry = table[node]
        nodes[count.value] = node
        count.value = entry.equals(0).select(count.value + 1, count.value)
        entry = entry.equals(0).select(count.value, entry)
        table[node], found[edge] = entry, entry - 1
    k.array("total", "int64")[0] = count.value


def _number_pairs(k: Builder, known: bool) -> None:
    """A hash table with linear probing, at most half full. With `known` it is filled again from the numbered pairs."""
    nodes, seeds, table = k.array("nodes", "int64"), k.array("seeds", "int64"), k.array("table", "int32")
    count = k.variable(k.integer("count"))
    mask = k.integer("mask")
    if known:
        with k.loop(0, count.value) as number:
            slot = k.variable(functions.split_mix(nodes[number], seeds[number]) & mask)
            with k.repeat(lambda: table[slot.value] > 0):
                slot.value = (slot.value + 1) & mask
            table[slot.value] = number + 1
        return
    found, targets, edges = k.array("found", "int64"), k.array("targets", "int64"), k.integer("edges")
    target_seeds = k.array("target_seeds", "int64")
    with k.loop(0, edges) as edge:
        later = (edge + _PREFETCH_EDGES).at_most(edges - 1)
        (table + (functions.split_mix(found[later], target_seeds[targets[later]]) & mask)).prefetch()
        node, seed = found[edge], target_seeds[targets[edge]]
        nodes[count.value], seeds[count.value] = node, seed  # so that an empty slot reads as a match
        slot = k.variable(functions.split_mix(node, seed) & mask)
        entry = k.variable(count.value)

        def is_other_pair() -> Value:
            entry.value = table[slot.value].equals(0).select(count.value, table[slot.value] - 1)
            return nodes[entry.value].differs(node) | seeds[entry.value].differs(seed)

        with k.repeat(is_other_pair):
            slot.value = (slot.value + 1) & mask
        table[slot.value], found[edge] = entry.value + 1, entry.value
        count.value = entry.value.equals(count.value).select(count.value + 1, count.value)
    k.array("total", "int64")[0] = count.value


class Numbering:
    """The first `count` entries of `nodes` are each number's node in the graph."""

    def __init__(self, seeds: np.ndarray) -> None:
        self.nodes = seeds
        self.count = len(seeds)
        self._total = np.zeros(1, np.int64)

    def frontier(self, start: int) -> dict[str, int]:
        """Addresses for kernels, from the node with that number on."""
        return {"nodes": address(self.nodes) + 8 * start}

    def add(self, edges: int, addresses: dict[str, int], targets: Numbering) -> None:
        """Replaces each "found" node by its number."""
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
        compiled(_mark, False).launch(1, self._arguments())

    def _arguments(self) -> dict[str, int]:
        return {"nodes": address(self.nodes), "table": address(self.table), "count": self.count}

    def add(self, edges: int, addresses: dict[str, int], targets: Numbering) -> None:
        self.nodes = self._grown(self.nodes, min(edges, len(self.table)))
        more = {"edges": edges, "total": address(self._total)}
        compiled(_number_nodes).launch(1, self._arguments() | addresses | more)
        self.count = int(self._total[0])

    def close(self) -> None:
        compiled(_mark, True).launch(1, self._arguments())


class DisjointNodes(Numbering):
    """A node has a number for each seed that reaches it."""

    def __init__(self, seeds: np.ndarray, first_seed: int) -> None:
        super().__init__(seeds)
        self.seeds = np.arange(first_seed, first_seed + len(seeds), dtype=np.int64)
        self._table = np.zeros(0, np.int32)

    def frontier(self, start: int) -> dict[str, int]:
        return super().frontier(start) | {"seeds": address(self.seeds) + 8 * start}

    def add(self, edges: int, addresses: dict[str, int], targets: Numbering) -> None:
        assert isinstance(targets, DisjointNodes)
        self.nodes, self.seeds = self._grown(self.nodes, edges), self._grown(self.seeds, edges)
        slots = 1 << (2 * (self.count + edges)).bit_length()
        is_outgrown = slots > len(self._table)
        if is_outgrown:
            self._table = np.zeros(slots, np.int32)
        arguments = (
            self.frontier(0) | addresses | {"table": address(self._table), "total": address(self._total)}
        )
        arguments |= {"count": self.count, "edges": edges, "mask": len(self._table) - 1}
        if is_outgrown:
            compiled(_number_pairs, True).launch(1, arguments)
        compiled(_number_pairs, False).launch(1, arguments | {"target_seeds": address(targets.seeds)})
        self.count = int(self._total[0])

    def seed_numbers(self) -> Tensor:
        return self._tensor(self.seeds)
