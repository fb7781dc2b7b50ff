"""Torch's ops that join, pick and scatter, in terms of a draft. They take their arguments as those of `rules` do."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frozen.capture.rules import COMBINE, require_constant, size_along
from edgefuse.frozen.draft import Draft, Refusal, Rows
from edgefuse.ir.expressions import ZERO, if_equal


def _join_rows(draft: Draft, parts: list[Any], dim: int) -> Rows:
    """Each part is put in its place among zeros, and they are added."""
    sizes = [size_along(part, dim) if isinstance(part, Rows) else part.shape[dim] for part in parts]
    placed: list[Any] = []
    for part, size, end in zip(parts, sizes, np.cumsum(sizes), strict=True):
        if not isinstance(part, Rows):
            margins = [(end - size, sum(sizes) - end) if at == dim else (0, 0) for at in range(part.ndim)]
            placed += [np.pad(part, margins)] if part.any() else []
        elif part.count == size and part.axis in (None, dim):
            placed.insert(
                0, replace(draft.pool(part, np.arange(end - size, end), sum(sizes), "sum"), axis=dim)
            )
        else:
            raise Refusal("it joins the rows of one tensor to the features of another")
    return functools.reduce(functools.partial(draft.map, operator.add), placed)


def concatenate(draft: Draft, parts: list[Any], dim: int, stack: bool = False) -> Rows:
    parts = [part for part in parts if isinstance(part, Rows) or part.size]
    live = [part for part in parts if isinstance(part, Rows)]
    dims = live[0].columns.ndim
    dim %= dims + stack
    pads_one_row = (
        dim == 0 < dims - 1 and len(live) == 1 < len(parts) and size_along(live[0], 0) == live[0].count
    )
    if not stack and (pads_one_row or any(part.axis == dim for part in live)):
        return _join_rows(draft, parts, dim)
    aligned, lead = draft.aligned(parts, dims)
    columns = [draft.repeated(part, lead.count, lead.axis or 0).columns for part in aligned]
    return lead.reshaped(
        (np.stack if stack else np.concatenate)(columns, dim),
        (lead.axis or 0) + (stack and dim <= (lead.axis or 0)),
    )


def _index_select(draft: Draft, x: Rows, dim: int, index: Any) -> Rows:
    require_constant(index)
    dim, index = dim % x.columns.ndim, index.reshape(-1)
    return (
        draft.select(x, index % x.count) if dim == x.axis else replace(x, columns=x.columns.take(index, dim))
    )


def _index(draft: Draft, x: Rows, indices: list[Any]) -> Rows:
    require_constant(*indices)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].ndim != 1:
        raise Refusal("only one vector of indices, or one mask, can be frozen")
    dim, index = given[0]
    return _index_select(draft, x, dim, np.flatnonzero(index) if index.dtype == bool else index)


def _scatter(
    draft: Draft, start: Any, dim: int, index: Any, x: Any, reduce: str = "sum", with_start: bool = True
) -> Rows:
    require_constant(index)
    if not index.size:
        return start
    dim %= index.ndim
    groups = np.moveaxis(index, dim, 0).reshape(index.shape[dim], -1)
    if (
        not isinstance(x, Rows)
        or dim != (x.axis if x.count > 1 else 0)
        or len(groups) != x.count
        or reduce == "prod"
    ):
        raise Refusal("only sums, means, maxima and minima of all rows can be frozen")
    if (groups != groups[:, :1]).any() or groups.shape[1] != x.columns.size:
        raise Refusal("its index differs between the features of a row")
    count, how = (
        size_along(start, dim) if isinstance(start, Rows) else start.shape[dim],
        reduce.removeprefix("a"),
    )
    sizes = np.bincount(groups[:, 0], minlength=count).reshape(-1, *[1] * (x.columns.ndim - dim - 1))
    out = draft.pool(x, groups[:, 0], count, "sum" if how == "mean" else how)
    is_zero = not isinstance(start, Rows) and not start.any()
    if with_start and not (is_zero and how in ("sum", "mean")):
        out = draft.map(COMBINE.get(how, operator.add), out, start)
    if how == "mean":
        out = draft.map(operator.truediv, out, np.maximum(sizes + with_start, 1))
    keeps_start = not sizes.all() and not (is_zero and (how == "sum" or not with_start))
    return (
        draft.map(lambda size, old, new: if_equal(size, ZERO, old, new), sizes, start, out)
        if keeps_start
        else out
    )


def _index_add(draft: Draft, start: Any, dim: int, index: Any, x: Any, alpha: float) -> Rows:
    require_constant(index)
    if not index.size:
        return start
    if not isinstance(x, Rows):
        raise Refusal("the rows that it adds must depend on x")
    shape = [size_along(x, at) for at in range(x.columns.ndim)]
    spread = np.broadcast_to(index.reshape(-1, *[1] * (len(shape) - dim % len(shape) - 1)), shape)
    return _scatter(draft, start, dim, spread, x if alpha == 1 else draft.map(operator.mul, x, alpha))


def _index_put(draft: Draft, start: Any, indices: list[Any], values: Any, accumulate: bool) -> Rows:
    require_constant(*indices)
    index, live = indices[0], isinstance(start, Rows)
    if index is not None and not (index.any() if index.dtype == bool else index.size):
        return start
    if len(indices) > 1 or index.ndim > 1 or accumulate or (live and start.axis != 0):
        raise Refusal("only an assignment to rows, by one vector of indices or one mask, can be frozen")
    count, *features = (start.count, *start.columns.shape[1:]) if live else start.shape
    rows = np.flatnonzero(index) if index.dtype == bool else index.reshape(-1) % count
    picks = np.full(count, -1)
    picks[rows] = np.arange(len(rows))
    if isinstance(values, Rows):
        values = values.expanded(1 + len(features))
        if values.axis not in (0, None) or values.columns.shape[0] > 1:
            raise Refusal("it assigns features to rows")
        values = values if values.count == 1 else draft.select(values, picks.clip(0))
    elif values.ndim > len(features):
        values = values[picks.clip(0, len(values) - 1)]
    is_kept = (picks < 0).reshape(-1, *[1] * len(features))
    kept = draft.constant(is_kept.astype(np.float32), 0)
    return draft.map(lambda keep, old, new: if_equal(keep, ZERO, new, old), kept, start, values)


def _segment_reduce(
    draft: Draft, x: Rows, reduce: str, lengths: Any, _: Any, offsets: Any, axis: int, __: bool, initial: Any
) -> Rows:
    require_constant(lengths, offsets)
    sizes = np.diff(offsets) if lengths is None else lengths
    if axis or sizes.ndim != 1 or sizes.sum() != x.count or reduce == "prod" or initial:
        raise Refusal("only sums, means, maxima and minima of all rows can be frozen")
    shape = (x.count, *x.columns.shape[1:])
    groups = np.repeat(np.arange(len(sizes)), sizes).reshape(-1, *[1] * (len(shape) - 1))
    empty = {"mean": np.nan, "max": -np.inf, "min": np.inf}.get(reduce, 0) if initial is None else 0
    start = np.full((len(sizes), *shape[1:]), empty, np.float32)
    return _scatter(
        draft, start, 0, np.broadcast_to(groups, shape), x, reduce, initial == 0 and reduce != "mean"
    )


def _repeat(draft: Draft, x: Rows, times: list[int]) -> Rows:
    x = x.expanded(len(times))
    if x.axis is not None and times[x.axis] > 1:
        x = draft.select(x, np.tile(np.arange(x.count), times[x.axis]))
    return replace(
        x, columns=np.tile(x.columns, [1 if dim == x.axis else count for dim, count in enumerate(times)])
    )


OPS: dict[str, Callable[..., Any]] = {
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
