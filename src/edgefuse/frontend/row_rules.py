"""Rules for torch's ops that join, pick and scatter. They take their arguments as those of `rules.py` do."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frontend.rules import COMBINE, require_constant
from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.ir.expressions import ZERO, if_equal


def _join_rows(build: Builder, parts: list[Any], dim: int) -> View:
    """Each part is put in its place among zeros, and they are added."""
    sizes = [part.size(dim) if isinstance(part, View) else part.shape[dim] for part in parts]
    placed: list[Any] = []
    for part, size, end in zip(parts, sizes, np.cumsum(sizes), strict=True):
        if not isinstance(part, View):
            margins = [(end - size, sum(sizes) - end) if at == dim else (0, 0) for at in range(part.ndim)]
            placed += [np.pad(part, margins)] if part.any() else []
        elif part.count == size and part.axis in (None, dim):
            placed.insert(
                0, replace(build.pool(part, np.arange(end - size, end), sum(sizes), "sum"), axis=dim)
            )
        else:
            raise NoRule("it joins the rows of one tensor to the features of another")
    return functools.reduce(functools.partial(build.map, operator.add), placed)


def concatenate(build: Builder, parts: list[Any], dim: int, stack: bool = False) -> View:
    parts = [part for part in parts if isinstance(part, View) or part.size]
    live = [part for part in parts if isinstance(part, View)]
    dims = live[0].dims
    dim %= dims + stack
    pads_one_row = dim == 0 < dims - 1 and len(live) == 1 < len(parts) and live[0].size(0) == live[0].count
    if not stack and (pads_one_row or any(part.axis == dim for part in live)):
        return _join_rows(build, parts, dim)
    aligned, lead = build.aligned(parts, dims)
    axis = lead.axis or 0
    views = build.under_one_value([build.repeated(part, lead.count, axis) for part in aligned])
    columns = (np.stack if stack else np.concatenate)([view.columns for view in views], dim)
    return replace(lead, expr=views[0].expr).reshaped(columns, axis + (stack and dim <= axis))


def _index_select(build: Builder, x: View, dim: int, index: Any) -> View:
    require_constant(index)
    dim %= x.dims
    index = index.reshape(-1)
    return (
        build.select_rows(x, index % x.count)
        if dim == x.axis
        else replace(x, columns=x.columns.take(index, dim))
    )


def _index(build: Builder, x: View, indices: list[Any]) -> View:
    require_constant(*indices)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].ndim != 1:
        raise NoRule("only one vector of indices, or one mask, can be frozen")
    dim, index = given[0]
    return _index_select(build, x, dim, np.flatnonzero(index) if index.dtype == bool else index)


def _scatter(
    build: Builder, start: Any, dim: int, index: Any, x: Any, reduce: str = "sum", with_start: bool = True
) -> View:
    require_constant(index)
    if not index.size:
        return start
    dim %= index.ndim
    groups = np.moveaxis(index, dim, 0).reshape(index.shape[dim], -1)
    if (
        not isinstance(x, View)
        or dim != (x.axis if x.count > 1 else 0)
        or len(groups) != x.count
        or reduce == "prod"
    ):
        raise NoRule("only sums, means, maxima and minima of all rows can be frozen")
    if (groups != groups[:, :1]).any() or groups.shape[1] != x.columns.size:
        raise NoRule("its index differs between the features of a row")
    count = start.size(dim) if isinstance(start, View) else start.shape[dim]
    how = reduce.removeprefix("a")
    sizes = np.bincount(groups[:, 0], minlength=count).reshape(-1, *[1] * (x.dims - dim - 1))
    out = build.pool(x, groups[:, 0], count, "sum" if how == "mean" else how)
    is_zero = not isinstance(start, View) and not start.any()
    if with_start and not (is_zero and how in ("sum", "mean")):
        out = build.map(COMBINE.get(how, operator.add), out, start)
    if how == "mean":
        out = build.map(operator.truediv, out, np.maximum(sizes + with_start, 1))
    keeps_start = not sizes.all() and not (is_zero and (how == "sum" or not with_start))
    return (
        build.map(lambda size, old, new: if_equal(size, ZERO, old, new), sizes, start, out)
        if keeps_start
        else out
    )


def _index_add(build: Builder, start: Any, dim: int, index: Any, x: Any, alpha: float) -> View:
    require_constant(index)
    if not index.size:
        return start
    if not isinstance(x, View):
        raise NoRule("the rows that it adds must depend on x")
    shape = [x.size(at) for at in range(x.dims)]
    spread = np.broadcast_to(index.reshape(-1, *[1] * (len(shape) - dim % len(shape) - 1)), shape)
    return _scatter(build, start, dim, spread, x if alpha == 1 else build.map(operator.mul, x, alpha))


def _index_put(build: Builder, start: Any, indices: list[Any], values: Any, accumulate: bool) -> View:
    require_constant(*indices)
    index = indices[0]
    live = isinstance(start, View)
    if index is not None and not (index.any() if index.dtype == bool else index.size):
        return start
    if len(indices) > 1 or index.ndim > 1 or accumulate or (live and start.axis != 0):
        raise NoRule("only an assignment to rows, by one vector of indices or one mask, can be frozen")
    count, *features = (start.count, *start.columns.shape[1:]) if live else start.shape
    rows = np.flatnonzero(index) if index.dtype == bool else index.reshape(-1) % count
    picks = np.full(count, -1)
    picks[rows] = np.arange(len(rows))
    if isinstance(values, View):
        values = values.expanded(1 + len(features))
        if values.axis not in (0, None) or values.columns.shape[0] > 1:
            raise NoRule("it assigns features to rows")
        values = values if values.count == 1 else build.select_rows(values, picks.clip(0))
    elif values.ndim > len(features):
        values = values[picks.clip(0, len(values) - 1)]
    is_kept = (picks < 0).reshape(-1, *[1] * len(features))
    kept = build.constant(is_kept.astype(np.float32), 0)
    return build.map(lambda keep, old, new: if_equal(keep, ZERO, new, old), kept, start, values)


def _segment_reduce(
    build: Builder,
    x: View,
    reduce: str,
    lengths: Any,
    _: Any,
    offsets: Any,
    axis: int,
    __: bool,
    initial: Any,
) -> View:
    require_constant(lengths, offsets)
    sizes = np.diff(offsets) if lengths is None else lengths
    if axis or sizes.ndim != 1 or sizes.sum() != x.count or reduce == "prod" or initial:
        raise NoRule("only sums, means, maxima and minima of all rows can be frozen")
    shape = (x.count, *x.columns.shape[1:])
    groups = np.repeat(np.arange(len(sizes)), sizes).reshape(-1, *[1] * (len(shape) - 1))
    empty = {"mean": np.nan, "max": -np.inf, "min": np.inf}.get(reduce, 0) if initial is None else 0
    start = np.full((len(sizes), *shape[1:]), empty, np.float32)
    return _scatter(
        build, start, 0, np.broadcast_to(groups, shape), x, reduce, initial == 0 and reduce != "mean"
    )


def _repeat(build: Builder, x: View, times: list[int]) -> View:
    x = x.expanded(len(times))
    if x.axis is not None and times[x.axis] > 1:
        x = build.select_rows(x, np.tile(np.arange(x.count), times[x.axis]))
    return replace(
        x, columns=np.tile(x.columns, [1 if dim == x.axis else count for dim, count in enumerate(times)])
    )


RULES: dict[str, Callable[..., Any]] = {
    "cat": concatenate,
    "stack": functools.partial(concatenate, stack=True),
    "index_select": _index_select,
    "index": _index,
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scatter),
    "index_add": _index_add,
    "index_put": _index_put,
    "segment_reduce": _segment_reduce,
    "repeat": _repeat,
}
