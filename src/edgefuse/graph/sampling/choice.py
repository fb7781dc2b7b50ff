"""Chooses the edges of each node of a frontier: uniformly with pyg-lib's draws, or by weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from edgefuse.graph.layouts import address, addresses
from edgefuse.graph.sampling import random_bits
from edgefuse.graph.sampling.frontier import Frontier, takes_all
from edgefuse.graph.sampling.index import Relation
from edgefuse.jit import functions
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_PREFETCH_EDGES = 48
_MIN_PARALLEL_EDGES = 8192
_PARTS_PER_THREAD = 4
_BLOCK_NODES = 256  # their edges are looked up while their positions are in the cache


def _each_node(k: Builder, index: str, replace: bool, draw: Callable[[Value, Value, Array], None]) -> None:
    """`draw` takes the part, the node, and where to write the positions of its edges."""
    starts, degrees, offsets = (k.array(name, "int64") for name in ("starts", "degrees", "offsets"))
    positions, targets, found = (k.array(name, "int64") for name in ("positions", "targets", "found"))
    sources, rows, parts = k.array("sources", index), k.integer("rows"), k.integer("parts")
    with k.claim(parts) as part:
        part_end = rows * (part + 1) // parts
        with k.loop(rows * part // parts, part_end, _BLOCK_NODES) as block:
            block_end = (block + _BLOCK_NODES).at_most(part_end)
            with k.loop(block, block_end) as row:
                first = offsets[row]
                is_whole = takes_all(k.integer("fan_out"), degrees[row], replace)
                with k.loop(first, offsets[row + 1]) as edge:
                    target = k.integer("first_target") + row
                    targets[edge], positions[edge] = target, starts[row] + (edge - first)
                with k.when(is_whole.equals(0)):
                    draw(part, row, positions + first)
            end = offsets[block_end]
            with k.loop(offsets[block], end) as edge:
                (sources + positions[(edge + _PREFETCH_EDGES).at_most(end - 1)]).prefetch()
                found[edge] = sources[positions[edge]]


def _uniform(k: Builder, index: str, replace: bool, may_be_wide: bool) -> None:
    """Without replacement this is Floyd's algorithm. A mark holds the number of the last node to take that edge."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start, degree = k.array("starts", "int64")[row], k.array("degrees", "int64")[row]
        cursor = k.variable(k.array("cursors", "int64")[row])
        fan_out = k.integer("fan_out")
        marks = k.array("marks", "int32") + part * k.integer("largest_degree")
        with k.loop(0, fan_out) as number:
            last = degree - fan_out + number
            edge = random_bits.draw_below(k, cursor, degree if replace else last + 1, may_be_wide)
            if not replace:
                edge = marks[edge].equals(row + 1).select(last, edge)
                marks[edge] = row + 1
            chosen[number] = start + edge

    _each_node(k, index, replace, draw)


def _fraction(k: Builder, row: Value, number: Value) -> Value:
    """Uniform in (0, 1), and a function of the node and the draw's number, so that threads do not matter."""
    bits = functions.split_mix(functions.split_mix(k.integer("key"), row), number).unsigned_shift(12)
    return (bits.converted(k.constant(0, "float64")) + 0.5) * 2.0**-52


def _weighted(k: Builder, index: str, dtype: str) -> None:
    """The edges with the smallest exponential draws over their weights (Efraimidis and Spirakis, 2006)."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start = k.array("starts", "int64")[row]
        fan_out = k.integer("fan_out")
        keys = k.array("keys", "float64") + part * fan_out  # ascending
        with k.loop(0, k.array("degrees", "int64")[row]) as edge:
            weight = abs(k.array("weights", dtype)[start + edge].to("float64"))
            fraction = _fraction(k, row, edge)
            has_room = edge < fan_out
            # 1 - u is at most -log(u), and rules out most edges at less cost.
            with k.when(has_room | (fraction.like(1.0) - fraction < keys[fan_out - 1] * weight)):
                # An edge of weight zero is taken only when no other is left.
                key = -functions.log(fraction) / weight
                with k.when(has_room | (key < keys[fan_out - 1])):
                    place = k.variable(edge.at_most(fan_out - 1))

                    def before() -> Value:
                        return (place.value > 0).select(place.value - 1, 0)

                    with k.repeat(lambda: (place.value > 0) & (key < keys[before()])):
                        keys[place.value], chosen[place.value] = keys[before()], chosen[before()]
                        place.value = before()
                    keys[place.value], chosen[place.value] = key, start + edge

    _each_node(k, index, False, draw)


def _weighted_with_replacement(k: Builder, index: str, dtype: str) -> None:
    """Bisects the running sum of the node's weights."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start, degree = k.array("starts", "int64")[row], k.array("degrees", "int64")[row]
        sums = k.array("keys", "float64") + part * k.integer("largest_degree")
        total = k.variable(k.constant(0, "float64"))
        with k.loop(0, degree) as edge:
            total.value = total.value + k.array("weights", dtype)[start + edge].to("float64")
            sums[edge] = total.value
        with k.when(total.value.equals(0.0)):
            k.array("weightless", "int64")[0] = k.constant(1)
        with k.loop(0, k.integer("fan_out")) as number:
            point = _fraction(k, row, number) * total.value
            low, high = k.variable(k.constant(0)), k.variable(degree - 1)
            with k.repeat(lambda: low.value < high.value):
                middle = (low.value + high.value) >> 1
                is_past = point < sums[middle]
                bounds = is_past.select(low.value, middle + 1), is_past.select(middle, high.value)
                low.value, high.value = bounds
            chosen[number] = start + low.value

    _each_node(k, index, True, draw)


def choose(
    relation: Relation, frontier: Frontier, replace: bool, bits: random_bits.RandomBits, out: dict[str, int]
) -> None:
    """`out` holds the addresses for each edge's "positions", "targets" and "found" source, and the "first_target"."""
    threads = thread_count() if frontier.num_edges >= _MIN_PARALLEL_EDGES else 1
    parts = 1 if threads == 1 else threads * _PARTS_PER_THREAD
    fan_out = frontier.arguments["fan_out"]
    index = relation.edges.dtype
    arguments = frontier.arguments | out | {"parts": parts, "largest_degree": frontier.largest_degree}
    if relation.weights is None:
        bits.extend_to(frontier.next_cursor)
        marks = np.zeros(0 if replace or fan_out < 0 else parts * frontier.largest_degree, np.int32)
        kernel = compiled(_uniform, index, replace, frontier.largest_degree >= random_bits.MIN_WIDE_BOUND)
        kernel.launch(threads, arguments | {"words": bits.words.data_ptr(), "marks": address(marks)})
        bits.advance_to(frontier.next_cursor)
        return
    room = frontier.largest_degree if replace else min(fan_out, frontier.largest_degree)
    keys = np.zeros(parts * max(room, 0))
    weightless = np.zeros(1, np.int64)  # set if all of a node's edges weigh zero
    arguments |= addresses(keys=keys, weightless=weightless) | {"weights": relation.weights.data_ptr()}
    arguments["key"] = int(torch.randint(2**63 - 1, (), device="cpu"))
    dtype = str(relation.weights.dtype).removeprefix("torch.")
    compiled(_weighted_with_replacement if replace else _weighted, index, dtype).launch(threads, arguments)
    if weightless[0]:
        raise ValueError("all the edges into a sampled node have weight zero, so none of them can be drawn")
