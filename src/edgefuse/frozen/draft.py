"""Builds a recipe from operations on whole tensors.

A tensor is held as the columns that it is made of, so views, copies and concatenations cost no step until
something needs those columns side by side in memory.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.frozen.consistency import FEWEST_SKIPPED, MOST_SKIPPED
from edgefuse.frozen.recipe import INPUT, Recipe, Slice, Step
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Const, Domain, Expr, Input, rewrite
from edgefuse.ir.program import Program

_MOST_PARTS = 8  # that a product reads where they lie
_PIECE = 512  # rows of a pool that are summed before they join the total


class Refusal(Exception):
    """Its text completes "cannot freeze this op: ..."."""


@dataclass(frozen=True)
class Rows:
    """A tensor with `count` rows along `axis`. `columns` has its shape, but 1 there. One row needs no axis."""

    columns: np.ndarray
    count: int = 1
    axis: int | None = None

    def reshaped(self, columns: np.ndarray, axis: int = 0) -> "Rows":
        return Rows(columns, self.count, None if self.count == 1 else axis)

    def expanded(self, dims: int) -> "Rows":
        added = dims - self.columns.ndim
        return self.reshaped(
            self.columns.reshape((1,) * added + self.columns.shape), (self.axis or 0) + added
        )


Operand = Rows | np.ndarray | float  # an array is a constant


class Draft:
    def __init__(self, input_shape: tuple[int, ...], density: float = 1.0) -> None:
        self.recipe = Recipe(input_shape, [(input_shape[0], math.prod(input_shape[1:]))])
        self.module, self.label, self._density = "", "", density
        self._firsts = [0]  # each value's first column, in a numbering of them all
        self._joined: dict[bytes, Slice] = {}
        self._graphs: dict[tuple[int, bool], int] = {}
        self._kept: list[Topology] = []
        self.input = self._rows(INPUT, (1, *input_shape[1:]), 0)

    def _rows(self, value: int, shape: Sequence[int], axis: int | None) -> Rows:
        while len(self._firsts) <= value:
            self._firsts.append(self._firsts[-1] + self.recipe.shapes[len(self._firsts) - 1][1] + 1)
        count, width = self.recipe.shapes[value]
        return Rows(
            self._firsts[value] + np.arange(width).reshape(shape), count, None if count == 1 else axis
        )

    def _add(self, kind: str, rows: int, width: int, inputs: Sequence[Slice], /, **fields: object) -> int:
        out = self.recipe.new_value(rows, width)
        self.recipe.steps.append(Step(kind, out, tuple(inputs), self.label, self.module, **fields))  # type: ignore[arg-type]
        return out

    def constant(self, array: np.ndarray, axis: int | None) -> Rows:
        """With its rows along `axis`, if they differ."""
        if axis is None or array.shape[axis] == 1 or not array.strides[axis]:
            array, axis = array if axis is None else array.take([0], axis), None
        matrix = (
            array.reshape(1, -1)
            if axis is None
            else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        )
        shape = [1 if at == axis else size for at, size in enumerate(array.shape)]
        return self._rows(self.recipe.new_constant(matrix).value, shape, axis)

    def parts(self, columns: np.ndarray) -> list[Slice]:
        found = []
        for run in np.split(flat := columns.ravel(), np.flatnonzero(np.diff(flat) != 1) + 1):
            value = bisect.bisect_right(self._firsts, run[0]) - 1
            found.append(Slice(value, int(run[0]) - self._firsts[value], len(run)))
        return found

    def together(self, columns: np.ndarray) -> Slice:
        """These columns side by side."""
        parts, key, constants = self.parts(columns), columns.tobytes(), self.recipe.constants
        if len(parts) > 1 and key not in self._joined:
            if all(part.value in constants for part in parts):
                pieces = [constants[part.value][:, part.start :][:, : part.width] for part in parts]
                self._joined[key] = self.recipe.new_constant(np.hstack(pieces))
            else:
                rows = self.recipe.shapes[parts[0].value][0]
                self._joined[key] = self.recipe.whole(self._add("join", rows, columns.size, parts))
        return self._joined.get(key, parts[0])

    def aligned(self, operands: Sequence[Rows | np.ndarray], dims: int) -> tuple[list[Rows], Rows]:
        """Each with `dims` dimensions, and one that has their rows. The others have those, or a single row."""
        live = [each.expanded(dims) for each in operands if isinstance(each, Rows)]
        lead = max(live, key=lambda each: each.count)
        found = []
        for each in operands:
            if not isinstance(each, Rows):
                each = self.constant(each.reshape((1,) * (dims - each.ndim) + each.shape), lead.axis)
            found.append(each := each.expanded(dims))
            alone = each.count == 1 and (lead.axis is None or each.columns.shape[lead.axis] == 1)
            if not alone and (each.count, each.axis) != (lead.count, lead.axis):
                raise Refusal("it mixes the rows of one tensor with the features of another")
        return found, lead

    def map(self, function: Callable[..., Expr], *operands: Operand, head_width: int | None = None) -> Rows:
        """Elementwise, with broadcasting. Sums over features run over each `head_width` of them."""
        tensors = [each for each in operands if isinstance(each, Rows | np.ndarray)]
        dims = max((each.columns if isinstance(each, Rows) else each).ndim for each in tensors)
        aligned, lead = self.aligned(tensors, dims)
        shape = np.broadcast_shapes(*(each.columns.shape for each in aligned))
        width = head_width or math.prod(shape)
        heads, remaining, inputs = math.prod(shape) // width, iter(aligned), dict[Input, Slice]()

        def read(each: Rows) -> Expr:
            columns = np.broadcast_to(each.columns, shape).reshape(heads, width)
            wide = not (columns == columns[:, :1]).all() or (width == 1 and head_width is not None)
            leaf = Input(str(len(inputs)), Domain.TARGET if each.count == lead.count else Domain.SHARED, wide)
            inputs[leaf] = self.together(columns if wide else columns[:, 0])
            return leaf

        message = function(
            *(
                read(next(remaining)) if isinstance(e, Rows | np.ndarray) else Const(float(e))
                for e in operands
            )
        )
        program, slices = renamed(Program("map", message), inputs)
        out = self._add(
            "map",
            lead.count,
            heads * (width if message.wide else 1),
            slices,
            program=program,
            heads=heads,
            width=width,
        )
        result = self._rows(out, (heads, -1), lead.axis)
        return replace(result, columns=np.broadcast_to(result.columns, (heads, width)).reshape(shape))

    def peak(self, x: Rows, head_width: int) -> Rows:
        """The largest of each `head_width` features, in the place of each."""
        heads = x.columns.size // head_width
        out = self._add("peak", x.count, heads, [self.together(x.columns)], heads=heads, width=head_width)
        return replace(
            x, columns=np.repeat(self._rows(out, (heads,), 0).columns, head_width).reshape(x.columns.shape)
        )

    def product(self, x: Rows, weight: np.ndarray) -> Rows:
        """[rows, depth] times a constant [depth, width]."""
        parts, (depth, width) = self.parts(x.columns), weight.shape
        parts = parts if len(parts) <= _MOST_PARTS else [self.together(x.columns)]
        # Cycles for each element of x, as measured with AVX2. Zero times infinity is NaN, so that is not skipped.
        skipping, dense = 0.2 + self._density * (6 + width / 7), 0.3 + width / 14
        skips = (
            parts == [self.recipe.whole(INPUT)]
            and FEWEST_SKIPPED <= depth <= MOST_SKIPPED
            and skipping < dense
        )
        packed = self.recipe.new_constant(np.vstack([weight, np.zeros((1, width))]))
        density = self._density if skips and np.isfinite(weight).all() else 1.0
        return self._rows(
            self._add("product", x.count, width, [*parts, packed], density=density), (1, width), 0
        )

    def sparse(
        self, program: Program, graph: Topology, operands: Mapping[str, Rows], heads: int, width: int
    ) -> Rows:
        """[rows, heads times width]. Each operand has the features of its read."""
        key = (id(graph), program.domain is Domain.SOURCE)
        if key not in self._graphs:
            self._kept.append(graph)
            self._graphs[key] = len(self.recipe.graphs)
            sources, targets = graph.edges()
            sizes = (graph.num_sources, graph.num_targets)
            self.recipe.graphs.append(
                Topology(targets, sources, *sizes[::-1]) if key[1] else Topology(sources, targets, *sizes)
            )
        graph, program = self.recipe.graphs[self._graphs[key]], program.toward_targets
        counts = {
            Domain.SOURCE: graph.num_sources,
            Domain.TARGET: graph.num_targets,
            Domain.EDGE: graph.num_edges,
        }
        inputs = {
            read: self.together(self.repeated(operands[read.name], counts.get(read.domain, 1)).columns)
            for read in program.inputs
        }
        program, slices = renamed(program, inputs)
        fields = {"program": program, "heads": heads, "width": width, "graph": self._graphs[key]}
        out = self._add(
            "sparse", counts[program.domain], heads * (width if program.wide else 1), slices, **fields
        )
        return self._rows(out, (1, -1), 0)

    def repeated(self, x: Rows, count: int, axis: int = 0) -> Rows:
        """`x`, or its single row `count` times."""
        if x.count == count:
            return x
        row = self.together(x.columns)
        if row.value in self.recipe.constants:
            matrix = np.tile(self.recipe.constants[row.value][:, row.start :][:, : row.width], (count, 1))
            return self._rows(self.recipe.new_constant(matrix).value, x.columns.shape, axis)
        return replace(self.select(x, np.zeros(count, np.int64)), axis=axis)

    def select(self, x: Rows, ids: np.ndarray) -> Rows:
        """Row i of the result is row ids[i]."""
        return self._over(x, Topology(ids, np.arange(len(ids)), x.count, len(ids)), "sum")

    def pool(self, x: Rows, groups: np.ndarray, count: int, reduce: str) -> Rows:
        """Reduces row i into row groups[i]; an empty group gives 0. Large groups go piece by piece."""
        order = np.argsort(groups, kind="stable")
        ranks = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        if ranks.max() < _PIECE:
            return self._over(x, Topology(np.arange(x.count), groups, x.count, count), reduce)
        pieces = np.cumsum(ranks % _PIECE == 0) - 1
        partial = self._over(x, Topology(order, pieces, x.count, int(pieces[-1]) + 1), reduce)
        return self.pool(partial, groups[order][ranks % _PIECE == 0], count, reduce)

    def _over(self, x: Rows, graph: Topology, reduce: str) -> Rows:
        out = self.sparse(
            Program("pool", Input("x", Domain.SOURCE), reduce=reduce), graph, {"x": x}, 1, x.columns.size
        )
        return out.reshaped(out.columns.reshape(x.columns.shape), x.axis or 0)

    def finish(self, result: Rows, shape: tuple[int, ...]) -> Recipe:
        if math.prod(shape[: result.axis or 0]) > 1:
            raise Refusal("its rows are not its first dimension")
        last, steps = self.together(result.columns), self.recipe.steps
        if last == self.recipe.whole(last.value) and last.value in (made := [step.out for step in steps]):
            del steps[made.index(last.value) + 1 :]
        if not steps or last != self.recipe.whole(steps[-1].out):
            self._add("join", result.count, last.width, [last])
        self.recipe.output_shape = shape
        return self.recipe.compacted()


def renamed(program: Program, inputs: Mapping[Input, Slice]) -> tuple[Program, tuple[Slice, ...]]:
    """The program with its reads numbered, and their slices. Reads of one slice in one way become one."""
    keys = {read: (inputs[read], read.domain, read.wide) for read in program.inputs}
    numbers = {key: str(at) for at, key in enumerate(dict.fromkeys(keys.values()))}
    names: dict[Expr, Expr] = {read: replace(read, name=numbers[key]) for read, key in keys.items()}
    present = ((name, getattr(program, name)) for name in ("message", "epilogue", "score"))
    parts: dict[str, Any] = {name: rewrite(expr, names.get) for name, expr in present if expr}
    return replace(program, **parts), tuple(each for each, *_ in numbers)
