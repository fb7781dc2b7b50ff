"""`cat` and `stack` along the rows, of lazy tensors that apply the same ops to different gathers.

`torch.cat([z[a] * z[b], z[a] * z[c]])`, for positive and negative links, is `z[cat(a, a)] * z[cat(b, c)]`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.pieces import MAX_PIECES
from edgefuse.frontend.lazy.tensor import Lazy, awaits_stage, from_expr, spans_cell
from edgefuse.frontend.views import NoRule
from edgefuse.graph import subsets
from edgefuse.graph.content import location
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Round
from edgefuse.ir.primitives import Columns, Concat, Data, MatMul, Repeat, Shuffle

_ON_EACH_ROW = (Apply, Columns, Concat, Const, FeatureSum, MatMul, Repeat, Round, Shuffle)


def join(parts: Sequence[Any], stack: bool) -> Tensor:
    """Raises NoRule unless they are wide, and differ only in the rows that they read."""
    if not (2 <= len(parts) <= MAX_PIECES and all(map(_can_join, parts))):
        raise NoRule
    first = parts[0]
    if any(each.shape[not stack :] != first.shape[not stack :] for each in parts):
        raise NoRule
    count = sum(map(len, parts))
    expr = _joined(tuple(each.cell.current() for each in parts), {})
    out = from_expr(first.cell.row_set.with_count(count), expr, first.shape[1:], first.dtype)
    return Lazy(out.cell, (len(parts), *first.shape)) if stack else out


def _can_join(part: Any) -> bool:
    if not (awaits_stage(part) and spans_cell(part) and part.dtype == torch.float32):
        return False
    return part.cell.width > NARROW and part.cell.row_set.is_in_forward()


def _joined(values: tuple[Expr, ...], done: dict[tuple[Expr, ...], Expr]) -> Expr:
    values = tuple([each.materialised or each for each in values])
    if values in done:
        return done[values]
    first = values[0]
    if len({(type(each), each.width, each.dtype, len(each.operands)) for each in values}) > 1:
        raise NoRule
    if isinstance(first, Data):
        return done.setdefault(values, _joined_leaves(values))
    if not isinstance(first, _ON_EACH_ROW):
        raise NoRule
    operands = tuple([_joined(each, done) for each in zip(*(each.operands for each in values), strict=True)])
    joined, *others = {each.with_operands(operands) for each in values}  # equal ops give one object
    if others:
        raise NoRule
    return done.setdefault(values, joined)


def _joined_leaves(leaves: Sequence[Any]) -> Data:
    first = leaves[0]
    if all(each.domain is Domain.SHARED for each in leaves):
        if all(_have_same_bits(each.values, first.values) for each in leaves[1:]):
            return first
    elif all(each.index is not None for each in leaves):
        return _joined_gathers(leaves)
    elif first.width <= NARROW and all(each.domain is Domain.EDGE and each.index is None for each in leaves):
        return Data(torch.cat([each.values for each in leaves]), Domain.EDGE)
    raise NoRule


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) and torch.equal(one.signbit(), other.signbit())


def _joined_gathers(leaves: Sequence[Any]) -> Data:
    """Several tables are joined too, unless that copies more rows than are gathered."""
    tables = {location(each.values): each.values for each in leaves}
    *starts, rows = itertools.accumulate(map(len, tables.values()), initial=0)
    if len(tables) > 1 and rows > sum(each.index.count for each in leaves):
        raise NoRule
    start_of = dict(zip(tables, starts, strict=True))
    entries = [each.index.array.astype(np.int64) + start_of[location(each.values)] for each in leaves]
    table = leaves[0].values if len(tables) == 1 else torch.cat(list(tables.values()))
    return Data(table, Domain.SOURCE, subsets.index_of(np.concatenate(entries)))
