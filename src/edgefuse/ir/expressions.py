"""Edge expressions: what is computed on each edge, from values on its two ends and on itself.

An expression is *wide* (one value for each feature) or a scalar, which broadcasts over the features.
The width itself is not part of it, so one expression serves every width, and every number of heads:
a task with heads evaluates it for each of them independently.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass


class Domain(enum.Enum):
    """What a tensor has one row for. A SHARED tensor, such as a bias, is a single row."""

    SOURCE = "source"
    TARGET = "target"
    EDGE = "edge"
    SHARED = "shared"

    @property
    def opposite(self) -> Domain:
        return {Domain.SOURCE: Domain.TARGET, Domain.TARGET: Domain.SOURCE}.get(self, self)


class Expr:
    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def wide(self) -> bool:
        return any(operand.wide for operand in self.operands)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return self

    def __add__(self, other: Expr) -> Expr:
        return Apply("add", (self, other))

    def __sub__(self, other: Expr) -> Expr:
        return Apply("sub", (self, other))

    def __mul__(self, other: Expr) -> Expr:
        return Apply("mul", (self, other))

    def __truediv__(self, other: Expr) -> Expr:
        return Apply("div", (self, other))

    def __neg__(self) -> Expr:
        return Apply("neg", (self,))


@dataclass(frozen=True)
class Input(Expr):
    """This edge's row of the tensor called `name`: [rows, heads, width], less the parts that do not apply."""

    name: str
    domain: Domain
    wide: bool = True

    def __str__(self) -> str:
        return f"{self.name}[{self.domain.value}{', :' if self.wide else ''}]"


@dataclass(frozen=True)
class Total(Expr):
    """The reduced messages of one node. Only a program's `finish` may hold it."""

    wide: bool = True

    def __str__(self) -> str:
        return "total"


@dataclass(frozen=True)
class Const(Expr):
    value: float

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Apply(Expr):
    """An elementwise operation. Each back end, and `derivatives`, has a table keyed by `op`."""

    op: str
    arguments: tuple[Expr, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Kept, since every pass looks each subexpression up, and hashing one visits all below it."""
        return hash((self.op, self.arguments))

    @functools.cached_property
    def wide(self) -> bool:
        return any(operand.wide for operand in self.arguments)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Apply(self.op, operands)

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.arguments))})"


@dataclass(frozen=True)
class Round(Expr):
    """The nearest value that `dtype` can hold."""

    operand: Expr
    dtype: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.operand,)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Round(operands[0], self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}({self.operand})"


@dataclass(frozen=True)
class FeatureSum(Expr):
    """The sum of a wide expression over its features: with a product inside, a dot product."""

    operand: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.operand,)

    @property
    def wide(self) -> bool:
        return False

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return FeatureSum(operands[0])

    def __str__(self) -> str:
        return f"feature_sum({self.operand})"


ZERO, ONE = Const(0.0), Const(1.0)


def if_equal(left: Expr, right: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Apply("if_equal", (left, right, then, otherwise))


def if_less(left: Expr, right: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Apply("if_less", (left, right, then, otherwise))


def call(op: str, operand: Expr) -> Expr:
    """One of abs, sqrt, exp, expm1, log, log1p, tanh and sigmoid."""
    return Apply(op, (operand,))


def leaky_relu(operand: Expr, slope: Expr) -> Expr:
    return operand * if_less(ZERO, operand, ONE, slope)


def walk(expr: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, operands before their users."""
    seen: set[Expr] = set()

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            for operand in node.operands:
                yield from visit(operand)
            yield node

    return visit(expr)


def reads(expr: Expr) -> list[Input]:
    return [node for node in walk(expr) if isinstance(node, Input)]


def domains(expr: Expr) -> set[Domain]:
    return {read.domain for read in reads(expr)}


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace each outermost subexpression for which `rule` returns one."""
    return rule(expr) or expr.with_operands(tuple(rewrite(operand, rule) for operand in expr.operands))
