"""Fiduccia-Mattheyses refinement of the bisections of many blocks, a block at a time on each thread.

A pass moves the node that gains most to the other side, once each, and then returns to the best state that it met.
From a side of one node, the first pass therefore grows a region greedily until the block is balanced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from edgefuse.graph.partitioning.coarsening import Blocks
from edgefuse.graph.partitioning.label_propagation import as_arguments
from edgefuse.jit.calls import Arguments, Builder, Value, run, threads_if

_MAX_PASSES = 8
_MIN_PATIENCE = 15  # in moves that find no better state
_MAX_PATIENCE = 200
_OUTSIDE = -1  # this and the next are the heap positions of nodes that are in no heap
_MOVED = -2
_MIN_PARALLEL_EDGES = 1 << 16


@dataclass(frozen=True)
class Bisection:
    sides: np.ndarray  # 0 or 1 for each node
    cuts: np.ndarray  # for each block, the weight of the edges between its sides
    imbalances: np.ndarray  # for each block, how far the weight of side 0 is out of its bounds


class _Heaps:
    """For each side of one block, the nodes that may move, with the highest gain on top."""

    def __init__(self, k: Builder, args: Arguments, start: Value) -> None:
        self._k = k
        self._heap = lambda side: args.heaps + start + side * args.nodes
        self._gains = args.gains
        self._places = args.places
        self.sizes = k.local("int64", 2)

    def best_gain(self, side: Value) -> Value:
        gain = self._k.variable(self._k.constant(-float("inf"), "float32"))
        with self._k.when(self.sizes[side] > 0):
            gain.value = self._gains[self._heap(side)[0]]
        return gain.value

    def update(self, side: Value, node: Value) -> None:
        """Adds the node, or moves it to where its new gain belongs."""
        with self._k.when(self._places[node].equals(_OUTSIDE)):
            self._places[node] = self.sizes[side]
            self.sizes[side] += 1
        self._sift(side, node, self._places[node])

    def pop(self, side: Value) -> Value:
        heap = self._heap(side)
        top = heap[0]
        self.sizes[side] -= 1
        self._sift(side, heap[self.sizes[side]], self._k.constant(0))
        self._places[top] = self._k.constant(_MOVED)
        return top

    def _sift(self, side: Value, node: Value, start: Value) -> None:
        heap = self._heap(side)
        size = self.sizes[side]
        gain = self._gains[node]
        place = self._k.variable(start)
        other = self._k.variable(start)  # the position of the parent or child to swap with

        def put(entry: Value) -> None:
            heap[place.value] = entry
            self._places[entry] = place.value

        def parent_is_lower() -> Value:
            other.value = (place.value - 1) // 2  # 0 at the top, as division rounds towards zero
            return (place.value > 0) & (self._gains[heap[other.value]] < gain)

        def child_is_higher() -> Value:
            left, right = ((place.value * 2 + step).at_most((size - 1).at_least(0)) for step in (1, 2))
            other.value = (self._gains[heap[right]] > self._gains[heap[left]]).select(right, left)
            return (place.value * 2 + 1 < size) & (self._gains[heap[other.value]] > gain)

        heap[start] = node
        for is_misplaced in (parent_is_lower, child_is_higher):
            with self._k.repeat(is_misplaced):
                put(heap[other.value])
                place.value = other.value
        put(node)


def _refine_block(k: Builder, args: Arguments, block: Value) -> None:
    start = args.starts[block]
    end = args.starts[block + 1]
    low = args.low[block]
    high = args.high[block]
    heaps = _Heaps(k, args, start)
    load = k.variable(k.constant(0))  # the weight of side 0
    cut = k.variable(k.constant(0.0, "float64"))

    @contextmanager
    def edges(node: Value) -> Iterator[tuple[Value, Value]]:
        """Each neighbour, and the edge's weight: positive if it is cut, and negative if not."""
        side = args.sides[node]
        with k.span(args.pointers, node) as edge:
            neighbour = args.columns[edge]
            weight = args.weights[edge]
            yield neighbour, weight * ((args.sides[neighbour] ^ side) * 2 - 1).converted(weight)

    def imbalance() -> Value:
        return (load.value > high).select(load.value - high, (low - load.value).at_least(0))

    def move(node: Value, updates_heaps: bool) -> None:
        load.value += args.node_weights[node] * (args.sides[node] * 2 - 1)
        cut.value -= args.gains[node].to("float64")
        args.sides[node] ^= 1
        args.gains[node] = -args.gains[node]
        with edges(node) as (neighbour, signed):
            args.gains[neighbour] += signed * 2.0
            if updates_heaps:
                with k.when(args.places[neighbour].differs(_MOVED)):
                    heaps.update(args.sides[neighbour], neighbour)

    def side_to_leave() -> Value:
        from_first, from_second = (heaps.best_gain(k.constant(side)) for side in (0, 1))
        goes_by_weight = (imbalance() > 0) | from_first.equals(from_second)
        return goes_by_weight.select(load.value * 2 > low + high, from_first > from_second).unsigned() ^ 1

    def run_pass() -> Value:
        """Returns the number of moves that it kept."""
        heaps.sizes[0] = heaps.sizes[1] = k.constant(0)
        with k.loop(start, end) as node:  # those enter that have a cut edge, or no edge
            args.places[node] = k.constant(_OUTSIDE)
            with k.when((args.gains[node] + args.degrees[node] > 0.0) | args.degrees[node].equals(0.0)):
                heaps.update(args.sides[node], node)
        patience = ((end - start) // 16 + _MIN_PATIENCE).at_most(_MAX_PATIENCE)
        made, kept, side = (k.variable(k.constant(0)) for _ in range(3))
        unseen = k.variable(start)
        least_imbalance = k.variable(imbalance())
        least_cut = k.variable(cut.value)

        def finds_move() -> Value:
            side.value = side_to_leave()
            # Where a component is used up, balancing goes on with any node.
            is_unbalanced = imbalance() > 0
            with k.repeat(lambda: is_unbalanced & heaps.sizes[side.value].equals(0) & (unseen.value < end)):
                node = unseen.value
                unseen.value += 1
                with k.when(args.sides[node].equals(side.value) & args.places[node].equals(_OUTSIDE)):
                    heaps.update(side.value, node)
            return (heaps.sizes[side.value] > 0) & (made.value - kept.value < patience)

        with k.repeat(finds_move):
            args.moves[start + made.value] = node = heaps.pop(side.value)
            made.value += 1
            move(node, updates_heaps=True)
            excess = imbalance()
            cuts_less = excess.equals(least_imbalance.value) & (cut.value < least_cut.value)
            with k.when((excess < least_imbalance.value) | cuts_less):
                kept.value = made.value
                least_imbalance.value = excess
                least_cut.value = cut.value
        with k.loop(kept.value, made.value) as undone:
            move(args.moves[start + undone], updates_heaps=False)
        return kept.value

    with k.loop(start, end) as node:
        gain, degree = (k.variable(k.constant(0.0, "float32")) for _ in range(2))
        with edges(node) as (_, signed):
            gain.value += signed
            degree.value += abs(signed)
        args.gains[node] = gain.value
        args.degrees[node] = degree.value
        cut.value += (gain.value + degree.value).to("float64") * 0.25
        load.value += args.node_weights[node] * (args.sides[node] ^ 1)
    passes_left = k.variable(k.constant(_MAX_PASSES))
    with k.repeat(lambda: passes_left.value > 0):
        passes_left.value = (run_pass() > 0).select(passes_left.value - 1, 0)
    args.cuts[block] = cut.value
    args.imbalances[block] = imbalance()


def _refine_blocks(k: Builder, args: Arguments) -> None:
    with k.claim(args.blocks) as block:
        _refine_block(k, args, block)


def refined(graph: Blocks, sides: np.ndarray, low: np.ndarray, high: np.ndarray) -> Bisection:
    """Side 0 of each block should weigh from `low` to `high`. Balance comes before the cut."""
    nodes = len(sides)
    index = graph.adjacency.indices.dtype
    result = Bisection(sides.astype(np.int32), np.empty(graph.count), np.empty(graph.count, np.int64))
    arrays = vars(result) | as_arguments(graph.adjacency, graph.node_weights)
    arrays |= {"starts": graph.starts, "low": low.astype(np.int64), "high": high.astype(np.int64)}
    arrays |= {name: np.empty(nodes, np.float32) for name in ("gains", "degrees")}
    arrays |= {name: np.empty(nodes, index) for name in ("places", "moves")}
    threads = threads_if(graph.count > 1 and graph.adjacency.nnz >= _MIN_PARALLEL_EDGES)
    run(_refine_blocks, threads=threads, heaps=np.empty(2 * nodes, index), blocks=graph.count, **arrays)
    return result
