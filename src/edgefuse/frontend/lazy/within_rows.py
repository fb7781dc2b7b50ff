"""ATen ops that work inside each row of a lazy tensor, on its heads or on its vectors in space.

A rule takes the row set, and then the op's arguments. It rearranges the columns of a `View`, as a plan's rules do.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend import rules
from edgefuse.frontend.lazy.edge_sets import RowSet, blame
from edgefuse.frontend.lazy.operands import operand, result
from edgefuse.frontend.lazy.tensor import Lazy, columns_of, expr_of, is_permuted, readable
from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.ir.expressions import Expr, if_equal
from edgefuse.ir.primitives import Data

_MAX_SIDE = 5  # of the small matrix in a product. Larger ones take more Python than they save
_MAX_TERMS = 4096  # of all the sums in one row's product


class LazyBuilder(Builder):
    def __init__(self, row_set: RowSet) -> None:
        self._row_set = row_set

    def select(self, expr: Expr, columns: np.ndarray) -> Expr:
        return columns_of(self._row_set, expr, columns)

    def view_of(self, tensor: Tensor) -> View:
        return View.of(expr_of(self._row_set, tensor), (1, *tensor.shape[1:]), len(tensor))

    def tensor_of(self, view: View, dtype: torch.dtype = torch.float32) -> Tensor:
        return result(self._row_set, self.value(view), dtype, view.columns.shape[1:])


def _in_stage(row_set: RowSet, dims: Sequence[int], *tensors: Tensor) -> LazyBuilder:
    """Raises NoRule unless a stage can work along these dimensions of the tensors, which are not their rows."""
    rank = tensors[0].dim()
    fits = all(each.dtype == torch.float32 and each.dim() == rank for each in tensors)
    has_rows = all(each.shape[:1] == (row_set.count,) for each in tensors)
    distinct = {dim % rank for dim in dims if -rank < dim < rank and dim}
    if not (row_set.may_stage and row_set.count > 1 and fits and has_rows and 0 < len(distinct) == len(dims)):
        raise NoRule
    row_set.is_staged = True
    return LazyBuilder(row_set)


def _rolled(view: View, shifts: Any, dims: Any) -> View:
    return replace(view, columns=np.roll(view.columns, shifts, dims))


def _roll(row_set: RowSet, tensor: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if len(shifts) != len(dims) or is_permuted(tensor):  # whose order in memory the result may keep
        raise NoRule
    build = _in_stage(row_set, dims, tensor)
    return build.tensor_of(_rolled(build.view_of(tensor), shifts, dims))


def _flip(row_set: RowSet, tensor: Tensor, dims: Sequence[int]) -> Tensor:
    if is_permuted(tensor):
        raise NoRule
    build = _in_stage(row_set, dims, tensor)
    view = build.view_of(tensor)
    return build.tensor_of(replace(view, columns=np.flip(view.columns, tuple(dims))))


def _cross(row_set: RowSet, one: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    build = _in_stage(row_set, [dim], one, other)
    do_broadcast = all(
        1 in sizes or len(set(sizes)) == 1 for sizes in zip(one.shape, other.shape, strict=True)
    )
    if not (do_broadcast and one.shape[dim] == other.shape[dim] == 3):
        raise NoRule
    turned = [_rolled(view, -by, dim) for view in map(build.view_of, (one, other)) for by in (1, 2)]
    return build.tensor_of(build.map(lambda a1, a2, b1, b2: a1 * b2 - a2 * b1, *turned))


def _stored_view(build: LazyBuilder, x: Lazy, name: str) -> View:
    """The winners of a max are found by comparing, and a part that is computed again may round otherwise."""
    if not isinstance(x.cell.current(), Data):
        readable(x, lambda: blame(name))
    return build.view_of(x)


def _extreme(name: str, row_set: RowSet, x: Lazy, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    build = _in_stage(row_set, dims, x)
    return build.tensor_of(rules.RULES[name](build, _stored_view(build, x, name), dims, keepdim))


def largest(x: Lazy, dim: int) -> Tensor:
    """`x.amax(dim, keepdim=True)` up to rounding, and without a gradient."""
    build = _in_stage(x.cell.row_set, [dim], x)
    return build.tensor_of(rules.RULES["amax"](build, build.view_of(x), dim, True))


def first_extreme(how: str, x: Lazy, places: Tensor, dim: int) -> Tensor:
    """The least of the `places` along `dim` at which `x` has a NaN, or else its "max" or "min"."""
    row_set = x.cell.row_set
    build = _in_stage(row_set, [dim], x)
    view = _stored_view(build, x, how)
    numbers = replace(view, expr=operand(row_set, places, tuple(x.shape)))
    candidates = build.map(
        lambda value, best, place: if_equal(value, best, place, if_equal(value, value, math.inf, place)),
        view,
        rules.RULES[f"a{how}"](build, view, dim, True),
        numbers,
    )
    return build.tensor_of(rules.RULES["amin"](build, candidates, dim, True))


def small_product(row_set: RowSet, left: Tensor, right: Tensor) -> Tensor:
    """`bmm` where one of the three matrices is small, as a rotation is. Raises NoRule for any other."""
    least, middle, most = sorted((*left.shape[1:], right.shape[2]))
    if middle > _MAX_SIDE or least * middle * most > _MAX_TERMS:
        raise NoRule
    build = _in_stage(row_set, [1], left, right)
    rows, columns = map(build.view_of, (left, right))
    if left.shape[2] == most > middle:  # a few long dot products
        rows = replace(rows, columns=rows.columns[:, :, None])
        columns = replace(columns, columns=columns.columns.swapaxes(1, 2)[:, None])
        return build.tensor_of(rules.RULES["sum"](build, build.map(operator.mul, rows, columns), [3]))
    terms = (
        build.map(
            operator.mul,
            replace(rows, columns=rows.columns[:, :, at, None]),
            replace(columns, columns=columns.columns[:, None, at]),
        )
        for at in range(left.shape[2])
    )
    return build.tensor_of(functools.reduce(functools.partial(build.map, operator.add), terms))


RULES: dict[str, Callable[..., Tensor]] = {
    "roll": _roll,
    "flip": _flip,
    "linalg_cross": _cross,
    **{name: functools.partial(_extreme, name) for name in ("amax", "amin")},
}
