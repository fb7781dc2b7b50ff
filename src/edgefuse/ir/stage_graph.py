"""Stage graphs: the values of one stage over numbered arguments, built once and replayed at any size.

A lazy tensor builds its IR graph anew at every step, which small batches do not repay. A fast path builds a stage graph
once, and `runtime/stage_graphs.py` runs it. The gradient of a stage graph is again one, so any order can be taken.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgefuse.ir.derivatives import operand_gradients
from edgefuse.ir.elementwise import if_at_most
from edgefuse.ir.expressions import ZERO, Apply, Domain, Expr, FeatureSum, if_equal, walk
from edgefuse.ir.primitives import Columns, ColumnSum, MatMul, Outer, Repeat, Scatter, concat

ANY_COUNT = 0  # of the rows of a total, which only a call knows


@dataclass(eq=False)
class Leaf(Expr):
    """The float32 argument at `position`.

    On the domain EDGE it has a row for each of the stage's. On SOURCE or TARGET it has one for each node, and stands
    for the rows at that end of the edges. On SHARED it is a vector.
    """

    position: int
    domain: Domain
    width: int
    has_tiny_values: bool = False  # many may be subnormal, and none is large

    def __post_init__(self) -> None:
        self._make_leaf("float32")
        self.wide = self.width > 1

    def shape_for(self, count: int, nodes: int) -> tuple[int, ...]:
        if self.domain is Domain.SHARED:
            return (self.width,)
        return (count if self.domain is Domain.EDGE else nodes, self.width)


@dataclass(eq=False)
class Weight(Expr):
    """The factor of a `MatMul`. Its argument is [width, depth] as in a Linear, or [depth, width] if transposed."""

    position: int
    depth_of_product: int
    width: int
    is_transposed: bool = False

    def __post_init__(self) -> None:
        self._make_leaf("float32")
        self.domain = Domain.SHARED
        self.wide = self.width > 1

    def shape_for(self, count: int, nodes: int) -> tuple[int, ...]:
        shape = (self.width, self.depth_of_product)
        return shape[::-1] if self.is_transposed else shape

    def transposed(self) -> Weight:
        return Weight(self.position, self.width, self.depth_of_product, not self.is_transposed)


@dataclass(frozen=True, eq=False)
class StageGraph:
    """A result is a value on the rows, or a total. A scatter's index is SOURCE or TARGET.

    Backward reads the `kept` values, which forward stores, and computes all others again. The message of a max or min
    should be kept. A node without messages gets any value from those two, and the reader must replace it.
    """

    arity: int
    results: tuple[Expr, ...]
    kept: tuple[Expr, ...] = ()
    is_public: bool = False  # whether its results may reach the program

    @functools.cached_property
    def outputs(self) -> tuple[Expr, ...]:
        return self.results + tuple(value for value in dict.fromkeys(self.kept) if value not in self.results)


class Arguments:
    """Numbers the leaves of a graph in the order in which they are asked for."""

    def __init__(self) -> None:
        self.count = 0

    def _next(self) -> int:
        self.count += 1
        return self.count - 1

    def leaf(self, domain: Domain, width: int, has_tiny_values: bool = False) -> Leaf:
        return Leaf(self._next(), domain, width, has_tiny_values)

    def linear(self, x: Expr, width: int, has_bias: bool) -> Expr:
        weight = Weight(self._next(), x.width, width)
        return MatMul((x,), weight, self.leaf(Domain.SHARED, width) if has_bias else None)


def scatter(message: Expr, end: Domain, how: str = "sum") -> Scatter:
    return Scatter(ANY_COUNT, (message,), (end,), ANY_COUNT, how)


def is_extreme(value: Expr) -> bool:
    return isinstance(value, Scatter) and value.how != "sum"


def replaced(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """With the outermost of those values replaced."""
    found = dict(replacements)
    for node in walk(*roots, without=replacements):
        found[node] = node.with_operands(tuple(found[operand] for operand in node.operands))
    return [found[root] for root in roots]


@dataclass(frozen=True)
class Gradient:
    """Its graph takes the arguments of forward, then its outputs, and then their gradients."""

    graph: StageGraph
    terms: tuple[tuple[int, int], ...]  # an argument of forward, and a result that adds to its gradient
    reads: frozenset[int]  # the positions of those that it needs


@functools.cache
def gradient(graph: StageGraph, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Gradient:
    """Of the `wanted` arguments, from the outputs whose gradient is `given`."""
    adjoints = _Adjoints(graph)
    stored = {}
    for position, output in enumerate(graph.outputs, graph.arity):
        if output in graph.kept:
            stored[output] = Leaf(position, Domain.EDGE, output.width)
        if given[position - graph.arity]:
            adjoints.seed(output, position, position + len(graph.outputs))
    terms = [(position, term) for position, term in adjoints.terms() if wanted[position]]
    results = list(dict.fromkeys(term for _, term in terms))
    derived = StageGraph(graph.arity + 2 * len(graph.outputs), tuple(replaced(results, stored)))
    reads = (node.position for node in walk(*derived.results) if isinstance(node, Leaf | Weight))
    return Gradient(derived, tuple((at, results.index(term)) for at, term in terms), frozenset(reads))


class _Adjoints:
    """Each value's gradient has the value's width, and a row for each of the stage's."""

    def __init__(self, graph: StageGraph) -> None:
        self._graph = graph
        self._found: dict[Expr, Expr] = {}
        self._of_columns: defaultdict[Expr, dict[int, Expr]] = defaultdict(dict)  # by their first

    def _add(self, value: Expr, share: Expr) -> None:
        self._found[value] = self._found[value] + share if value in self._found else share

    def seed(self, output: Expr, position: int, gradient_position: int) -> None:
        match output:
            case Scatter(operands=(message,), indices=(end,)):
                flowing: Expr = Leaf(gradient_position, end, message.width)
                if is_extreme(output):
                    flowing = _share_of_extreme(message, Leaf(position, end, output.width), flowing)
                self._add(message, flowing)
            case ColumnSum(operand=operand, squares=squares):
                flowing = Leaf(gradient_position, Domain.SHARED, operand.width)
                self._add(operand, flowing * operand * 2 if squares else flowing)
            case Outer(operands=(left, right)):
                weight = Weight(gradient_position, right.width, left.width)
                self._add(left, MatMul((right,), weight))
                self._add(right, MatMul((left,), weight.transposed()))
            case _:
                self._add(output, Leaf(gradient_position, Domain.EDGE, output.width))

    def terms(self) -> list[tuple[int, Expr]]:
        terms: list[tuple[int, Expr]] = []
        for node in reversed(walk(*self._graph.outputs)):
            if node in self._of_columns:
                self._add(node, _side_by_side(self._of_columns[node], node.width))
            if (flowing := self._found.get(node)) is None:
                continue
            if isinstance(node, Leaf):
                terms.append((node.position, _total_for(node, flowing)))
            elif isinstance(node, MatMul) and isinstance(weight := node.weight, Weight):
                (x,) = node.inputs
                factors = (x, flowing) if weight.is_transposed else (flowing, x)
                terms.append((weight.position, Outer(ANY_COUNT, factors)))
                self._add(x, MatMul((flowing,), weight.transposed()))
                if node.bias is not None:
                    self._add(node.bias, flowing)
            elif node.operands:
                self._pass_on(node, flowing)
        return terms

    def _pass_on(self, node: Expr, flowing: Expr) -> None:
        match node:
            case Apply("relu", (operand,)) if node in self._graph.kept:
                self._add(operand, if_at_most(node, 0, 0, flowing))
            case Apply():
                for operand, share in zip(node.operands, operand_gradients(node, flowing), strict=True):
                    if share is not None:
                        self._add(operand, FeatureSum(share) if node.wide and not operand.wide else share)
            case FeatureSum(operand):
                self._add(operand, Repeat(flowing, operand.width))
            case Repeat(operand):
                self._add(operand, FeatureSum(flowing))
            case Columns(operand, start):
                self._of_columns[operand][start] = flowing
            case _:  # a concatenation
                starts = itertools.accumulate((part.width for part in node.operands), initial=0)
                for part, start in zip(node.operands, starts, strict=False):
                    self._add(part, Columns(flowing, start, part.width))


def _share_of_extreme(message: Expr, stored: Leaf, flowing: Expr) -> Expr:
    """As in torch, the zero that a scatter starts from counts as a tie, and a NaN gives all messages a NaN."""
    best = Columns(stored, 0, message.width)
    ties = Columns(stored, message.width, message.width) + if_equal(best, 0, 1, 0)
    return if_equal(message, best, 1, 0) * (flowing / if_equal(best, best, ties, 0))


def _side_by_side(parts: Mapping[int, Expr], width: int) -> Expr:
    """With zeros between the parts, which are given by their first column."""
    pieces: list[Expr] = []
    end = 0
    for start in sorted([*parts, width]):
        assert start >= end, "slices of one value must not overlap"
        pieces += [Repeat(ZERO, start - end)] if start > end else []
        if start < width:
            pieces.append(parts[start])
            end = start + parts[start].width
    return concat(pieces)


def _total_for(leaf: Leaf, flowing: Expr) -> Expr:
    if leaf.domain is Domain.SHARED:
        return ColumnSum(ANY_COUNT, flowing)
    return flowing if leaf.domain is Domain.EDGE else scatter(flowing, leaf.domain)
