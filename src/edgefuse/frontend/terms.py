"""What a lazy tensor stands for: a row of `size` values on each edge.

Rows are flat, so a reshape changes nothing. Terms are immutable and hold no autograd history.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.ir.expressions import Domain

NARROW = 8  # a row this short is as cheap to store as the edge's own indices and weight, give or take
FEW = 4  # rows or columns of a matrix, for which a product with it is written out term by term


@dataclass(frozen=True, eq=False)
class Term:
    size: int
    operands: tuple[Term, ...] = ()
    dtype: torch.dtype | None = None  # to round to, where it is the result of a whole torch op
    settled: list[Leaf] = field(default_factory=list, init=False)  # its values, once they had to be stored
    count: int = field(default=1, init=False)  # of terms in its tree
    depth: int = field(default=1, init=False)  # of its tree, once lowered

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", 1 + sum(operand.count for operand in self.operands))
        own_depth = len(self.operands) if isinstance(self, Cat) else 1  # see `overlaid`
        object.__setattr__(self, "depth", own_depth + max((each.depth for each in self.operands), default=0))

    def __add__(self, other: Term | float) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self if other == 1 else apply("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaf(Term):
    """A real [rows, size] tensor; one row if it is shared."""

    domain: Domain
    tensor: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask(Term):
    """A 0 or 1 in each column, stored on the edges as bits."""

    words: Tensor  # [edges, words]
    positions: np.ndarray  # of each column's bit in a row of words


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Term):
    value: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Term):
    """An elementwise op of the IR on operands of this size, or "copy"."""

    op: str


class Repeat(Term):
    """Each value of the operand several times running: [heads, 1] broadcast to [heads, width]."""


class Sum(Term):
    """The sums of equal runs of the operand: [heads, width] to [heads]."""


class Cat(Term):
    """The operands end to end."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Project(Term):
    """The operand times a matrix. A sum over edges can take the product afterwards, on the nodes."""

    matrix: Tensor
    cause: str


def leaf(domain: Domain, tensor: Tensor) -> Leaf:
    return Leaf(tensor.shape[1], domain=domain, tensor=tensor)


def current(term: Term) -> Term:
    return term.settled[0] if term.settled else term


def apply(op: str, *operands: Term | float) -> Term:
    size = next(operand.size for operand in operands if isinstance(operand, Term))
    terms = tuple(each if isinstance(each, Term) else Number(size, value=float(each)) for each in operands)
    return Map(size, terms, op=op)


def typed(term: Term, dtype: torch.dtype) -> Term:
    """`term` as a tensor of `dtype` would hold it. A bool is 0 or 1."""
    if dtype == torch.bool or dtype == term.dtype or (isinstance(term, Leaf) and term.tensor.dtype == dtype):
        return term
    if term.dtype is None and isinstance(term, Map | Sum):
        return replace(term, dtype=dtype)
    if isinstance(term, Leaf) and term.domain is not Domain.EDGE:
        return leaf(term.domain, term.tensor.to(dtype))
    return Map(term.size, (term,), dtype, op="copy")


def cat(parts: Sequence[Term]) -> Term:
    return parts[0] if len(parts) == 1 else Cat(sum(part.size for part in parts), tuple(parts))


def times(term: Term, matrix: Tensor, cause: str) -> Term:
    if matrix.shape[1] <= FEW:
        return cat(
            [Sum(1, (term * leaf(Domain.SHARED, column[None].contiguous()),)) for column in matrix.t()]
        )
    return Project(matrix.shape[1], (term,), matrix=matrix, cause=cause)


def take(term: Term, columns: np.ndarray) -> Term:
    """The given columns, in that order: how every view and broadcast reaches the leaves."""
    term, size = current(term), len(columns)
    if size == term.size and (columns == np.arange(size)).all():
        return term
    if isinstance(term, Number):
        return replace(term, size=size)
    run = int(np.argmax(columns != columns[0])) or size
    if run > 1 and size % run == 0 and (columns.reshape(-1, run) == columns[::run, None]).all():
        return Repeat(size, (take(term, columns[::run]),))
    if isinstance(term, Leaf):
        if (np.diff(columns) == 1).all():
            return replace(term, size=size, tensor=term.tensor[:, columns[0] : columns[-1] + 1])
        return replace(term, size=size, tensor=_columns_of(term.tensor, columns))
    if isinstance(term, Mask):
        return replace(term, size=size, positions=term.positions[columns])
    if isinstance(term, Map):
        return replace(term, size=size, operands=tuple(take(operand, columns) for operand in term.operands))
    if isinstance(term, Project):
        return times(term.operands[0], _columns_of(term.matrix, columns), term.cause)
    if isinstance(term, Cat):
        return _take_from_parts(term, columns)
    (operand,) = term.operands
    if isinstance(term, Repeat):
        return take(operand, columns // (term.size // operand.size))
    run = operand.size // term.size
    return Sum(size, (take(operand, (columns[:, None] * run + np.arange(run)).ravel()),), term.dtype)


def _columns_of(matrix: Tensor, columns: np.ndarray) -> Tensor:
    return matrix.index_select(1, torch.from_numpy(columns).to(matrix.device, non_blocking=True))


def _take_from_parts(whole: Term, columns: np.ndarray) -> Term:
    starts = np.cumsum([0] + [part.size for part in whole.operands])
    owners = np.searchsorted(starts, columns, "right") - 1
    if (np.diff(owners) < 0).any():
        return take(overlaid(whole), columns)
    return cat(
        [take(whole.operands[part], columns[owners == part] - starts[part]) for part in np.unique(owners)]
    )


def overlaid(whole: Term) -> Term:
    """A concatenation as an elementwise term: every part at full size, and a mask that picks one."""
    columns, start, result = np.arange(whole.size), 0, None
    mask = leaf(Domain.SHARED, torch.from_numpy(columns.astype(np.float32))[None])
    for part in whole.operands:
        spread = take(part, (columns - start) % part.size)
        result = spread if result is None else apply("if_less", mask, start, result, spread)
        start += part.size
    assert result is not None
    return result
