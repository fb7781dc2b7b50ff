"""Fiduccia-Mattheyses refinement of the bisections of many blocks, a block at a time on each thread.

A pass moves the node that gains most to the other side, once each, and then returns to the best state that it met.
From a side of one node, the first pass therefore grows a region greedily until the block is balanced.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.layouts import addresses
from edgefuse.graph.partitioning.coarsening import Blocks
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_MAX_PASSES = 8
_MIN_PATIENCE, _MAX_PATIENCE = 15, 200  # in moves that find no better state
_OUTSIDE, _MOVED = -1, -2  # the heap positions of nodes that are in no heap
_MIN_PARALLEL_EDGES = 1 << 16


@dataclass(frozen=True)
class Bisection:
    sides: np.ndarray  # 0 or 1 for each node
    cuts: np.ndarray  # for each block, the weight of the edges between its sides
    imbalances: np.ndarray  # for each block, how far the weight of side 0 is out of its bounds


class _Heaps:
    """For each side of one block, the nodes that may move, with the highest gain on top."""

    def __init__(self, k: Builder, index: str, start: Value) -> None:
        self._k = k
        self._nodes = k.array("heaps", index) + start
        self._gains, self.places = k.array("gains", "float32"), k.array("places", index)
        self.sizes = k.local("int64", 2)

    def _heap(self, side: Value) -> Array:
        return self._nodes + side * self._k.integer("nodes")

    def best_gain(self, side: Value) -> Value:
        gain = self._k.variable(self._k.constant(-float("inf"), "float32"))
        with self._k.when(self.sizes[side] > 0):
            gain.value = self._gains[self._heap(side)[0]]
        return gain.value

    def update(self, side: Value, node: Value) -> None:
        """Adds the node, or moves it to where its new gain belongs."""
        with self._k.when(self.places[node].equals(_OUTSIDE)):
            self.places[node] = self.sizes[side]
            self.sizes[side] = self.sizes[side] + 1
        self._sift(side, node, self.places[node])

    def pop(self, side: Value) -> Value:
        heap = self._heap(side)
        size = self.sizes[side] - 1
        top = heap[0]
        self.sizes[side] = size
        self._sift(side, heap[size], self._k.constant(0))
        self.places[top] = self._k.constant(_MOVED)
        return top

    def _sift(self, side: Value, node: Value, start: Value) -> None:
        k, gains = self._k, self._gains
        heap, size = self._heap(side), self.sizes[side]
        place = k.variable(start)
        gain = gains[node]
        other = k.variable(start)  # the position of the parent or child to swap with

        def parent_is_lower() -> Value:
            other.value = (place.value - 1) // 2  # 0 at the top, as division rounds towards zero
            return (place.value > 0) & (gains[heap[other.value]] < gain)

        def child_is_higher() -> Value:
            last = (size > 0).select(size - 1, 0)
            left, right = ((place.value * 2 + step).at_most(last) for step in (1, 2))
            other.value = (gains[heap[right]] > gains[heap[left]]).select(right, left)
            return (place.value * 2 + 1 < size) & (gains[heap[other.value]] > gain)

        heap[start] = node
        for is_misplaced in (parent_is_lower, child_is_higher):
            with k.repeat(is_misplaced):
                displaced = heap[other.value]
                heap[place.value], self.places[displaced] = displaced, place.value
                place.value = other.value
        heap[place.value], self.places[node] = node, place.value


class _Block:
    """The state of one block's bisection."""

    def __init__(self, k: Builder, index: str, block: Value) -> None:
        self._k = k
        self._pointers, self._columns = k.array("pointers", index), k.array("columns", index)
        self._weights, self._node_weights = k.array("weights", "float32"), k.array("node_weights", "int64")
        self._gains, self._degrees = k.array("gains", "float32"), k.array("degrees", "float32")
        self._sides = k.array("sides", "int32")
        starts = k.array("starts", "int64")
        self._start, self._end = starts[block], starts[block + 1]
        self._low, self._high = k.array("low", "int64")[block], k.array("high", "int64")[block]
        self._heaps = _Heaps(k, index, self._start)
        self._moves = k.array("moves", index) + self._start
        self._load = k.variable(k.constant(0))  # the weight of side 0
        self.cut = k.variable(k.constant(0.0, "float64"))

    @contextmanager
    def _edges(self, node: Value) -> Iterator[tuple[Value, Value]]:
        """Each neighbour, and the edge's weight: positive if it is cut, and negative if not."""
        side = self._sides[node]
        with self._k.loop(self._pointers[node], self._pointers[node + 1]) as edge:
            neighbour, weight = self._columns[edge], self._weights[edge]
            sign = ((self._sides[neighbour] ^ side) * 2 - 1).converted(weight)
            yield neighbour, weight * sign

    def imbalance(self) -> Value:
        above, below = self._load.value - self._high, self._low - self._load.value
        return (above > 0).select(above, (below > 0).select(below, 0))

    def measure(self) -> None:
        k = self._k
        with k.loop(self._start, self._end) as node:
            gain, degree = (k.variable(k.constant(0.0, "float32")) for _ in range(2))
            with self._edges(node) as (_, signed):
                gain.value, degree.value = gain.value + signed, degree.value + abs(signed)
            self._gains[node], self._degrees[node] = gain.value, degree.value
            self.cut.value = self.cut.value + (gain.value + degree.value).to("float64") * 0.25
            self._load.value = self._load.value + self._node_weights[node] * (self._sides[node] ^ 1)

    def _move(self, node: Value, updates_heaps: bool) -> None:
        side = self._sides[node]
        gains = self._gains
        self._load.value = self._load.value + self._node_weights[node] * (side * 2 - 1)
        self.cut.value = self.cut.value - gains[node].to("float64")
        self._sides[node], gains[node] = side ^ 1, -gains[node]
        with self._edges(node) as (neighbour, signed):
            gains[neighbour] = gains[neighbour] + signed * 2.0
            if updates_heaps:
                with self._k.when(self._heaps.places[neighbour].differs(_MOVED)):
                    self._heaps.update(self._sides[neighbour], neighbour)

    def _fill_heaps(self) -> None:
        """Enters the nodes that have a cut edge, or no edge."""
        k, heaps = self._k, self._heaps
        heaps.sizes[0] = heaps.sizes[1] = k.constant(0)
        with k.loop(self._start, self._end) as node:
            degree = self._degrees[node]
            heaps.places[node] = k.constant(_OUTSIDE)
            with k.when((self._gains[node] + degree > 0.0) | degree.equals(0.0)):
                heaps.update(self._sides[node], node)

    def _side_to_leave(self) -> Value:
        first, second = self._k.constant(0), self._k.constant(1)
        load = self._load.value
        from_first, from_second = self._heaps.best_gain(first), self._heaps.best_gain(second)
        heavier = (load * 2 > self._low + self._high).select(first, second)
        better = (from_first > from_second).select(first, second)
        return ((self.imbalance() > 0) | from_first.equals(from_second)).select(heavier, better)

    def run_pass(self) -> Value:
        """Returns the number of moves that it kept."""
        k, heaps = self._k, self._heaps
        self._fill_heaps()
        patience = ((self._end - self._start) // 16 + _MIN_PATIENCE).at_most(_MAX_PATIENCE)
        made, kept = k.variable(k.constant(0)), k.variable(k.constant(0))
        unseen = k.variable(self._start)
        least_imbalance, least_cut = k.variable(self.imbalance()), k.variable(self.cut.value)
        side = k.variable(k.constant(0))

        def finds_move() -> Value:
            side.value = self._side_to_leave()
            # Where a component is used up, balancing goes on with any node.
            is_unbalanced = self.imbalance() > 0
            with k.repeat(
                lambda: is_unbalanced & heaps.sizes[side.value].equals(0) & (unseen.value < self._end)
            ):
                node = unseen.value
                unseen.value = unseen.value + 1
                with k.when(self._sides[node].equals(side.value) & heaps.places[node].equals(_OUTSIDE)):
                    heaps.update(side.value, node)
            return (heaps.sizes[side.value] > 0) & (made.value - kept.value < patience)

        with k.repeat(finds_move):
            self._moves[made.value] = node = heaps.pop(side.value)
            made.value = made.value + 1
            self._move(node, updates_heaps=True)
            imbalance = self.imbalance()
            cuts_less = imbalance.equals(least_imbalance.value) & (self.cut.value < least_cut.value)
            with k.when((imbalance < least_imbalance.value) | cuts_less):
                kept.value, least_imbalance.value, least_cut.value = made.value, imbalance, self.cut.value
        with k.loop(kept.value, made.value) as move:
            self._move(self._moves[move], updates_heaps=False)
        return kept.value


def _refine_blocks(k: Builder, index: str) -> None:
    with k.claim(k.integer("blocks")) as number:
        block = _Block(k, index, number)
        passes_left = k.variable(k.constant(_MAX_PASSES))
        block.measure()
        with k.repeat(lambda: passes_left.value > 0):
            passes_left.value = (block.run_pass() > 0).select(passes_left.value - 1, 0)
        k.array("cuts", "float64")[number] = block.cut.value
        k.array("imbalances", "int64")[number] = block.imbalance()


def refined(graph: Blocks, sides: np.ndarray, low: np.ndarray, high: np.ndarray) -> Bisection:
    """Side 0 of each block should weigh from `low` to `high`. Balance comes before the cut."""
    nodes = len(sides)
    index = graph.adjacency.indices.dtype
    result = Bisection(sides.astype(np.int32), np.empty(graph.count), np.empty(graph.count, np.int64))
    arrays = vars(result) | {"node_weights": graph.node_weights, "starts": graph.starts}
    arrays |= {"low": low.astype(np.int64), "high": high.astype(np.int64)}
    arrays |= {name: np.empty(nodes, np.float32) for name in ("gains", "degrees")}
    arrays |= {name: np.empty(nodes, index) for name in ("places", "moves")}
    arrays["heaps"] = np.empty(2 * nodes, index)
    arguments = graph.arguments() | addresses(**arrays)
    threads = thread_count() if graph.count > 1 and graph.adjacency.nnz >= _MIN_PARALLEL_EDGES else 1
    compiled(_refine_blocks, index.name).launch(threads, arguments | {"nodes": nodes, "blocks": graph.count})
    return result
