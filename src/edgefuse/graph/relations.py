"""`Relations`: the validated edges of a graph whose edges have types, in the layouts that typed products walk.

A *pair* is a relation and a target that it has edges into. Pairs are sorted by relation and then by target, and each
lists its edges in the caller's order. That fixes the order of every sum.
"""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgefuse.core import watch
from edgefuse.core.errors import GraphError
from edgefuse.graph import layouts
from edgefuse.graph.indices import checked_copy, index_dtype, padded
from edgefuse.graph.memo import Memo
from edgefuse.jit.calls import Arguments, Builder, Value, run

_EDGES_A_PAIR = 4  # that take about as long to gather as a pair's product


class Mean(enum.Enum):
    """The edges whose count divides a message."""

    NONE = enum.auto()
    OF_PAIR = enum.auto()
    OF_TARGET = enum.auto()


class TypedEdges(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    types: np.ndarray
    scales: np.ndarray | None = None  # a float32 factor for each message


class Sizes(NamedTuple):
    sources: int
    targets: int
    relations: int


@dataclass(frozen=True, eq=False)
class Pairs:
    sizes: Sizes
    starts: np.ndarray  # relation r has the pairs from starts[r] to starts[r + 1]
    targets: np.ndarray  # of each pair
    pointers: np.ndarray  # pair p has the edges from pointers[p] to pointers[p + 1]
    sources: np.ndarray  # of each edge
    scales: np.ndarray
    work: np.ndarray  # that all the targets before each one take, in edges

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("starts", "targets", "pointers", "sources", "scales")}

    @functools.cached_property
    def memo(self) -> Memo:
        return Memo()

    @functools.cached_property
    def _array_bytes(self) -> int:
        return sum(array.nbytes for array in (*self.arguments.values(), self.work))

    @property
    def nbytes(self) -> int:
        return self._array_bytes + self.memo.nbytes


def _find_pairs(k: Builder, args: Arguments, averages: bool) -> list[Value]:
    """Walks the edges in sorted order. Returns the number of pairs."""
    pair = k.variable(k.constant(0))
    one = k.constant(1.0, "float32")
    with k.loop(0, args.relations) as relation:
        args.starts[relation] = pair.value
        previous = k.variable(k.constant(-1))
        with k.span(args.first_edges, relation) as edge:
            target = args.edge_targets[edge]
            args.targets[pair.value] = target  # the next pair overwrites these two, unless one begins here
            args.pointers[pair.value] = edge
            is_new = target.differs(previous.value).unsigned()
            pair.value += is_new
            previous.value = target
            args.work[target + 1] += is_new * _EDGES_A_PAIR + 1
            given = args.ids[edge]
            args.sources[edge] = args.given_sources[given]
            args.scales[edge] = one if args.given_scales is None else args.given_scales[given]
    args.starts[args.relations] = pair.value
    args.pointers[pair.value] = args.first_edges[args.relations]
    with k.loop(0, args.num_targets) as target:
        args.work[target + 1] += args.work[target] + 1
    with k.loop(0, pair.value if averages else 0) as at, k.span(args.pointers, at) as edge:
        args.scales[edge] = one / (args.pointers[at + 1] - args.pointers[at]).converted(one)
    return [pair.value]


@watch.point("prepare")
def _sorted_pairs(edges: TypedEdges, sizes: Sizes, averages: bool = False) -> Pairs:
    count = len(edges.sources)
    dtype = edges.sources.dtype
    rows = layouts.sorted_rows(edges.types, sizes.relations, edges.targets, sizes.targets)
    starts = np.empty(sizes.relations + 1, dtype)
    targets = np.empty(count, dtype)
    pointers = np.empty(count + 1, dtype)
    sources = padded(count, dtype)
    scales = np.empty(count, np.float32)
    work = np.zeros(sizes.targets + 1, np.int64)
    arrays: dict[str, Any] = {"first_edges": rows.pointers, "edge_targets": rows.columns, "ids": rows.ids}
    arrays |= {"given_sources": edges.sources, "given_scales": edges.scales, "starts": starts, "work": work}
    arrays |= {"targets": targets, "pointers": pointers, "sources": sources, "scales": scales}
    pairs = run(_find_pairs, averages, relations=sizes.relations, num_targets=sizes.targets, **arrays)[0]
    return Pairs(sizes, starts, targets[:pairs].copy(), pointers[: pairs + 1].copy(), sources, scales, work)


class Relations:
    """Immutable. Raises GraphError for a node or a type that is out of range."""

    @watch.point("prepare")
    def __init__(self, edges: TypedEdges, sizes: Sizes, mean: Mean = Mean.NONE) -> None:
        self.sizes = sizes
        self.num_edges = len(edges.sources)
        if any(each is not None and each.shape != (self.num_edges,) for each in edges):
            raise GraphError("the edges' ends and types differ in length")
        dtype = index_dtype(*sizes, self.num_edges)
        sources = checked_copy(edges.sources, sizes.sources, "source", dtype)
        targets = checked_copy(edges.targets, sizes.targets, "target", dtype)
        try:
            types = checked_copy(edges.types, sizes.relations, "type", dtype)
        except GraphError:
            raise GraphError(f"a type is not in range({sizes.relations})") from None
        scales = 1 / np.bincount(targets)[targets] if mean is Mean.OF_TARGET else edges.scales
        scales = None if scales is None else np.ascontiguousarray(scales, np.float32)
        self.is_sorted = not (types[1:] < types[:-1]).any()  # by type, as they were given
        self.pairs = _sorted_pairs(TypedEdges(sources, targets, types, scales), sizes, mean is Mean.OF_PAIR)
        self.memo = Memo()

    def edges(self) -> TypedEdges:
        """In the order of `pairs`. Nobody may change the arrays."""
        pairs = self.pairs
        targets = np.repeat(pairs.targets, np.diff(pairs.pointers))
        types = np.repeat(np.arange(self.sizes.relations, dtype=targets.dtype), self.edge_counts())
        return TypedEdges(pairs.sources, targets, types, pairs.scales)

    def edge_counts(self) -> np.ndarray:
        """Of each relation."""
        return np.diff(self.pairs.pointers[self.pairs.starts])

    def transposed(self) -> Pairs:
        """The pairs of a relation and a source."""

        def build() -> Pairs:
            edges = self.edges()
            sizes = Sizes(self.sizes.targets, self.sizes.sources, self.sizes.relations)
            return _sorted_pairs(edges._replace(sources=edges.targets, targets=edges.sources), sizes)

        return self.memo.once("transposed", build)

    @property
    def nbytes(self) -> int:
        return self.pairs.nbytes + self.memo.nbytes
