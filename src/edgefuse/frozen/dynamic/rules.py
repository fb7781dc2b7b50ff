"""Rules for torch's ops that gather, scatter and join rows, where the index or the number of rows is a request's.

They take their arguments as those of `frontend/rules.py` do.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frontend import row_rules
from edgefuse.frontend.rules import COMBINE
from edgefuse.frontend.views import NoRule, View
from edgefuse.frozen.dynamic.builder import DynamicBuilder
from edgefuse.ir.elementwise import clamp
from edgefuse.ir.expressions import ZERO, if_equal

_Tensor = View | np.ndarray


def _shape(x: _Tensor) -> tuple[int, ...]:
    return tuple(map(x.size, range(x.dims))) if isinstance(x, View) else x.shape


def _as_rows(build: DynamicBuilder, x: _Tensor, dim: int) -> View:
    rows = build.with_rows(x, dim)
    if rows.size(dim) != rows.count or rows.axis not in (dim, None):
        raise NoRule("it indexes the features of a tensor by a request's index")
    return rows


def _per_row(vector: View, dims: int, axis: int) -> View:
    """So that it broadcasts over the other dimensions."""
    return vector.reshaped(vector.columns.reshape([1] * dims), axis)


def _index_select(build: DynamicBuilder, x: _Tensor, dim: int, index: _Tensor) -> View:
    """Each column of the index gathers once."""
    if not isinstance(index, View):
        return row_rules.RULES["index_select"](build, x, dim, index)
    dim %= len(_shape(x))
    table = _as_rows(build, x, dim)
    columns = (View(index.expr, np.array([at]), index.count, index.axis and 0) for at in index.columns.flat)
    parts = build.under_one_value([build.select_rows(table, column) for column in columns])
    shape = (*table.columns.shape[:dim], *index.columns.shape, *table.columns.shape[dim + 1 :])
    joined = np.concatenate([part.columns for part in parts], dim).reshape(shape)
    return parts[0].reshaped(joined, dim + (index.axis or 0))


def _index(build: DynamicBuilder, x: _Tensor, indices: list[Any]) -> View:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not any(isinstance(index, View) for _, index in given):
        return row_rules.RULES["index"](build, x, indices)
    if len(given) > 1:
        raise NoRule("only one tensor of indices can be frozen")
    return _index_select(build, x, *given[0])


def _scatter_rows(
    build: DynamicBuilder,
    start: _Tensor,
    dim: int,
    groups: _Tensor,
    x: _Tensor,
    reduce: str,
    with_start: bool,
) -> View:
    if reduce == "prod":
        raise NoRule("only sums, means, maxima and minima can be frozen")
    how = reduce.removeprefix("a")
    count = _shape(start)[dim]
    rows = _as_rows(build, x, dim)
    out = replace(
        build.pool(rows, groups, count, "sum" if how == "mean" else how), axis=dim if count > 1 else None
    )
    is_zero = not isinstance(start, View) and not start.any()
    if with_start and not (is_zero and how in ("sum", "mean")):
        out = build.map(COMBINE.get(how, operator.add), out, start)
    keeps_start = not (how == "sum" and with_start) and not (
        is_zero and (how in ("sum", "mean") or not with_start)
    )
    if how == "mean" or keeps_start:
        edges = build.edges(None, build.index_value(groups), (rows.count, count))
        degrees = _per_row(build.degrees(edges), rows.dims, dim)
    if how == "mean":
        out = build.map(lambda total, degree: total / clamp(degree + float(with_start), 1), out, degrees)
    if keeps_start:
        out = build.map(lambda degree, old, new: if_equal(degree, ZERO, old, new), degrees, start, out)
    return out


def _scatter(
    build: DynamicBuilder,
    start: _Tensor,
    dim: int,
    index: _Tensor,
    x: _Tensor,
    reduce: str = "sum",
    with_start: bool = True,
) -> View:
    dim %= len(_shape(index))
    if _shape(index) != _shape(x):
        raise NoRule("its index must have an entry for each element that it scatters")
    return _scatter_rows(build, start, dim, _as_rows(build, index, dim), x, reduce, with_start)


def _index_add(
    build: DynamicBuilder, start: _Tensor, dim: int, index: _Tensor, x: _Tensor, alpha: float
) -> View:
    dim %= len(_shape(x))
    rows = build.map(operator.mul, _as_rows(build, x, dim), alpha)
    return _scatter_rows(build, start, dim, index, rows, "sum", with_start=True)


def _index_put(
    build: DynamicBuilder, start: _Tensor, indices: list[Any], values: _Tensor, accumulate: bool
) -> View:
    """Of several rows for one place, the last stays."""
    index, *others = indices
    if not isinstance(index, View):
        return row_rules.RULES["index_put"](build, start, indices, values, accumulate)
    if others or index.dims != 1:
        raise NoRule("only an assignment to rows, by one vector of indices or one mask, can be frozen")
    count, *row_shape = _shape(start)
    dims = 1 + len(row_shape)
    zeros = np.broadcast_to(np.float32(0), (count, *row_shape))
    places = build.map(operator.add, build.row_numbers(index.count), 1.0)
    (_, rows), _ = build.aligned([_per_row(places, dims, 0), values], dims)
    rows = build.repeated(replace(rows, columns=np.broadcast_to(rows.columns, (1, *row_shape))), index.count)
    if accumulate:
        return _scatter_rows(build, start, 0, index, rows, "sum", with_start=True)
    last = build.pool(places, index, count, "max")
    own = (_per_row(each, dims, 0) for each in (places, build.select_rows(last, index)))
    kept = build.map(lambda place, winner, value: if_equal(place, winner, value, ZERO), *own, rows)
    written = _scatter_rows(build, zeros, 0, index, kept, "sum", with_start=True)
    return build.map(
        lambda place, old, new: if_equal(place, ZERO, old, new), _per_row(last, dims, 0), start, written
    )


def _cat(build: DynamicBuilder, parts: list[_Tensor], dim: int) -> View:
    """Along the rows, each part is put in its place among zeros, and they are added."""
    parts = [part for part in parts if isinstance(part, View) or part.size]
    dim %= len(_shape(parts[0]))
    sizes = [_shape(part)[dim] for part in parts]
    if len(parts) == 1 or not any(map(build.is_dynamic, sizes)):
        return row_rules.concatenate(build, parts, dim)
    build.define_sum(sizes)
    placed = []
    for at, part in enumerate(parts):
        places = build.row_numbers(sizes[at])
        places = build.map(operator.add, places, build.count(sizes[:at])) if at else places
        placed.append(replace(build.pool(_as_rows(build, part, dim), places, sum(sizes), "sum"), axis=dim))
    return functools.reduce(functools.partial(build.map, operator.add), placed)


def _flip(build: DynamicBuilder, x: View, dims: list[int]) -> View:
    if any(dim % x.dims == x.axis for dim in dims):
        raise NoRule("it reverses the rows")
    return replace(x, columns=np.flip(x.columns, tuple(dims)))


RULES: dict[str, Callable[..., Any]] = {
    "index_select": _index_select,
    "index": _index,
    "embedding": lambda build, weight, index, *_: _index_select(build, weight, 0, index),
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scatter),
    "index_add": _index_add,
    "index_put": _index_put,
    "cat": _cat,
    "flip": _flip,
}
