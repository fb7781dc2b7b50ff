"""The running state of one row's reduction, held in registers."""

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

_SHRINK, _WEIGHT = (Input(name, Domain.EDGE, wide=False) for name in ("softmax shrink", "softmax weight"))


class Sum:
    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        self._row, self._message = row, message
        self._totals = {span: self._variable(IDENTITY[row.task.program.reduce], span) for span in panel}
        program = row.task.program
        self._also = [
            (home, expr, span, self._variable(0.0, span))
            for home, expr in zip(program.side_outputs, program.also, strict=False)
            for span in (panel if home.wide else [across(row.heads)])
        ]

    def _variable(self, number: float, span: Span) -> Variable:
        k = self._row.k
        return k.variable(k.constant(number, self._row.task.arithmetic).broadcast(span.lanes))

    def resume(self, partial: Panel) -> None:
        """Go on from what `pause` returned after the tile before."""
        for span, total in self._totals.items():
            total.value = partial[span]

    def prepare(self, batch: Batch) -> dict[Expr, Value]:
        """The scalars that `include` will need for the edges of `batch`."""
        return {
            expr: batch.value(expr) for expr in costly_scalars((self._message, *self._row.task.program.also))
        }

    def include(self, edge: Scope) -> None:
        for span, total in self._totals.items():
            total.value = edge.add_to(total.value, self._message, span)
        for _, expr, span, total in self._also:
            total.value = edge.add_to(total.value, expr, span)

    def pause(self) -> Panel:
        return {span: total.value for span, total in self._totals.items()}

    def finish(self, index: str) -> Panel:
        program, totals = self._row.task.program, self.pause()
        for home, _, span, total in self._also:
            self._row.address(home, span).store(total.value, span.count)
        if program.epilogue is None:
            return totals
        known: dict[tuple[Expr, Span | None], Value] = {
            (Total(program.wide), span if program.wide else None): totals[span] for span in totals
        }
        scope = replace(self._row, known={**self._row.known, **known})
        return {span: scope.value(program.epilogue, span) for span in totals}

    def _has_edges(self, index: str) -> Value:
        pointers, target = self._row.k.array("whole rows", index), self._row.rows[Domain.TARGET]
        return pointers[target] < pointers[target + 1]


class Extreme(Sum):
    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        super().__init__(row, message, panel)
        # The CPU's max skips NaN, and its NaN-aware form is slow. A sum of magnitudes tells of one.
        self._magnitudes = {span: self._variable(0.0, span) for span in panel}

    def resume(self, partial: Panel) -> None:
        super().resume(partial)
        for span, magnitude in self._magnitudes.items():
            magnitude.value = abs(partial[span])

    def include(self, edge: Scope) -> None:
        for span, total in self._totals.items():
            value, best = edge.value(self._message, span).broadcast(span.lanes), total.value
            total.value = (value > best if edge.task.program.reduce == "max" else value < best).select(
                value, best
            )
            self._magnitudes[span].value = self._magnitudes[span].value + abs(value)

    def pause(self) -> Panel:
        return {
            span: self._magnitudes[span].value.is_nan().select(total.like(float("nan")), total)
            for span, total in super().pause().items()
        }

    def finish(self, index: str) -> Panel:
        has_edges = self._has_edges(index)
        return {span: has_edges.select(total, 0.0) for span, total in self.pause().items()}


class Softmax(Sum):
    """One pass: when a larger score arrives, all that was summed so far shrinks to match it."""

    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        super().__init__(row, message, panel)
        task, self._heads = row.task, across(row.heads)
        # The lowest finite number, since a score of -inf less a peak of -inf would be NaN.
        self._peak = self._variable(float(np.finfo(task.arithmetic).min), self._heads)
        self._mass = self._variable(0.0, self._heads)
        self._homes = [
            (self._peak, row.address(PEAK, self._heads)),
            (self._mass, row.address(MASS, self._heads)),
        ]
        assert task.program.score is not None
        self._score = task.program.score

    def resume(self, partial: Panel) -> None:
        super().resume(partial)
        for variable, home in self._homes:
            variable.value = home.load(self._heads.lanes, self._heads.count)

    def _rise(self, score: Value) -> Value:
        """Takes in one edge's score, and returns the peak before it."""
        peak = self._peak.value
        self._peak.value = (score > peak).select(score, peak)
        return peak

    @staticmethod
    def _factors(score: Value, peak: Value) -> dict[Expr, Value]:
        rises, smaller = score > peak, functions.exp(-abs(score - peak))
        return {_SHRINK: rises.select(smaller, 1.0), _WEIGHT: rises.select(smaller.like(1.0), smaller)}

    def prepare(self, batch: Batch) -> dict[Expr, Value]:
        scores = batch.value(self._score)
        peaks = [self._rise(batch.part(scores, edge)) for edge in range(len(batch.edges))]
        return super().prepare(batch) | self._factors(scores, batch.joined(peaks))

    def include(self, edge: Scope) -> None:
        if _WEIGHT not in edge.stacked:
            score = edge.value(self._score, self._heads)
            edge.known.update(
                {(name, None): value for name, value in self._factors(score, self._rise(score)).items()}
            )
        shrink, weight = (edge.value(name, self._heads) for name in (_SHRINK, _WEIGHT))
        self._mass.value = weight.plus_product(self._mass.value, shrink)
        for span, total in self._totals.items():
            kept = total.value * edge.spread(_SHRINK, span)
            total.value = kept.plus_product(edge.spread(_WEIGHT, span), edge.value(self._message, span))

    def pause(self) -> Panel:
        for variable, home in self._homes:
            home.store(variable.value, self._heads.count)
        return super().pause()

    def finish(self, index: str) -> Panel:
        peak = self._peak.value
        mass = self._mass.value + (peak - peak)  # an infinite score makes the row NaN, as in torch
        self._mass.value = mass = self._has_edges(index).select(mass, 1.0)
        return {span: total / for_head(mass, span) for span, total in self.pause().items()}


def start(row: Scope, message: Expr, panel: list[Span]) -> Sum:
    program = row.task.program
    kind = Softmax if program.score is not None else Sum if program.reduce == "sum" else Extreme
    return kind(row, message, panel)
