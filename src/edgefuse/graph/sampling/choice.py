"""Chooses the edges of each node of a frontier: uniformly with pyg-lib's draws, or by weight."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from edgefuse.graph.sampling import random_bits
from edgefuse.graph.sampling.frontier import Frontier, takes_all
from edgefuse.graph.sampling.index import Relation
from edgefuse.jit import functions
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if

_PREFETCH_EDGES = 48
_MIN_PARALLEL_EDGES = 8192
_PARTS_PER_THREAD = 4
_BLOCK_NODES = 256  # their edges are looked up while their positions are in the cache


def _each_node(
    k: Builder, args: Arguments, replace: bool, draw: Callable[[Value, Value, Array], None]
) -> None:
    """`draw` takes the part, the node, and where to write the positions of its edges."""
    positions = args.positions + args.first_edge
    found = args.edge_index + args.first_edge
    targets = found + args.num_edges
    with k.claim(args.parts) as part:
        part_end = args.rows * (part + 1) // args.parts
        with k.loop(args.rows * part // args.parts, part_end, _BLOCK_NODES) as block:
            block_end = (block + _BLOCK_NODES).at_most(part_end)
            with k.loop(block, block_end) as row:
                first = args.offsets[row]
                is_whole = takes_all(args.fan_out, args.degrees[row], replace)
                with k.span(args.offsets, row) as edge:
                    targets[edge] = args.first_target + row
                    positions[edge] = args.starts[row] + (edge - first)
                with k.when(is_whole.equals(0)):
                    draw(part, row, positions + first)
            end = args.offsets[block_end]
            with k.loop(args.offsets[block], end) as edge:
                (args.sources + positions[(edge + _PREFETCH_EDGES).at_most(end - 1)]).prefetch()
                found[edge] = args.sources[positions[edge]]


def _uniform(k: Builder, args: Arguments, replace: bool, may_be_wide: bool) -> None:
    """Without replacement this is Floyd's algorithm. A mark holds the number of the last node to take that edge."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start = args.starts[row]
        degree = args.degrees[row]
        cursor = k.variable(args.cursors[row])
        marks = args.marks + part * args.largest_degree
        with k.loop(0, args.fan_out) as number:
            last = degree - args.fan_out + number
            edge = random_bits.draw_below(args.words, cursor, degree if replace else last + 1, may_be_wide)
            if not replace:
                edge = marks[edge].equals(row + 1).select(last, edge)
                marks[edge] = row + 1
            chosen[number] = start + edge

    _each_node(k, args, replace, draw)


def _fraction(k: Builder, key: Value, row: Value, number: Value) -> Value:
    """Uniform in (0, 1), and a function of the node and the draw's number, so that threads do not matter."""
    bits = functions.split_mix(functions.split_mix(key, row), number).unsigned_shift(12)
    return (bits.converted(k.constant(0, "float64")) + 0.5) * 2.0**-52


def _weighted(k: Builder, args: Arguments) -> None:
    """The edges with the smallest exponential draws over their weights (Efraimidis and Spirakis, 2006)."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start = args.starts[row]
        keys = args.keys + part * args.fan_out  # ascending
        with k.loop(0, args.degrees[row]) as edge:
            weight = abs(args.weights[start + edge].to("float64"))
            fraction = _fraction(k, args.key, row, edge)
            has_room = edge < args.fan_out
            # 1 - u is at most -log(u), and rules out most edges at less cost.
            with k.when(has_room | (fraction.like(1.0) - fraction < keys[args.fan_out - 1] * weight)):
                # An edge of weight zero is taken only when no other is left.
                key = -functions.log(fraction) / weight
                with k.when(has_room | (key < keys[args.fan_out - 1])):
                    place = k.variable(edge.at_most(args.fan_out - 1))
                    with k.repeat(lambda: (place.value > 0) & (key < keys[(place.value - 1).at_least(0)])):
                        for values in (keys, chosen):
                            values[place.value] = values[place.value - 1]
                        place.value -= 1
                    keys[place.value] = key
                    chosen[place.value] = start + edge

    _each_node(k, args, False, draw)


def _weighted_with_replacement(k: Builder, args: Arguments) -> None:
    """Bisects the running sum of the node's weights."""

    def draw(part: Value, row: Value, chosen: Array) -> None:
        start = args.starts[row]
        degree = args.degrees[row]
        sums = args.keys + part * args.largest_degree
        total = k.variable(k.constant(0, "float64"))
        with k.loop(0, degree) as edge:
            total.value += args.weights[start + edge].to("float64")
            sums[edge] = total.value
        with k.when(total.value.equals(0.0)):
            args.weightless[0] = k.constant(1)
        with k.loop(0, args.fan_out) as number:
            point = _fraction(k, args.key, row, number) * total.value
            chosen[number] = start + k.bisect(k.constant(0), degree - 1, lambda edge: point < sums[edge])

    _each_node(k, args, True, draw)


def choose(
    relation: Relation, frontier: Frontier, replace: bool, bits: random_bits.RandomBits, out: dict[str, Any]
) -> None:
    """`out` holds what `Edges.extend` gave, and the number of the "first_target"."""
    threads = threads_if(frontier.num_edges >= _MIN_PARALLEL_EDGES)
    parts = 1 if threads == 1 else threads * _PARTS_PER_THREAD
    fan_out = frontier.arguments["fan_out"]
    largest = frontier.largest_degree
    arguments = frontier.arguments | out | {"parts": parts, "largest_degree": largest}
    if relation.weights is None:
        bits.extend_to(frontier.next_cursor)
        marks = np.zeros(0 if replace or fan_out < 0 else parts * largest, np.int32)
        may_be_wide = largest >= random_bits.MIN_WIDE_BOUND
        run(_uniform, replace, may_be_wide, threads=threads, words=bits.words, marks=marks, **arguments)
        bits.advance_to(frontier.next_cursor)
        return
    keys = np.zeros(parts * (largest if replace else max(min(fan_out, largest), 0)))
    weightless = np.zeros(1, np.int64)  # set if all of a node's edges weigh zero
    arguments |= {"weights": relation.weights, "key": int(torch.randint(2**63 - 1, (), device="cpu"))}
    generator = _weighted_with_replacement if replace else _weighted
    run(generator, threads=threads, keys=keys, weightless=weightless, **arguments)
    if weightless[0]:
        raise ValueError("all the edges into a sampled node have weight zero, so none of them can be drawn")
