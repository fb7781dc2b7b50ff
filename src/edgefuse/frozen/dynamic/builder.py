"""The builder of a dynamic plan's graph. Its indices are values of the graph, and its edges come with each request."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frontend.views import NoRule, View
from edgefuse.frozen.capture.builder import PlanBuilder, slices
from edgefuse.frozen.dynamic.examples import Sizes
from edgefuse.frozen.dynamic.graph import Role, Typical
from edgefuse.frozen.dynamic.inputs import Content, RequestInput
from edgefuse.frozen.dynamic.messages import Gathered, fused_message, gathered_rows
from edgefuse.frozen.preparations import MAX_ROWS, Kind, Preparation, RequestEdges
from edgefuse.frozen.steps import row_count
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Rows, walk
from edgefuse.ir.primitives import Argument
from edgefuse.ir.program import EdgeKernel, RowKernel, interned

_MIN_READS_A_ROW = 1.5  # from which a product goes before its gather
_FILL = interned("map", Input("row", Domain.SHARED))
_DEGREE = interned("degree", Input("one", Domain.SHARED, wide=False))
_PER_ROW = "it takes a tensor with a value of its own for each row, which is none of the model's arguments"


class DynamicBuilder(PlanBuilder):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.arguments: dict[Expr, RequestInput] = {}
        self.preparations: list[Preparation] = []
        self.known_edges: dict[Topology, RequestEdges] = {}  # of the graphs that fast paths have prepared
        self._edges: dict[tuple[Any, ...], RequestEdges] = {}
        self._one = self.constant(np.ones(1), None)
        self._gathers: dict[Expr, Gathered] = {}
        self._defined: dict[tuple[Any, ...], Preparation] = {}

    def input(self, given: RequestInput) -> View:
        value: Expr = Argument(Rows(given.size), given.width)
        self.arguments[value] = given
        if given.content is not Content.FLOATS:
            kind = Kind.EDGE_LIST if given.axis else Kind.INTEGERS
            value = self._labelled_as_now(Preparation(kind, (value,), Rows(given.size), given.width))
        return View.of(value, given.shape_with(1), given.size, given.axis)

    def is_dynamic(self, rows: object) -> bool:
        return type(rows) in (int, float) and rows in self.sizes.typical

    def _labelled_as_now(self, preparation: Preparation) -> Preparation:
        """An error about its operands names the inputs that they follow from."""
        names = dict.fromkeys(
            self.arguments[each].name for each in walk(preparation) if each in self.arguments
        )
        self._labelled.add(preparation)
        self.made(preparation)
        preparation.origin = self.origin._replace(op=", ".join(names) or self.origin.op)
        return preparation

    def _add(self, preparation: Preparation) -> Preparation:
        self.preparations.append(self._labelled_as_now(preparation))
        return preparation

    def row_numbers(self, rows: int) -> View:
        return View.of(self._labelled_as_now(Preparation(Kind.RANGE, domain=Rows(rows))), (1,), rows)

    def count(self, terms: Sequence[int]) -> View:
        """The sum of these numbers of rows, as a value."""
        return View.of(self._labelled_as_now(Preparation(Kind.COUNT, terms=tuple(terms))), (), 1)

    def define_sum(self, terms: Sequence[int]) -> None:
        key = (Kind.SUM, *sorted(terms))
        if key not in self._defined:
            if sum(terms) in self.sizes.taken:
                raise NoRule("two of its numbers of rows cannot be told apart; freeze on another sample")
            self._defined[key] = self._add(Preparation(Kind.SUM, terms=tuple(terms), defines=sum(terms)))
            self.sizes.taken.add(sum(terms))
            self.sizes.typical[sum(terms)] = Typical(Role.EDGES, sum(map(self._typical_rows, terms)))

    def extent(self, index: View, in_sample: int, may_share: bool) -> int:
        """The size for `index.max() + 1`. With `may_share` it is an input's if the sample has as many rows there."""
        value = self.value(index)
        if (key := (Kind.EXTENT, value)) not in self._defined:
            given = (each.size for each in self.arguments.values() if may_share)
            same = next((size for size in given if self.sizes.typical[size] == (Role.NODES, in_sample)), None)
            typical = Typical(Role.GRAPHS if value.width == 1 else Role.NODES, in_sample)
            if same is None:
                found = Preparation(Kind.EXTENT, (value,), defines=self.sizes.new(in_sample, typical))
            else:
                found = Preparation(Kind.SAME_EXTENT, (value,), terms=(same,))
            self._defined[key] = self._add(found)
        return self._defined[key].defines or self._defined[key].terms[0]

    def require_sorted(self, index: View, extent: int) -> None:
        """Only so far that its last entry is its largest."""
        if (key := (Kind.LAST, self.value(index))) not in self._defined:
            self._defined[key] = self._add(Preparation(Kind.LAST, (self.value(index),), terms=(extent,)))

    def nonzero(self, mask: View) -> View:
        """The numbers of the rows in which a vector is set."""
        value = self.index_value(mask)
        if (key := (Kind.NONZERO, value)) not in self._defined:
            size = self.sizes.new(mask.count, Typical(Role.EDGES, self._typical_rows(mask.count)))
            self._defined[key] = self._add(Preparation(Kind.NONZERO, (value,), Rows(size), defines=size))
        return View.of(self._defined[key], (1,), row_count(self._defined[key]))

    def _typical_rows(self, rows: int) -> int:
        return self.sizes.typical[rows].rows if self.is_dynamic(rows) else rows

    def constant(self, array: np.ndarray, axis: int | None) -> View:
        """One with a request's rows must have them all alike, or hold their numbers."""
        if axis is None or not self.is_dynamic(rows := array.shape[axis]):
            return super().constant(array, axis)
        first = array.take([0], axis)
        if np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True):
            return super().constant(first, axis)
        if (np.moveaxis(array, axis, -1) != np.arange(rows)).any():
            raise NoRule(_PER_ROW)
        return View(self.row_numbers(rows).expr, np.zeros(first.shape, np.int64), rows, axis)

    def with_rows(self, x: View | np.ndarray, axis: int) -> View:
        return x if isinstance(x, View) else self.repeated(self.constant(x, axis), x.shape[axis], axis)

    def repeated(self, x: View, count: int, axis: int = 0) -> View:
        if x.count == count:
            return x
        row = self.value(x)
        return View.of(
            self.made(RowKernel(_FILL, (row,), Rows(count), 1, row.width)), x.columns.shape, count, axis
        )

    def map(self, formula: Callable[..., Expr | None], *operands: Any) -> View:
        """A number that is a size stands for the request's, as in a mean over the rows."""
        return super().map(
            formula, *(self.count([int(each)]) if self.is_dynamic(each) else each for each in operands)
        )

    def index_value(self, index: View | np.ndarray) -> Expr:
        """A vector of indices, which may be expanded over features, as a value of width 1."""
        if isinstance(index, np.ndarray) and np.abs(index).max() > MAX_ROWS:
            raise NoRule(f"it has an index over {MAX_ROWS}")
        index = self.with_rows(index, 0)
        if (index.columns != index.columns.flat[0]).any():
            raise NoRule("its index differs between the features of a row")
        return self.value(replace(index, columns=index.columns.ravel()[:1]))

    def edges(
        self, sources: Expr | None, targets: Expr | None, ends: tuple[int, int], adds_loops: bool = False
    ) -> RequestEdges:
        """`ends` has the rows that each index picks from. One that is None is each edge's own number."""
        if (key := (sources, targets, ends, adds_loops)) not in self._edges:
            given = tuple(each for each in (sources, targets) if each is not None)
            edges = RequestEdges(
                *ends, row_count(given[0]), sources is not None, targets is not None, adds_loops
            )
            self._edges[key] = edges
            self._add(Preparation(Kind.LAYOUT, given, edges=edges))
        return self._edges[key]

    def own_copy(self, graph: Any, reverse: bool) -> Any:
        if isinstance(graph, Topology) and graph not in self.known_edges:
            sources, targets = map(self.index_value, graph.edges())
            self.known_edges[graph] = self.edges(sources, targets, (graph.num_sources, graph.num_targets))
        edges = self.known_edges.get(graph, graph)
        if not reverse:
            return edges
        sources, targets, ends, adds_loops = next(key for key, each in self._edges.items() if each is edges)
        return self.edges(targets, sources, ends[::-1], adds_loops)

    def degrees(self, edges: Any) -> View:
        return self.kernel(_DEGREE, edges, {"one": self._one}, 1, 1)

    def select_rows(self, x: View, ids: View | np.ndarray) -> View:
        return self._gather(x, self.index_value(ids))

    def _gather(self, x: View, index: Expr) -> View:
        out = self._reduce_over(x, self.edges(index, None, (x.count, row_count(index))), "sum")
        self._gathers[out.expr] = Gathered(self.value(x), index)
        return out

    def pool(self, x: View, groups: View | np.ndarray, count: int, reduce: str) -> View:
        """Gathers and elementwise ops that lead to `x` join the one kernel."""
        targets = self.index_value(groups)
        fused = fused_message(self.value(x), reduce, targets, count, self._gathers)
        if fused is None:
            return self._reduce_over(x, self.edges(None, targets, (x.count, count)), reduce)
        kernel, sources = fused
        edges = self.edges(sources.index, targets, (row_count(sources.table), count))
        out = EdgeKernel(kernel.program, kernel.operands, Rows(count), kernel.heads, kernel.head_width, edges)  # type: ignore[arg-type]
        return View.of(self.made(out), x.columns.shape, count, x.axis or 0)

    def product(self, x: View, weight: np.ndarray) -> View:
        """The rows of a gather are multiplied before it, where they are fewer."""
        parts = slices(x.expr, x.columns.ravel())
        gathers = [self._if_cheaper_first(gathered_rows(part, self._gathers)) for part in parts]
        if not any(gathers) or not np.isfinite(weight).all():
            return super().product(x, weight)
        blocks = np.split(weight, np.cumsum([part.width for part in parts])[:-1])
        terms = []
        for part, gather, block in zip(parts, gathers, blocks, strict=True):
            rows = part if gather is None else gather.table
            term = super().product(View.of(rows, (1, -1), row_count(rows)), block)
            terms.append(term if gather is None else self._gather(term, gather.index))
        return self.map(lambda first, *others: sum(others, first), *terms)

    def _if_cheaper_first(self, gather: Gathered | None) -> Gathered | None:
        if gather is None or not self.is_dynamic(rows := row_count(gather.table)):
            return None
        reads = self._typical_rows(row_count(gather.index))
        return gather if reads >= _MIN_READS_A_ROW * self._typical_rows(rows) else None
