"""`cat` and `stack` of lazy tensors along the rows.

Parts that apply the same ops to different gathers become one value: `torch.cat([z[a] * z[b], z[a] * z[c]])`, for
positive and negative links, is `z[cat(a, a)] * z[cat(b, c)]`. Any others stay apart, as `row_blocks.py` holds them.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.lazy.batches import leading_dims
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.members import Call
from edgefuse.frontend.lazy.pieces import MAX_PIECES
from edgefuse.frontend.lazy.row_blocks import Block, Blocks, blocks_of
from edgefuse.frontend.lazy.tensor import Lazy, awaits_stage, expr_of, from_expr, is_permuted, spans_cell
from edgefuse.frontend.views import NoRule
from edgefuse.graph import subsets
from edgefuse.graph.content import location
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Round
from edgefuse.ir.primitives import Columns, Concat, Data, KernelResult, MatMul, Repeat, Shuffle
from edgefuse.runtime.torch_state import holds_plain_values

_MAX_PARTS = 8
_ON_EACH_ROW = (Apply, Columns, Concat, Const, FeatureSum, MatMul, Repeat, Round, Shuffle)


def join(row_set: RowSet, parts: Sequence[Any], stack: bool) -> Tensor:
    """Raises NoRule unless they are few and wide, and some have not been computed."""
    first = parts[0]
    fit = all(each.dim() >= 2 and each.shape[not stack :] == first.shape[not stack :] for each in parts)
    if not (fit and 2 <= len(parts) <= _MAX_PARTS and all(map(_is_plain, parts))):
        raise NoRule
    lazy = [each for each in parts if awaits_stage(each)]
    if all(each.cell.is_stored() for each in lazy):
        raise NoRule
    if torch.is_grad_enabled() and not row_set.is_in_forward():  # a real part would have no barrier
        raise NoRule
    width = lazy[0].numel() // lazy[0].cell.row_set.count
    if width <= NARROW:
        raise NoRule
    blocks: list[Block] = []
    count = 0
    for part in parts:
        own = part.cell.row_set if awaits_stage(part) else row_set.with_count(part.numel() // width)
        blocks.append(Block(count, own.with_count(own.count), _value_of(own, part, width)))
        count += own.count
    values = tuple(block.value for block in blocks)
    expr: Expr = KernelResult(Blocks(tuple(blocks)), width, max(value.depth for value in values))
    if len(lazy) == len(parts) <= MAX_PIECES and all(map(spans_cell, lazy)) and row_set.is_in_forward():
        with contextlib.suppress(NoRule):
            expr = _joined(values, {})
    cell = from_expr(row_set.with_count(count), expr, (width,), torch.float32).cell
    return Lazy(cell, (len(parts), *first.shape) if stack else (sum(map(len, parts)), *first.shape[1:]))


def _is_plain(part: Tensor) -> bool:
    """Torch would hand another order in memory on to the result."""
    is_readable = awaits_stage(part) or (holds_plain_values(part) and part.is_cpu)
    return is_readable and part.dtype == torch.float32 and part.numel() > 0 and not is_permuted(part)


def _value_of(row_set: RowSet, part: Tensor, width: int) -> Expr:
    dims = leading_dims(part, row_set.count)
    if row_set.count < 2 or not dims or part.shape[dims:].numel() != width:
        raise NoRule
    try:
        rows = part.view(row_set.count, *part.shape[dims:])
    except RuntimeError:
        raise NoRule from None
    row_set.is_staged = True
    return expr_of(row_set, rows)


def reduce_stack(name: str, call: Call, input: Any, dim: Any, keepdim: Any, *before: Any) -> Tensor | None:
    """That function of torch's over a stack's first dimension, which moves inside the rows. `before` precede `dim`."""
    blocks = blocks_of(input.cell.expr) if awaits_stage(input) else ()
    if not (
        blocks and input.dim() > 2 and type(dim) is int and dim in (0, -input.dim()) and keepdim is False
    ):
        return None
    sizes = {block.row_set.count * block.value.width for block in blocks}
    if not (len(input) == len(blocks) and sizes == {input.shape[1:].numel()} and input.is_contiguous()):
        return None
    parts = input.unbind()
    if not (dim := leading_dims(parts[0], blocks[0].row_set.count)):
        return None
    return call(getattr(torch, name), torch.cat([part.unsqueeze(dim) for part in parts], dim), *before, dim)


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
