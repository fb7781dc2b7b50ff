"""The kernels of `walks.py`.

A step waits for two loads that miss the cache. So a thread moves a group of walks one step at a time, and the
loads of the group overlap.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from edgefuse.graph.sampling.random_bits import UNITS_PER_BLOCK
from edgefuse.jit.calls import Arguments, Array, Builder, Value
from edgefuse.jit.functions import split_mix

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

    def edge_at(self, fraction: Value) -> Value:
        return (fraction * self.degree.converted(fraction)).truncated().at_most(self.degree - 1)


def _take_steps(k: Builder, args: Arguments, choose: Callable[[_Step], Value]) -> None:
    """`choose` gives the edge to follow, counted from the node's first. A walk stays on a node with none."""
    chosen = k.local("int64", _WALKS_PER_GROUP)
    groups = (args.count + (_WALKS_PER_GROUP - 1)) // _WALKS_PER_GROUP
    with k.share(groups) as group, k.loop(0, args.length) as number:

        @contextmanager
        def each_walk() -> Iterator[tuple[Value, Value, Array]]:
            with k.loop(0, (args.count - group * _WALKS_PER_GROUP).at_most(_WALKS_PER_GROUP)) as member:
                walk = group * _WALKS_PER_GROUP + member
                yield member, walk, args.nodes + walk * (args.length + 1)

        with each_walk() as (member, walk, visited):
            first_edge = args.pointers[visited[number]]
            degree = args.pointers[visited[number] + 1] - first_edge
            chosen[member] = k.constant(-1)
            with k.when(degree > 0):
                edge = first_edge + choose(_Step(walk, number, visited, first_edge, degree))
                chosen[member] = edge
                (args.columns + edge).prefetch()
        with each_walk() as (member, walk, visited):
            visited[number + 1] = visited[number]
            with k.when(chosen[member] > -1):
                node = args.columns[chosen[member]]
                visited[number + 1] = node
                (args.pointers + node).prefetch()
            if args.edges is not None:
                args.edges[walk * args.length + number] = chosen[member]


def by_fractions(k: Builder, args: Arguments) -> None:
    """Uniform steps, each from a float32 in [0, 1)."""
    _take_steps(k, args, lambda step: step.edge_at(args.draws[step.walk * args.length + step.number]))


def by_remainders(k: Builder, args: Arguments) -> None:
    """Uniform steps, each from 16 bits. A walk's draws start at its entry of the offsets."""

    def choose(step: _Step) -> Value:
        draw = args.draws[args.offsets[step.walk] + step.number]
        # Exact for numbers this small, and much quicker than a division of 64-bit integers.
        like = k.constant(0, "float64")
        return draw - (draw.converted(like) / step.degree.converted(like)).truncated() * step.degree

    _take_steps(k, args, choose)


def by_one_block(k: Builder, args: Arguments) -> list[Value]:
    """Uniform steps, one walk after another, until the block of 16-bit draws runs out. Returns how many are `done`.

    A degree of 65,536 or more takes two draws, which must lie in one 64-bit word.
    """
    done = k.variable(args.done)
    used = k.variable(k.constant(0))
    with k.repeat(lambda: (done.value < args.count * args.length) & (used.value <= UNITS_PER_BLOCK)):
        here = args.nodes + (done.value + done.value // args.length)
        degree = args.pointers[here[0] + 1] - args.pointers[here[0]]
        is_wide = degree > 0xFFFF
        first = used.value + (is_wide & (used.value & 3).equals(3)).unsigned()
        used.value = first + (degree > 0).unsigned() + is_wide.unsigned()
        with k.when(used.value <= UNITS_PER_BLOCK):
            here[1] = here[0]
            with k.when(degree > 0):
                draw = args.draws[first] | is_wide.select(args.draws[used.value - 1] << 16, 0)
                here[1] = args.columns[args.pointers[here[0]] + draw - draw // degree * degree]
            done.value += 1
    return [done.value]


def _has_edge(k: Builder, args: Arguments, source: Value, target: Value) -> Value:
    """A binary search without branches. It may read the index after an empty row, which the padding allows."""
    place = k.variable(args.pointers[source])
    remaining = k.variable(args.pointers[source + 1] - place.value)
    with k.repeat(lambda: remaining.value > 1):
        half = remaining.value >> 1
        place.value = (args.ordered[place.value + half] <= target).select(place.value + half, place.value)
        remaining.value -= half
    return (remaining.value > 0) & args.ordered[place.value].equals(target)


def by_rejection(k: Builder, args: Arguments) -> None:
    """Node2vec's steps. The weights are those of going back, of staying near and of going far; the largest is 1.

    Each step has a stream of its own, which follows from the seed and the step's number.
    """
    back, near, far = (args.weights[at] for at in range(3))

    def choose(step: _Step) -> Value:
        key = split_mix(args.seed, step.walk * args.length + step.number)
        draws = k.variable(k.constant(0))

        def fraction() -> Value:
            draws.value += 1
            return split_mix(key, draws.value).unsigned_shift(11).converted(back) * 2.0**-53

        def weight_of(edge: Value) -> Value:
            node = args.columns[step.first_edge + edge]
            previous = step.visited[step.number - 1]
            return node.equals(previous).select(back, _has_edge(k, args, node, previous).select(near, far))

        def accepts(edge: Value) -> Value:
            level = fraction()
            goes_back = args.columns[step.first_edge + edge].equals(step.visited[step.number - 1])
            is_accepted = k.variable(level < goes_back.select(back, far))
            with k.when((level < near) ^ (level < far)):  # only then does the search matter
                is_accepted.value = level < weight_of(edge)
            return is_accepted.value

        def edge_by_weight() -> Value:
            total = k.variable(back.like(0))
            winner = k.variable(k.constant(0))
            with k.loop(0, step.degree) as edge:
                weight = weight_of(edge)
                total.value += weight
                winner.value = (fraction() * total.value < weight).select(edge, winner.value)
            return winner.value

        edge = k.variable(step.edge_at(fraction()))
        with k.when((step.number > 0) & (step.degree > 1)):
            trials_left = k.variable(step.degree + _EXTRA_TRIALS)
            with k.repeat(lambda: trials_left.value > 0):
                trials_left.value = accepts(edge.value).select(k.constant(-1), trials_left.value - 1)
                with k.when(trials_left.value > 0):
                    edge.value = step.edge_at(fraction())
            with k.when(trials_left.value.equals(0)):
                edge.value = edge_by_weight()
        return edge.value

    _take_steps(k, args, choose)
