"""The builder of a plan's graph. Unlike that of lazy tensors, it knows constants, and the edges of every kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.frozen.consistency import SKIPPING_DEPTHS
from edgefuse.frozen.results import Tree
from edgefuse.frozen.steps import PlanGraph, optimised
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Origin, Rows, walk
from edgefuse.ir.primitives import Argument, Columns, Concat, MatMul, Repeat, concat
from edgefuse.ir.program import EdgeKernel, Program, interned
from edgefuse.passes.column_patterns import pattern_of
from edgefuse.passes.weights import constant, constant_values

_MAX_PRODUCT_INPUTS = 8  # that a product reads where they lie
_ROWS_A_PIECE = 512  # of a pool, that are summed before they join the total


class PlanBuilder(Builder):
    def __init__(self) -> None:
        self.origin = Origin("")  # of the values that are made from now on
        self._labelled: set[Expr] = set()
        self._copies: dict[tuple[Topology, bool], Topology] = {}

    def made(self, expr: Expr) -> Expr:
        for new in walk(expr, without=self._labelled):
            self._labelled.add(new)
            if isinstance(new.domain, Rows) and new.operands:
                new.origin = self.origin
        return expr

    def select(self, expr: Expr, columns: np.ndarray) -> Expr:
        """Values are stored, so this slices them. It costs a step only if the slices must lie side by side."""
        if (run := pattern_of(columns).repeats) > 1:
            return Repeat(self.select(expr, columns[::run]), len(columns))
        joined = concat(slices(expr, columns))
        values = constant_values(joined) if isinstance(joined, Concat) else None
        return joined if values is None else constant(values)

    def under_one_value(self, views: Sequence[View]) -> list[View]:
        """Each stored value enters once, or repeated writes and concatenations would nest and grow without bound."""
        offsets: dict[Expr, int] = {}
        width = 0
        renumbered = []
        for view in views:
            parts = view.expr.operands if isinstance(view.expr, Concat) else (view.expr,)
            starts = np.cumsum([0, *(part.width for part in parts)])
            owners = np.searchsorted(starts, view.columns, "right") - 1
            shifts = np.zeros(len(parts), np.int64)
            for owner in np.unique(owners):
                if parts[owner] not in offsets:
                    offsets[parts[owner]] = width
                    width += parts[owner].width
                shifts[owner] = offsets[parts[owner]] - starts[owner]
            renumbered.append(view.columns + shifts[owners])
        whole = concat(offsets)
        return [
            replace(view, expr=whole, columns=columns)
            for view, columns in zip(views, renumbered, strict=True)
        ]

    def constant(self, array: np.ndarray, axis: int | None) -> View:
        if axis is not None and (array.shape[axis] == 1 or not array.strides[axis]):
            array = array.take([0], axis)
            axis = None
        matrix = (
            array.reshape(1, -1)
            if axis is None
            else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        )
        shape = [1 if at == axis else size for at, size in enumerate(array.shape)]
        return View.of(constant(matrix), shape, len(matrix), axis)

    def repeated(self, x: View, count: int, axis: int = 0) -> View:
        row = None if x.count == count else constant_values(self.value(x))
        if row is None:
            return super().repeated(x, count, axis)
        return View.of(constant(np.tile(row, (count, 1))), x.columns.shape, count, axis)

    def product(self, x: View, weight: np.ndarray) -> View:
        inputs = slices(x.expr, x.columns.ravel())
        if len(inputs) > _MAX_PRODUCT_INPUTS:
            inputs = [self.value(x)]
        product = MatMul(tuple(inputs), constant(weight), None, self.density_for(inputs, weight))
        return View.of(self.made(product), (1, -1), x.count)

    def density_for(self, inputs: list[Expr], weight: np.ndarray) -> float:
        """Below 1, the product skips its input's zeros."""
        return 1.0

    def kernel(
        self, program: Program, graph: Topology, operands: Mapping[str, View], heads: int, width: int
    ) -> View:
        """[rows, heads times width]. Each operand has the features of its input."""
        graph = self.own_copy(graph, reverse=program.domain is Domain.SOURCE)
        program = program.toward_targets
        counts = {
            Domain.SOURCE: graph.num_sources,
            Domain.TARGET: graph.num_targets,
            Domain.EDGE: graph.num_edges,
        }
        values = (
            self.value(self.repeated(operands[each.name], counts.get(each.domain, 1)))
            for each in program.inputs
        )
        rows = counts[program.domain]
        return View.of(
            self.made(EdgeKernel(program, tuple(values), Rows(rows), heads, width, graph)), (1, -1), rows
        )

    def own_copy(self, graph: Topology, reverse: bool) -> Topology:
        if (graph, reverse) not in self._copies:
            sources, targets = graph.edges()
            self._copies[graph, reverse] = (
                Topology(targets, sources, graph.num_targets, graph.num_sources)
                if reverse
                else Topology(sources, targets, graph.num_sources, graph.num_targets)
            )
        return self._copies[graph, reverse]

    def select_rows(self, x: View, ids: np.ndarray) -> View:
        return self._reduce_over(x, Topology(ids, np.arange(len(ids)), x.count, len(ids)), "sum")

    def pool(self, x: View, groups: np.ndarray, count: int, reduce: str) -> View:
        """Large groups go piece by piece, so that threads can share them."""
        order = np.argsort(groups, kind="stable")
        ranks = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        if ranks.max() < _ROWS_A_PIECE:
            return self._reduce_over(x, Topology(np.arange(x.count), groups, x.count, count), reduce)
        starts_piece = ranks % _ROWS_A_PIECE == 0
        pieces = np.cumsum(starts_piece) - 1
        partial = self._reduce_over(x, Topology(order, pieces, x.count, int(pieces[-1]) + 1), reduce)
        return self.pool(partial, groups[order][starts_piece], count, reduce)

    def _reduce_over(self, x: View, graph: Any, reduce: str) -> View:
        program = interned("pool", Input("x", Domain.SOURCE), Domain.TARGET, reduce)
        out = self.kernel(program, graph, {"x": x}, 1, x.columns.size)
        return out.reshaped(out.columns.reshape(x.columns.shape), x.axis or 0)

    def result(self, view: View, shape: tuple[int, ...]) -> Expr:
        if math.prod(shape[: view.axis or 0]) > 1:
            raise NoRule("its rows are not its first dimension")
        return self.value(view)


class FixedBuilder(PlanBuilder):
    def __init__(self, input_shape: tuple[int, ...], density: float = 1.0) -> None:
        """`density` is the share of the argument's elements that are not zero."""
        super().__init__()
        self._input_shape = input_shape
        self._density = density
        self._argument = Argument(Rows(input_shape[0]), math.prod(input_shape[1:]))
        self.input = View.of(self._argument, (1, *input_shape[1:]), input_shape[0])

    def density_for(self, inputs: list[Expr], weight: np.ndarray) -> float:
        """By cycles for each element of x, as measured with AVX2. This decides bits, so it ignores the CPU at hand."""
        depth, width = weight.shape
        is_faster = depth in SKIPPING_DEPTHS and 0.2 + self._density * (6 + width / 7) < 0.3 + width / 14
        # Zero times infinity is NaN, so that is not skipped.
        return (
            self._density if inputs == [self._argument] and is_faster and np.isfinite(weight).all() else 1.0
        )

    def graph(self, results: Sequence[Expr], shapes: Sequence[tuple[int, ...]], tree: Tree = 0) -> PlanGraph:
        return PlanGraph(
            arguments=(self._argument,),
            results=tuple(optimised(results)),
            output_shapes=tuple(shapes),
            tree=tree,
            input_shape=self._input_shape,
        )


def slices(expr: Expr, columns: np.ndarray) -> list[Expr]:
    """The columns as runs of neighbours, each from a value that is stored."""
    match expr:
        case Columns(operand, start):
            return slices(operand, columns + start)
        case Repeat(operand, width):
            return slices(operand, columns // (width // operand.width))
        case Concat(parts):
            starts = np.cumsum([0, *(part.width for part in parts)])
            owners = np.searchsorted(starts, columns, "right") - 1
            breaks = np.flatnonzero(np.diff(owners)) + 1
            runs = zip(owners[np.r_[0, breaks]], np.split(columns, breaks), strict=True)
            return [each for owner, run in runs for each in slices(parts[owner], run - starts[owner])]
    return [
        expr if len(run) == expr.width else Columns(expr, int(run[0]), len(run))
        for run in np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    ]
