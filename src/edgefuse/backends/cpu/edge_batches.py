"""The scalars of several edges in one vector, so that one exp or one tree of additions serves them all.

They go to the stack, where the loop over those edges finds them. Each lane is computed as it would be alone.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.lowering import Scope, across, concatenated, primitive, scalar_parts, sum_lanes
from edgefuse.ir.cost import instructions
from edgefuse.ir.elementwise import expansion
from edgefuse.ir.expressions import Apply, Domain, Expr, FeatureSum, Round, walk
from edgefuse.ir.program import Program

if TYPE_CHECKING:
    from edgefuse.jit.values import Array, Value

_MIN_COSTLY_INSTRUCTIONS = 5


def _varies(expr: Expr) -> bool:
    return expr.domain not in (Domain.TARGET, Domain.SHARED)


def _is_costly(expr: Expr) -> bool:
    return any(
        (isinstance(node, FeatureSum) or instructions(node) >= _MIN_COSTLY_INSTRUCTIONS) and _varies(node)
        for node in walk(expr)
    )


def costly_scalars(messages: tuple[Expr, ...]) -> list[Expr]:
    """A product at the top is left out, since it fuses with the addition."""
    tops = (m.operands if isinstance(m, Apply) and m.op == "mul" else (m,) for m in messages)
    parts = (part for top in tops for operand in top for part in scalar_parts(operand))
    return list(filter(_is_costly, dict.fromkeys(parts)))


@functools.cache
def gains_by_batching(program: Program) -> bool:
    return program.score is not None or bool(costly_scalars(program.toward_targets.messages))


@dataclass(frozen=True)
class Batch:
    """Lane `edge * step + head` belongs to that edge and head."""

    row: Scope
    edges: list[Scope]
    known: dict[Expr, Value] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return across(self.row.heads).lanes or 1

    def joined(self, values: list[Value]) -> Value:
        return concatenated([value.broadcast(self.step) for value in values])

    def part(self, value: Value, edge: int) -> Value:
        if self.step == 1:
            return value.lane(edge)
        return value.pick([edge * self.step + head for head in range(self.step)])

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def _compute(self, expr: Expr) -> Value:
        if _varies(expr):
            match expr:
                case Apply() if formula := expansion(expr):
                    return self.value(formula)
                case Apply(op):
                    return primitive(op, *map(self.value, expr.operands))
                case Round(operand, dtype):
                    return self.value(operand).rounded(dtype).to(self.row.task.arithmetic)
                case FeatureSum(operand):
                    for part in filter(_is_costly, scalar_parts(operand)):
                        for at, edge in enumerate(self.edges):
                            edge.known[part, None] = self.part(self.value(part), at)
                    totals = [edge.sum_features(operand) for edge in self.edges]
                    return sum_lanes([each for heads in totals for each in (heads * self.step)[: self.step]])
        return self.joined([edge.value(expr, across(self.row.heads)) for edge in self.edges])

    def stacked(self, value: Value) -> Array:
        array = self.row.k.local(self.row.task.arithmetic, value.lanes)
        array.store(value, value.lanes)
        return array
