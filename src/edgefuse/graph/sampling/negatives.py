"""Draws pairs of nodes that are not edges: the same ones that PyG's `negative_sampling` takes from Python's `random`.

Every possible pair has a number, its key. The drawn keys go into a hash set, and each edge strikes out its own.
Nothing is built from the edges, so new ones cost no more than old ones, and none of them is followed as an index.
"""

import math
import random
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.graph.sampling.key_set import KEYS_AHEAD, MIN_PARALLEL_KEYS, KeySet, Table
from edgefuse.graph.sampling.twister import Twister
from edgefuse.jit.calls import Arguments, Builder, Value, run, threads_if

MAX_NODES = 1 << 31
_TRIES = 3
_STRUCK = -1
_LANES = 8

# Which pairs count: all of them, those of two different nodes, or those whose source is the lower node.
Kind = Literal["bipartite", "directed", "undirected"]


@dataclass(frozen=True)
class Pairs:
    """The pairs that may be drawn. Their keys count them by source, and then by target."""

    kind: Kind
    sources: int
    targets: int

    @property
    def count(self) -> int:
        if self.kind == "bipartite":
            return self.sources * self.targets
        return self.sources * (self.sources - 1) // (2 if self.kind == "undirected" else 1)


class Survey(NamedTuple):
    pairs: int  # the edges that have a key, with their duplicates
    # The highest node at each end. A negative one counts as higher than any other.
    last_source: int
    last_target: int


class Request(NamedTuple):
    edges: Tensor  # int64, with contiguous rows
    pairs: Pairs
    wanted: int
    per_try: int  # how many pairs are drawn, of which some will be edges


def _has_key(kind: Kind, source: Value, target: Value) -> Value:
    if kind == "bipartite":
        return source.equals(source)
    return source < target if kind == "undirected" else source.differs(target)


def _triangle(side: Value) -> Value:
    return (side * (side + 1)) >> 1


def _key(kind: Kind, source: Value, target: Value, targets: Value) -> Value:
    if kind == "directed":
        return source * (targets - 1) + target - (source < target).unsigned()
    return source * targets + target - (_triangle(source + 1) if kind == "undirected" else 0)


def _pair(k: Builder, kind: Kind, key: Value, targets: Value) -> tuple[Value, Value]:
    """The inverse of `_key`. A float's quotient or root is quicker than an integer's, and at most 1 off."""
    one = k.constant(1, "float64")
    if kind == "undirected":
        from_end = _triangle(targets - 1) - 1 - key
        side = (((from_end.converted(one) * 8 + 1).sqrt() - 1) * 0.5).truncated()
        side = side + (_triangle(side + 1) <= from_end).unsigned() - (_triangle(side) > from_end).unsigned()
        source = targets - 2 - side
        return source, key + _triangle(source + 1) - source * targets
    per_source = targets - 1 if kind == "directed" else targets
    source = (key.converted(one) * (one / per_source.converted(one))).truncated()
    rest = key - source * per_source
    source = source + (per_source <= rest).unsigned() - (rest < 0).unsigned()
    target = key - source * per_source
    return source, target + (source <= target).unsigned() if kind == "directed" else target


def _survey(k: Builder, args: Arguments, kind: Kind) -> list[Value]:
    ends = [args.edges, args.edges + args.row_stride]
    count = args.count
    totals = [k.variable(k.constant(0)) for _ in Survey._fields]

    def include(at: Value, lanes: int, into: list) -> None:
        nodes = [(end + at).load(lanes, lanes) for end in ends]
        into[0].value = _has_key(kind, *nodes).select(into[0].value + 1, into[0].value)
        for last, node in zip(into[1:], nodes, strict=True):
            node = (node < 0).select(node.like(MAX_NODES), node)
            last.value = (node > last.value).select(node, last.value)

    vectors = [k.variable(k.constant(0).broadcast(_LANES)) for _ in totals]
    with k.loop(0, count & -_LANES, _LANES) as at:
        include(at, _LANES, vectors)
    for lane in range(_LANES):
        totals[0].value = totals[0].value + vectors[0].value.lane(lane)
        for last, vector in zip(totals[1:], vectors[1:], strict=True):
            last.value = -(-last.value).at_most(-vector.value.lane(lane))
    with k.loop(count & -_LANES, count) as at:
        include(at, 0, totals)
    return [total.value for total in totals]


def _strike(k: Builder, args: Arguments, kind: Kind) -> None:
    table = Table(k, args)
    sources = args.edges
    targets = args.edges + args.row_stride
    count = args.count

    def strike(position: Value) -> None:
        table.keys[position] = k.constant(_STRUCK)

    def key_at(edge: Value) -> Value:
        source = sources[edge]
        target = targets[edge]
        # With no branch, which half of an undirected graph's edges would take.
        key = _key(kind, source, target, args.nodes)
        return _has_key(kind, source, target).select(key, _STRUCK - 1)

    with k.share(count) as edge:
        table.prefetch(key_at((edge + KEYS_AHEAD).at_most(count - 1)))
        table.search(key_at(edge), strike)


def _close_gaps(k: Builder, args: Arguments) -> list[Value]:
    keys = args.keys
    kept = k.variable(k.constant(0))
    with k.loop(0, args.count) as at:
        key = keys[at]
        keys[kept.value] = key
        kept.value = kept.value + key.differs(_STRUCK).unsigned()
    return [kept.value]


def _write_pairs(k: Builder, args: Arguments, kind: Kind) -> None:
    with k.share(args.count) as at:
        source, target = _pair(k, kind, args.keys[at], args.nodes)
        for part, node in enumerate(
            (source, target, target, source) if kind == "undirected" else (source, target)
        ):
            args.out[args.count * part + at] = node


def _edge_arguments(edges: Tensor) -> dict[str, Any]:
    assert (
        edges.dtype == torch.int64 and edges.shape[0] == 2 and (edges.stride(1) == 1 or edges.shape[1] == 1)
    )
    return {"edges": edges, "row_stride": edges.stride(0), "count": edges.shape[1]}


def survey(edges: Tensor, kind: Kind) -> Survey:
    """`edges` is an int64 `edge_index`, each of whose rows is contiguous."""
    return Survey(*run(_survey, kind, **_edge_arguments(edges))[:3])


def _sample(twister: Twister | None, population: int, count: int) -> KeySet:
    """`random.sample(range(population), count)`, or the whole population in order if that is no larger."""
    if population <= count:
        drawn = KeySet(np.arange(population, dtype=np.int64))
    elif twister is None:
        drawn = KeySet(np.array(random.sample(range(population), count), np.int64))
    else:
        drawn = KeySet(np.empty(count, np.int64))
        largest_pool = 21 + (4 ** math.ceil(math.log(count * 3, 4)) if count > 5 else 0)  # Python's own rule
        fill = twister.fill_from_pool if population <= largest_pool else twister.fill
        while drawn.count < count:
            fill(drawn.room, population)
            drawn.absorb()
        return drawn
    drawn.absorb()
    return drawn


@watch.point("negatives")
def draw(request: Request, twister: Twister | None) -> Tensor:
    """Up to `wanted` distinct pairs that are not edges. An undirected pair is listed both ways.

    Without a twister it draws from `random` itself.
    """
    edges, pairs, wanted, per_try = request
    threads = threads_if(edges.shape[1] >= MIN_PARALLEL_KEYS)
    arguments = _edge_arguments(edges) | {"nodes": pairs.targets}
    keys = np.empty(0, np.int64)
    for _ in range(1 if pairs.count <= per_try else _TRIES):
        drawn = _sample(twister, pairs.count, per_try)
        run(_strike, pairs.kind, threads=threads, **drawn.arguments, **arguments)
        kept = drawn.keys[: run(_close_gaps, keys=drawn.keys, count=drawn.count)[0]]
        keys = np.concatenate([keys, kept[~np.isin(kept, keys)]]) if len(keys) else kept
        if len(keys) >= wanted:
            break
    count = min(len(keys), wanted)
    out = torch.empty(2, 2 * count if pairs.kind == "undirected" else count, dtype=torch.int64, device="cpu")
    threads = threads_if(count >= MIN_PARALLEL_KEYS)
    run(_write_pairs, pairs.kind, threads=threads, keys=keys, out=out, count=count, nodes=pairs.targets)
    return out
