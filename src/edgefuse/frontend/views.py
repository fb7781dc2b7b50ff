"""How the front end holds a tensor, and the builder through which its rules add to the graph.

A tensor is a *view*: a value of the IR, and the column of that value at each of the tensor's positions. So reshapes,
slices, broadcasts and concatenations only rearrange an array of numbers, until something needs the elements.
"""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from edgefuse.ir.expressions import Expr, Operand
from edgefuse.ir.primitives import concat


class NoRule(Exception):
    """No rule turns this call into IR. A lazy tensor then materialises, and `freeze` fails with this text."""


@dataclass(frozen=True)
class View:
    """A tensor with `count` rows along `axis`. `columns` has its shape, but 1 there. One row needs no axis."""

    expr: Expr
    columns: np.ndarray
    count: int = 1
    axis: int | None = None

    @classmethod
    def of(cls, expr: Expr, shape: Sequence[int], count: int, axis: int | None = 0) -> Self:
        """All columns of `expr`, in order."""
        return cls(expr, np.arange(expr.width).reshape(shape), count, None if count == 1 else axis)

    @property
    def dims(self) -> int:
        return self.columns.ndim

    def size(self, dim: int) -> int:
        return self.count if dim == self.axis else self.columns.shape[dim]

    def reshaped(self, columns: np.ndarray, axis: int = 0) -> Self:
        return replace(self, columns=columns, axis=None if self.count == 1 else axis)

    def expanded(self, dims: int) -> Self:
        """With leading dimensions of size 1, as broadcasting adds them."""
        added = dims - self.dims
        return self.reshaped(
            self.columns.reshape((1,) * added + self.columns.shape), (self.axis or 0) + added
        )


# What a rule may get for a tensor. An array is a plan's constant.
Argument = View | np.ndarray | float


class Builder(abc.ABC):
    """Only a plan knows its constants and its sizes, so only its builder has all of these methods."""

    @abc.abstractmethod
    def select(self, expr: Expr, columns: np.ndarray) -> Expr:
        """The value that holds these columns of `expr`, side by side."""

    def made(self, expr: Expr) -> Expr:
        """Is told of each value that a rule makes."""
        return expr

    def value(self, x: View) -> Expr:
        return self.made(self.select(x.expr, x.columns.ravel()))

    def under_one_value(self, views: Sequence[View]) -> list[View]:
        """The same tensors as views of a single value, so that their columns can be mixed."""
        whole = concat(view.expr for view in views)
        starts = np.cumsum([0, *(view.expr.width for view in views)])
        return [
            replace(view, expr=whole, columns=view.columns + at)
            for view, at in zip(views, starts, strict=False)
        ]

    def map(self, formula: Callable[..., Expr | None], *operands: Argument) -> View:
        """Elementwise, with broadcasting. `formula` gets a value for each tensor, and numbers as they are."""
        tensors = [each for each in operands if isinstance(each, View | np.ndarray)]
        views, lead = self.aligned(
            tensors, max(each.dims if isinstance(each, View) else each.ndim for each in tensors)
        )
        shape = np.broadcast_shapes(*(each.columns.shape for each in views))
        values = (self.value(replace(each, columns=np.broadcast_to(each.columns, shape))) for each in views)
        arguments: list[Operand] = [
            next(values) if isinstance(each, View | np.ndarray) else each for each in operands
        ]
        result = formula(*arguments)
        if result is None:
            raise NoRule("this variant of the op is not covered")
        columns = (
            np.arange(math.prod(shape)).reshape(shape) if result.width > 1 else np.zeros(shape, np.int64)
        )
        return View(self.made(result), columns, lead.count, lead.axis)

    def aligned(self, operands: Sequence[View | np.ndarray], dims: int) -> tuple[list[View], View]:
        """Each with `dims` dimensions, and one that has their rows. The others have those, or a single row."""
        lead = max(
            (each.expanded(dims) for each in operands if isinstance(each, View)), key=lambda each: each.count
        )
        views = []
        for each in operands:
            if not isinstance(each, View):
                each = self.constant(each.reshape((1,) * (dims - each.ndim) + each.shape), lead.axis)
            views.append(each := each.expanded(dims))
            is_one_row = each.count == 1 and (lead.axis is None or each.columns.shape[lead.axis] == 1)
            if not is_one_row and (each.count, each.axis) != (lead.count, lead.axis):
                raise NoRule("it mixes the rows of one tensor with the features of another")
        return views, lead

    def repeated(self, x: View, count: int, axis: int = 0) -> View:
        """`x`, or its single row `count` times."""
        return x if x.count == count else replace(self.select_rows(x, np.zeros(count, np.int64)), axis=axis)

    def constant(self, array: np.ndarray, axis: int | None) -> View:
        """With its rows along `axis`, if they differ."""
        raise NoRule

    def product(self, x: View, weight: np.ndarray) -> View:
        """[rows, depth] times a constant [depth, width]."""
        raise NoRule

    def select_rows(self, x: View, ids: np.ndarray) -> View:
        """Row i of the result is row ids[i]."""
        raise NoRule

    def pool(self, x: View, groups: np.ndarray, count: int, reduce: str) -> View:
        """Reduces row i into row groups[i], of `count` rows. An empty group gives 0."""
        raise NoRule
