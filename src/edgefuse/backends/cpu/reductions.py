"""Emits one row's reduction for `walk_edges`: a sum, a max or min, or an online softmax. Its state is in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.backends.cpu.edge_batches import Batch, costly_scalars
from edgefuse.backends.cpu.lowering import Scope, Span, across, for_head
from edgefuse.ir.expressions import Domain, Expr, Input, Total
from edgefuse.ir.program import IDENTITY, MASS, PEAK
from edgefuse.jit import functions

if TYPE_CHECKING:
    from edgefuse.jit.builder import Variable
    from edgefuse.jit.values import Value

Panel = dict[Span, "Value"]

_RESCALE = Input("softmax shrink", Domain.EDGE, wide=False)  # the factor for what was summed so far
_WEIGHT = Input("softmax weight", Domain.EDGE, wide=False)  # the factor for this edge's message


class Sum:
    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        program = row.task.program
        self._row = row
        self._message = message
        self._totals = {span: self._variable(IDENTITY[program.reduce], span) for span in panel}
        self._side_sums = [
            (output, expr, span, self._variable(0.0, span))
            for output, expr in zip(program.side_outputs, program.also, strict=False)
            for span in (panel if output.wide else [across(row.heads)])
        ]

    def _variable(self, number: float, span: Span) -> Variable:
        k = self._row.k
        return k.variable(k.constant(number, self._row.task.arithmetic).broadcast(span.lanes))

    def resume(self, partial: Panel) -> None:
        """Starts from what `partial` returned after the tile before."""
        for span, total in self._totals.items():
            total.value = partial[span]

    def prepare(self, batch: Batch) -> dict[Expr, Value]:
        """The scalars that `include` will need for the edges of `batch`."""
        expressions = (self._message, *self._row.task.program.also)
        return {expr: batch.value(expr) for expr in costly_scalars(expressions)}

    def include(self, edge: Scope) -> None:
        for span, total in self._totals.items():
            total.value = edge.add_to(total.value, self._message, span)
        for _, expr, span, total in self._side_sums:
            total.value = edge.add_to(total.value, expr, span)

    def partial(self) -> Panel:
        return {span: total.value for span, total in self._totals.items()}

    def result(self, index: str) -> Panel:
        """The finished row, after the epilogue. It also stores the side outputs."""
        program = self._row.task.program
        totals = self.partial()
        for output, _, span, total in self._side_sums:
            self._row.address(output, span).store(total.value, span.count)
        if program.epilogue is None:
            return totals
        known: dict[tuple[Expr, Span | None], Value] = {
            (Total(program.wide), span if program.wide else None): totals[span] for span in totals
        }
        scope = replace(self._row, known={**self._row.known, **known})
        return {span: scope.value(program.epilogue, span) for span in totals}

    def _has_edges(self, index: str) -> Value:
        pointers = self._row.k.array("whole rows", index)
        target = self._row.rows[Domain.TARGET]
        return pointers[target] < pointers[target + 1]


class Extreme(Sum):
    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        super().__init__(row, message, panel)
        # The CPU's max skips NaN, and its NaN-aware form is slow. A sum of magnitudes is NaN if any value was.
        self._magnitudes = {span: self._variable(0.0, span) for span in panel}

    def resume(self, partial: Panel) -> None:
        super().resume(partial)
        for span, magnitude in self._magnitudes.items():
            magnitude.value = abs(partial[span])

    def include(self, edge: Scope) -> None:
        for span, total in self._totals.items():
            value = edge.value(self._message, span).broadcast(span.lanes)
            best = total.value
            is_better = value > best if edge.task.program.reduce == "max" else value < best
            total.value = is_better.select(value, best)
            self._magnitudes[span].value = self._magnitudes[span].value + abs(value)

    def partial(self) -> Panel:
        return {
            span: self._magnitudes[span].value.is_nan().select(total.like(float("nan")), total)
            for span, total in super().partial().items()
        }

    def result(self, index: str) -> Panel:
        has_edges = self._has_edges(index)
        return {span: has_edges.select(total, 0.0) for span, total in self.partial().items()}


class Softmax(Sum):
    """Online softmax: when a larger score arrives, all that was summed so far is rescaled to the new maximum."""

    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        super().__init__(row, message, panel)
        task = row.task
        self._heads = across(row.heads)
        # The lowest finite number, since a score of -inf less a maximum of -inf would be NaN.
        self._maximum = self._variable(float(np.finfo(task.arithmetic).min), self._heads)
        self._denominator = self._variable(0.0, self._heads)
        self._saved = {
            self._maximum: row.address(PEAK, self._heads),
            self._denominator: row.address(MASS, self._heads),
        }
        assert task.program.score is not None
        self._score = task.program.score

    def resume(self, partial: Panel) -> None:
        super().resume(partial)
        for variable, output in self._saved.items():
            variable.value = output.load(self._heads.lanes, self._heads.count)

    def _update_maximum(self, score: Value) -> Value:
        """Takes in one edge's score, and returns the maximum before it."""
        maximum = self._maximum.value
        self._maximum.value = (score > maximum).select(score, maximum)
        return maximum

    @staticmethod
    def _factors(score: Value, maximum: Value) -> dict[Expr, Value]:
        rises = score > maximum
        smaller = functions.exp(-abs(score - maximum))
        return {_RESCALE: rises.select(smaller, 1.0), _WEIGHT: rises.select(smaller.like(1.0), smaller)}

    def prepare(self, batch: Batch) -> dict[Expr, Value]:
        scores = batch.value(self._score)
        maxima = [self._update_maximum(batch.part(scores, edge)) for edge in range(len(batch.edges))]
        return super().prepare(batch) | self._factors(scores, batch.joined(maxima))

    def include(self, edge: Scope) -> None:
        if _WEIGHT not in edge.stacked:
            score = edge.value(self._score, self._heads)
            factors = self._factors(score, self._update_maximum(score))
            edge.known.update({(name, None): value for name, value in factors.items()})
        rescale, weight = (edge.value(name, self._heads) for name in (_RESCALE, _WEIGHT))
        self._denominator.value = weight.plus_product(self._denominator.value, rescale)
        for span, total in self._totals.items():
            kept = total.value * edge.spread(_RESCALE, span)
            total.value = kept.plus_product(edge.spread(_WEIGHT, span), edge.value(self._message, span))

    def partial(self) -> Panel:
        for variable, output in self._saved.items():
            output.store(variable.value, self._heads.count)
        return super().partial()

    def result(self, index: str) -> Panel:
        maximum = self._maximum.value
        # An infinite score makes the row NaN, as in torch.
        denominator = self._denominator.value + (maximum - maximum)
        self._denominator.value = denominator = self._has_edges(index).select(denominator, 1.0)
        return {span: total / for_head(denominator, span) for span, total in self.partial().items()}


def start(row: Scope, message: Expr, panel: list[Span]) -> Sum:
    program = row.task.program
    if program.score is not None:
        return Softmax(row, message, panel)
    return Sum(row, message, panel) if program.reduce == "sum" else Extreme(row, message, panel)
