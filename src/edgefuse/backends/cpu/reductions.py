"""The running state of one row's reduction, held in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.backends.cpu.lowering import Scope, Span, across, declare, for_head
from edgefuse.ir.expressions import Expr, Place, Total
from edgefuse.ir.program import IDENTITY, MASS, PEAK
from edgefuse.jit import functions

if TYPE_CHECKING:
    from edgefuse.jit.builder import Variable
    from edgefuse.jit.values import Value

Panel = dict[Span, "Value"]


class Sum:
    def __init__(self, row: Scope, message: Expr, panel: list[Span]) -> None:
        self._row, self._message = row, message
        self._totals = {span: self._variable(IDENTITY[row.task.program.reduce], span) for span in panel}

    def _variable(self, number: float, span: Span) -> Variable:
        k = self._row.k
        return k.variable(k.constant(number, self._row.task.arithmetic).broadcast(span.lanes))

    def resume(self, partial: Panel) -> None:
        """Go on from what `pause` returned after the tile before."""
        for span, total in self._totals.items():
            total.value = partial[span]

    def include(self, edge: Scope) -> None:
        for span, total in self._totals.items():
            total.value = edge.add_to(total.value, self._message, span)

    def pause(self) -> Panel:
        return {span: total.value for span, total in self._totals.items()}

    def finish(self, index: str) -> Panel:
        program, totals = self._row.task.program, self.pause()
        if program.finish is None:
            return totals
        known: dict[tuple[Expr, Span | None], Value] = {
            (Total(program.wide), span if program.wide else None): totals[span] for span in totals
        }
        scope = replace(self._row, known={**self._row.known, **known})
        return {span: scope.value(program.finish, span) for span in totals}

    def _has_edges(self, index: str) -> Value:
        pointers, target = self._row.k.array("whole rows", index), self._row.rows[Place.TARGET]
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
            (
                variable,
                declare(row.k, task, read.name, task.arithmetic, False).at(
                    row.rows[Place.TARGET], self._heads
                ),
            )
            for variable, read in ((self._peak, PEAK), (self._mass, MASS))
        ]

    def resume(self, partial: Panel) -> None:
        super().resume(partial)
        for variable, home in self._homes:
            variable.value = home.load(self._heads.lanes, self._heads.count)

    def include(self, edge: Scope) -> None:
        assert edge.task.program.score is not None
        score, peak = edge.value(edge.task.program.score, self._heads), self._peak.value
        rises, smaller = score > peak, functions.exp(-abs(score - peak))
        shrink, weight = rises.select(smaller, 1.0), rises.select(smaller.like(1.0), smaller)
        self._peak.value = rises.select(score, peak)
        self._mass.value = weight.plus_product(self._mass.value, shrink)
        for span, total in self._totals.items():
            kept = total.value * for_head(shrink, span)
            total.value = kept.plus_product(for_head(weight, span), edge.value(self._message, span))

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
