"""The kernels of `walks.py`.

A step waits for two loads that miss the cache. So a thread moves a group of walks one step at a time, and the
loads of the group overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgefuse.jit.functions import split_mix

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_WALKS_PER_GROUP = 32
# After this many more rejections than a node has edges, weighing each of its edges is cheaper than trying again.
_EXTRA_TRIALS = 8


@dataclass(frozen=True)
class _Step:
    """The state of a walk that is at a node with edges."""

    walk: Value
    number: Value
    visited: Array  # the walk's nodes; it is at `visited[number]`
    first_edge: Value
    degree: Value


def _take_steps(k: Builder, index: str, with_edges: bool, choose: Callable[[_Step], Value]) -> None:
    """`choose` gives the edge to follow, counted from the node's first. A walk stays on a node with none."""
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    nodes, length, count = k.array("nodes", "int64"), k.integer("length"), k.integer("count")
    chosen = k.local("int64", _WALKS_PER_GROUP)

    with k.share((count + (_WALKS_PER_GROUP - 1)) // _WALKS_PER_GROUP) as group, k.loop(0, length) as number:

        @contextmanager
        def each_walk() -> Iterator[tuple[Value, Value, Array]]:
            with k.loop(0, (count - group * _WALKS_PER_GROUP).at_most(_WALKS_PER_GROUP)) as member:
                walk = group * _WALKS_PER_GROUP + member
                yield member, walk, nodes + walk * (length + 1)

        with each_walk() as (member, walk, visited):
            first_edge = pointers[visited[number]]
            degree = pointers[visited[number] + 1] - first_edge
            chosen[member] = k.constant(-1)
            with k.when(degree > 0):
                edge = first_edge + choose(_Step(walk, number, visited, first_edge, degree))
                chosen[member] = edge
                (columns + edge).prefetch()
        with each_walk() as (member, walk, visited):
            visited[number + 1] = visited[number]
            with k.when(chosen[member] > -1):
                node = columns[chosen[member]]
                visited[number + 1] = node
                (pointers + node).prefetch()
            if with_edges:
                k.array("edges", "int64")[walk * length + number] = chosen[member]


def by_fractions(k: Builder, index: str, with_edges: bool) -> None:
    """Uniform steps, each from a float32 in [0, 1)."""

    def choose(step: _Step) -> Value:
        fraction = k.array("draws", "float32")[step.walk * k.integer("length") + step.number]
        return (fraction * step.degree.converted(fraction)).truncated().at_most(step.degree - 1)

    _take_steps(k, index, with_edges, choose)


def by_remainders(k: Builder, index: str, with_edges: bool) -> None:
    """Uniform steps, each from 16 bits. A walk's draws start at its entry of "offsets"."""

    def choose(step: _Step) -> Value:
        draw = k.array("draws", "uint16")[k.array("offsets", "int64")[step.walk] + step.number]
        # Exact for numbers this small, and much quicker than a division of 64-bit integers.
        like = k.constant(0, "float64")
        return draw - (draw.converted(like) / step.degree.converted(like)).truncated() * step.degree

    _take_steps(k, index, with_edges, choose)


def by_one_block(k: Builder, index: str) -> None:
    """Uniform steps, one walk after another, from step "progress" on until the block of 16-bit draws runs out.

    A degree of 65,536 or more takes two draws, which must lie in one 64-bit word.
    """
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    draws = k.array("draws", "uint16")
    progress, length = k.array("progress", "int64"), k.integer("length")
    used, has_draws = k.variable(k.constant(0)), k.variable(k.constant(1))
    with k.repeat(lambda: (progress[0] < k.integer("count") * length) & (has_draws.value > 0)):
        here = k.array("nodes", "int64") + (progress[0] + progress[0] // length)
        degree = pointers[here[0] + 1] - pointers[here[0]]
        is_wide = degree > 0xFFFF
        first = used.value + (is_wide & (used.value & 3).equals(3)).unsigned()
        used.value = first + (degree > 0).unsigned() + is_wide.unsigned()
        has_draws.value = (used.value <= k.integer("draw_count")).unsigned()
        with k.when(has_draws.value > 0):
            here[1] = here[0]
            with k.when(degree > 0):
                draw = draws[first] | is_wide.select(draws[used.value - 1] << 16, 0)
                here[1] = columns[pointers[here[0]] + draw - draw // degree * degree]
            progress[0] = progress[0] + 1


def _has_edge(k: Builder, index: str, source: Value, target: Value) -> Value:
    """A binary search without branches. It may read the index after an empty row, which the padding allows."""
    pointers, ordered = k.array("pointers", index), k.array("ordered", index)
    place, remaining = k.variable(pointers[source]), k.variable(pointers[source + 1] - pointers[source])
    with k.repeat(lambda: remaining.value > 1):
        half = remaining.value >> 1
        place.value = (ordered[place.value + half] <= target).select(place.value + half, place.value)
        remaining.value = remaining.value - half
    return (remaining.value > 0) & ordered[place.value].equals(target)


def by_rejection(k: Builder, index: str, with_edges: bool) -> None:
    """Node2vec's steps. "weights" are those of going back, of staying near and of going far; the largest is 1.

    Each step has a stream of its own, which follows from "seed" and the step's number.
    """
    columns, weights = k.array("columns", index), k.array("weights", "float64")

    def choose(step: _Step) -> Value:
        back, near, far = weights[0], weights[1], weights[2]
        serial = step.walk * k.integer("length") + step.number
        key = split_mix(k.integer("seed"), serial)
        draws = k.variable(serial * 0)

        def fraction() -> Value:
            draws.value = draws.value + 1
            return split_mix(key, draws.value).unsigned_shift(11).converted(back) * 2.0**-53

        def any_edge() -> Value:
            return (fraction() * step.degree.converted(back)).truncated().at_most(step.degree - 1)

        def weight_of(edge: Value) -> Value:
            node, previous = columns[step.first_edge + edge], step.visited[step.number - 1]
            return node.equals(previous).select(back, _has_edge(k, index, node, previous).select(near, far))

        def accepts(edge: Value) -> Value:
            level = fraction()
            goes_back = columns[step.first_edge + edge].equals(step.visited[step.number - 1])
            is_accepted = k.variable(level < goes_back.select(back, far))
            with k.when((level < near) ^ (level < far)):  # only then does the search matter
                is_accepted.value = level < weight_of(edge)
            return is_accepted.value

        def edge_by_weight() -> Value:
            total, winner = k.variable(back.like(0)), k.variable(k.constant(0))
            with k.loop(0, step.degree) as edge:
                weight = weight_of(edge)
                total.value = total.value + weight
                winner.value = (fraction() * total.value < weight).select(edge, winner.value)
            return winner.value

        edge = k.variable(any_edge())
        with k.when((step.number > 0) & (step.degree > 1)):
            trials_left = k.variable(step.degree + _EXTRA_TRIALS)
            with k.repeat(lambda: trials_left.value > 0):
                trials_left.value = accepts(edge.value).select(k.constant(-1), trials_left.value - 1)
                with k.when(trials_left.value > 0):
                    edge.value = any_edge()
            with k.when(trials_left.value.equals(0)):
                edge.value = edge_by_weight()
        return edge.value

    _take_steps(k, index, with_edges, choose)
