"""The values of the IR. The front end, the ops and `freeze` build them; the passes and back ends read them.

A value is a matrix. Its *domain* says what it has a row for, its *width* is the length of a row, and its *dtype* is
the type of its elements. Gathers are implicit: an op on a source's row and a target's row has a row for each edge.

This module has the values that may stand inside a kernel, and `primitives.py` has the rest.

Values are hash-consed. Building an equal one twice gives the same object, so they compare by identity.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from edgefuse.core import process

ANY_WIDTH = 0  # of a value whose width is not known until the tensors are


class Domain(enum.Enum):
    """What a value has one row for, on one graph. A SHARED value, such as a bias, is a single row."""

    SOURCE = "source"
    TARGET = "target"
    EDGE = "edge"
    SHARED = "shared"

    __hash__ = object.__hash__  # Enum's own is a Python function

    @property
    def opposite(self) -> Domain:
        return {Domain.SOURCE: Domain.TARGET, Domain.TARGET: Domain.SOURCE}.get(self, self)


@dataclass(frozen=True)
class Rows:
    """A domain of known size. A plan spans several graphs, so its values have these. A single row broadcasts."""

    count: int


class Origin(NamedTuple):
    """The torch call that a value came from, for messages and listings."""

    op: str
    module: str = ""


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


class _HashConsed(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        expr = super().__call__(*args, **kwargs)
        if (key := expr._key()) is None:
            return expr
        with process.lock:
            return _interned.setdefault(key, expr)


class Expr(metaclass=_HashConsed):
    __match_args__: ClassVar[tuple[str, ...]]
    is_computed_apart: ClassVar[bool] = False  # from the values that use it, which then read it from memory

    domain: Domain | Rows
    width: int
    dtype: str
    wide: bool  # whether it has a feature dimension; a scalar has none, and broadcasts over the features
    operands: tuple[Expr, ...]

    # Half precision is computed in float32, and a result is rounded to a narrower type only where that is asked for.
    arithmetic: str
    rounded_to: str | None = None

    tree_size: int = 1  # with shared operands counted at each use
    depth: int = 1
    origin: Origin | None = None
    materialised: Expr | None = None  # its elements, once a lazy tensor has had to store them
    parts: Any = None  # the same value on subsets of its rows, which `frontend/lazy/rows.py` keeps
    may_have_zero_rows: bool = False  # whether it follows from a scatter into more rows than it has messages

    def _key(self) -> Hashable:
        return (type(self), *[getattr(self, name) for name in self.__match_args__])

    def _make_leaf(self, dtype: str) -> None:
        self.operands = ()
        self.dtype = dtype
        self.arithmetic = "float64" if dtype == "float64" else "float32"

    def _infer(self, operands: tuple[Expr, ...], width: int, wide: bool) -> None:
        """Sets all that follows from the operands."""
        self.operands = operands
        self.width = width
        self.wide = wide
        self.domain = Domain.SHARED
        self.arithmetic = "float64" if self.rounded_to == "float64" else "float32"
        for operand in operands:
            self.domain = _joined(self.domain, operand.domain)
            self.tree_size += operand.tree_size
            self.depth = max(self.depth, operand.depth + 1)
            self.may_have_zero_rows |= operand.may_have_zero_rows
            if operand.arithmetic == "float64":
                self.arithmetic = "float64"
        self.dtype = self.rounded_to or self.arithmetic

    def store(self, values: Expr) -> None:
        """From now on it is read from `values`. It lets go of its operands, so that their memory can be freed."""
        with process.lock:
            _interned.pop(self._key(), None)
        self.materialised = values
        self.operands = ()
        self.parts = None
        for name in self.__match_args__:
            if isinstance(getattr(self, name), Expr | tuple):
                setattr(self, name, ())

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """The same op on other operands."""
        if operands == self.operands:
            return self
        rebuilt = self._rebuilt(operands)
        rebuilt.origin = rebuilt.origin or self.origin
        return rebuilt

    def _rebuilt(self, operands: tuple[Expr, ...]) -> Self:
        change = {"operands": operands} if "operands" in self.__match_args__ else {"operand": operands[0]}
        return replace(self, **change)  # type: ignore[type-var]

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return self if other == 1 else apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expr | float


def _joined(one: Domain | Rows, other: Domain | Rows) -> Domain | Rows:
    if one is other or other is Domain.SHARED:
        return one
    if one is Domain.SHARED:
        return other
    if isinstance(one, Rows) and isinstance(other, Rows):
        return one if one.count >= other.count else other
    return Domain.EDGE


# The text of the classes below is part of every stored tuning key, so it must not change.


@dataclass(eq=False)
class Input(Expr):
    """The tensor called `name`. It is [rows, heads, width], less the dimensions that do not apply."""

    name: str
    domain: Domain
    wide: bool = True
    width: int = ANY_WIDTH
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._make_leaf(self.dtype)
        self.width = self.width if self.wide else 1

    def __str__(self) -> str:
        return f"{self.name}[{self.domain.value}{', :' if self.wide else ''}]"


@dataclass(eq=False)
class Total(Expr):
    """The reduced messages of one node, as a kernel's epilogue sees them."""

    wide: bool = True

    def __post_init__(self) -> None:
        self._infer((), ANY_WIDTH if self.wide else 1, self.wide)

    def __str__(self) -> str:
        return "total"


@dataclass(eq=False)
class Const(Expr):
    value: float

    def __post_init__(self) -> None:
        self._infer((), 1, wide=False)

    def _key(self) -> Hashable:
        return repr(self.value)  # which tells -0.0 from 0.0, and finds a NaN again

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(eq=False)
class Apply(Expr):
    """An op of the table in `elementwise.py`. Its operands are equally wide, or scalars."""

    op: str
    operands: tuple[Expr, ...]
    rounded_to: str | None = None

    def __post_init__(self) -> None:
        widest = next((operand for operand in self.operands if operand.wide), self.operands[0])
        self._infer(self.operands, widest.width, widest.wide)

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.operands))})"


@dataclass(eq=False)
class Round(Expr):
    """The nearest value that `dtype` can hold."""

    operand: Expr
    dtype: str

    def __post_init__(self) -> None:
        self.rounded_to = self.dtype
        self._infer((self.operand,), self.operand.width, self.operand.wide)

    def __str__(self) -> str:
        return f"{self.dtype}({self.operand})"


@dataclass(eq=False)
class FeatureSum(Expr):
    """The sum of a row's features, or of each of its `heads`. With a product inside, it is a dot product."""

    operand: Expr
    heads: int = 1
    rounded_to: str | None = None

    def __post_init__(self) -> None:
        self._infer((self.operand,), self.heads, self.heads > 1)

    def __str__(self) -> str:
        return f"feature_sum({self.operand})"


ZERO = Const(0.0)
ONE = Const(1.0)


def apply(op: str, *operands: Operand) -> Expr:
    return Apply(op, tuple([each if isinstance(each, Expr) else Const(float(each)) for each in operands]))


def if_equal(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Expr:
    return apply("if_equal", left, right, then, otherwise)


def if_less(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Expr:
    return apply("if_less", left, right, then, otherwise)


def walk(*roots: Expr, without: Container[Expr] = ()) -> list[Expr]:
    """Each distinct value once, operands before their users. It does not enter those in `without`."""
    found: dict[Expr, None] = {}
    path: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]  # recursion would fail on a deep model
    while path:
        for expr in path[-1][1]:
            if expr in found or expr in without:
                continue
            if expr.operands:
                path.append((expr, iter(expr.operands)))
                break
            found[expr] = None
        else:
            found[path.pop()[0]] = None
    return list(found)[:-1]


def inputs_of(*roots: Expr) -> list[Input]:
    return [expr for expr in walk(*roots) if isinstance(expr, Input)]


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replaces each outermost value for which `rule` returns one."""
    return rule(expr) or expr.with_operands(tuple(rewrite(operand, rule) for operand in expr.operands))
