"""Expressions as vector code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from edgefuse.ir.expressions import Apply, Const, Expr, FeatureSum, Place, Read, Round, places, rewrite
from edgefuse.ir.program import Task
from edgefuse.jit.target import Target

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

# A sum over features adds feature f into lane f % 16 on every CPU, so its bits do not depend on the CPU.
_SUM_LANES = 16
_UNROLLED_SUMS = 8

_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "if_equal": lambda left, right, then, otherwise: left.equals(right).select(then, otherwise),
}


@dataclass(frozen=True)
class Span:
    """One vector of a panel: `count` features from `offset` on, in a register of `lanes`."""

    offset: int
    lanes: int
    count: int


def spans(features: int, lanes: int) -> list[Span]:
    """Native vectors, then the narrowest that holds the rest. One odd-sized vector would spill."""
    whole, rest = divmod(features, lanes)
    tail = [Span(whole * lanes, max(2, 1 << (rest - 1).bit_length()), rest)] if rest else []
    return [Span(index * lanes, lanes, lanes) for index in range(whole)] + tail


def native_lanes(target: Target, arithmetic: str) -> int:
    return target.vector_bytes // (8 if arithmetic == "float64" else 4)


def packed_stride(features: int, lanes: int) -> int:
    """The length of a packed row: whole vectors, so that no load is masked or straddles a cache line."""
    stride = sum(span.lanes for span in spans(features, lanes))
    return stride if stride < lanes else -(-stride // lanes) * lanes


def is_per_source(expr: Expr) -> bool:
    return expr.wide and places(expr) - {Place.SHARED} == {Place.SOURCE}


def split_packed(message: Expr) -> tuple[Expr, dict[Read, Expr]]:
    """`message` reading from packed panels, and what each holds: all that depends on the source alone."""
    panels: dict[Expr, Read] = {}

    def rule(node: Expr) -> Expr | None:
        if is_per_source(node):
            return panels.setdefault(node, Read(f"packed {len(panels)}", Place.SOURCE))
        return node if isinstance(node, FeatureSum) else None  # that needs whole rows, not a panel

    return rewrite(message, rule), {read: expr for expr, read in panels.items()}


@dataclass(frozen=True)
class Operand:
    array: Array
    stride: Value | int
    packed: bool = False


def declare_inputs(k: Builder, task: Task) -> dict[Read, Operand]:
    return {
        read: Operand(
            k.array(f"input {read.name}", dtype), k.integer(f"stride {read.name}") if read.wide else 1
        )
        for read, dtype in zip(task.program.inputs, task.dtypes, strict=True)
    }


@dataclass(frozen=True)
class Scope:
    """One point in the loops: the rows that are known there, and the values already computed."""

    k: Builder
    task: Task
    operands: dict[Read, Operand]
    column: Value | int  # the panel's first feature
    rows: dict[Place, Value] = field(default_factory=dict)
    position: Value | None = None  # of the edge in the layout, by which scalar edge values are ordered
    known: dict[tuple[Expr, Span | None], Value] = field(default_factory=dict)

    def at(self, rows: dict[Place, Value], position: Value | None = None) -> Scope:
        return replace(self, rows=self.rows | rows, position=position, known=dict(self.known))

    def hoist(self, expr: Expr, panel: list[Span]) -> None:
        """Compute here the parts of `expr` that inner loops cannot change."""
        if places(expr) <= {Place.SHARED, *self.rows}:
            for span in panel:
                self.value(expr, span)
        elif not isinstance(expr, FeatureSum):
            for operand in expr.operands:
                self.hoist(operand, panel)

    def address(self, read: Read) -> Array:
        """Where this point's row of a wide input meets the panel."""
        operand = self.operands[read]
        start = operand.array if operand.packed else operand.array + self.column
        return start if read.place is Place.SHARED else start + self.rows[read.place] * operand.stride

    def value(self, expr: Expr, span: Span) -> Value:
        key = (expr, span if expr.wide else None)
        if key not in self.known:
            self.known[key] = self._compute(expr, span)
        return self.known[key]

    def add_to(self, total: Value, expr: Expr, span: Span) -> Value:
        """A product fuses with the addition unless packing could compute it, so packing keeps the bits."""
        if isinstance(expr, Apply) and expr.op == "mul" and not is_per_source(expr):
            return total.plus_product(*(self.value(factor, span) for factor in expr.arguments))
        return total + self.value(expr, span)

    def _compute(self, expr: Expr, span: Span) -> Value:
        arithmetic = self.task.arithmetic
        match expr:
            case Const(number):
                return self.k.constant(number, arithmetic)
            case Read(wide=True):
                count = span.lanes if self.operands[expr].packed else span.count
                return (self.address(expr) + span.offset).load(span.lanes, count).to(arithmetic)
            case Read(place=place):
                row = self.position if place is Place.EDGE else self.rows.get(place)
                return self.operands[expr].array[0 if row is None else row].to(arithmetic)
            case Round(operand, dtype):
                return self.value(operand, span).rounded(dtype).to(arithmetic)
            case FeatureSum(operand):
                return self._sum_features(operand)
            case Apply(op, arguments):
                return _OPS[op](*(self.value(argument, span) for argument in arguments))
        raise TypeError(f"not an expression: {expr!r}")

    def _sum_features(self, expr: Expr) -> Value:
        total = self.k.variable(self.k.constant(0.0, self.task.arithmetic).broadcast(_SUM_LANES))
        scalars = {key: value for key, value in self.known.items() if key[1] is None}

        def add(column: Value | int, count: int) -> None:
            scope = replace(self, column=column, known=dict(scalars))
            total.value = scope.add_to(total.value, expr, Span(0, _SUM_LANES, count)).first_lanes(
                count, total.value
            )

        rest = self.task.width % _SUM_LANES
        whole = self.task.width - rest
        if whole <= _UNROLLED_SUMS * _SUM_LANES:
            for start in range(0, whole, _SUM_LANES):
                add(start, _SUM_LANES)
        else:
            with self.k.loop(0, whole, _SUM_LANES) as column:
                add(column, _SUM_LANES)
        if rest:
            add(whole, rest)
        return total.value.sum_lanes()
