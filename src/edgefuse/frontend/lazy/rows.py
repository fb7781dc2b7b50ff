"""Computes only the rows that are read, by pushing a subset of them down to the leaves of a value.

Forward does so for `out[mask]` and `out[:batch_size]`. Backward does so for the rows whose gradient is not zero.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from edgefuse.frontend.lazy import cells
from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.row_blocks import blocks_of
from edgefuse.graph import subsets
from edgefuse.graph.memo import recently_used
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.bounds import stays_finite
from edgefuse.ir.break_even import MAX_SHARE_OF_ROWS
from edgefuse.ir.expressions import Domain, Expr, walk
from edgefuse.ir.primitives import Data, KernelResult, Mask, MatMul, Outer, RowTotal, Scatter
from edgefuse.passes.support import support

_MAX_READS_A_ROW = 1.5  # of a costly value. After that it is stored whole


@dataclass
class _Parts:
    """A value on the last few subsets that were asked for. Backward finds here what forward has stored."""

    values: dict[RowIndex, Expr] = field(default_factory=dict)
    rows: int = 0  # in all subsets so far


def is_few(rows: int, among: int) -> bool:
    return 2 <= rows <= MAX_SHARE_OF_ROWS * among


def restricted(row_set: RowSet, expr: Expr, subset: RowIndex) -> Expr:
    """The value on those rows. A deferred kernel that it reads runs now."""
    with cells.lock:
        restriction = _Restriction(row_set, subset)
        # The last kernel goes first. It stores its input on more rows, in which a residual then finds these.
        if kernels := waiting_kernels(expr):
            restriction.of(max(kernels, key=lambda kernel: kernel.depth))
        return restriction.of(expr)


def waiting_kernels(expr: Expr) -> list[Expr]:
    """Those on the value's own rows, which a total's operands are not."""
    nodes = walk(expr)
    if totals := {each for each in nodes if isinstance(each, RowTotal)}:
        nodes = walk(expr, without=totals)
    return [each for each in nodes if isinstance(each, KernelResult) and not each.materialised]


def computed(row_set: RowSet, expr: Expr, subset: RowIndex, dtype: torch.dtype) -> Tensor:
    """The elements of those rows, which nobody may change."""
    part = restricted(row_set, expr, subset)
    return Cell(row_set.with_count(subset.count), part, part.width, dtype).store()


def gathered(cell: Cell, index: RowIndex) -> Expr:
    """The rows that `index` picks, in any order and perhaps more than once."""
    expr = cell.current()
    if cell.is_stored():
        return _rows_of_leaf(expr, index)
    subset = subsets.union([subsets.widened(index, cell.row_set.count * MAX_SHARE_OF_ROWS)])
    if subset is index:
        return restricted(cell.row_set, expr, subset)
    if subset.count < 2:
        return Data(cell.store(), Domain.SOURCE, index)
    table = computed(cell.row_set, expr, subset, cell.dtype)
    return Data(table, Domain.SOURCE, subsets.places_in(subset, index))


def note_partial_read(expr: Expr | Tensor) -> None:
    if isinstance(expr, Data) and expr.demand is not None:
        expr.demand.is_partial = True


def note_whole_read(*values: Expr) -> None:
    for expr in walk(*values):
        if isinstance(expr, Data):
            expr.demand = None


def spread(part: Expr, subset: RowIndex, rows: int) -> Expr:
    """A value on so many `rows`, which is `part` on the subset and zero elsewhere."""
    return Scatter(subset.count, (part,), (subset,), rows)


def on_support(row_set: RowSet, expr: Expr) -> Expr:
    """An equal value, which asks a deferred kernel for no row in which it is zero anyway."""
    subset = support(row_set.count, expr) if expr.may_have_zero_rows and waiting_kernels(expr) else None
    return expr if subset is None else spread(restricted(row_set, expr, subset), subset, row_set.count)


def total_of(total: RowTotal) -> RowTotal:
    """`total`, less the rows that add nothing to it, and due in the next stage on those that remain."""
    subset = _support_of_terms(total) if any(each.may_have_zero_rows for each in total.operands) else None
    if subset is not None:
        row_set = RowSet.staged(total.count)
        parts = tuple(restricted(row_set, each, subset) for each in total.operands)
        total = replace(total.with_operands(parts), count=subset.count)  # type: ignore[type-var,assignment]
        if isinstance(total, Scatter):
            total = replace(total, indices=tuple(subsets.composed(index, subset) for index in total.indices))
    return cells.deferred(total)


def _support_of_terms(total: RowTotal) -> RowIndex | None:
    if isinstance(total, Outer):
        for sparse, factor in (total.operands, total.operands[::-1]):
            if (subset := support(total.count, sparse)) and stays_finite(factor):
                return subset
        return None
    is_sum = not isinstance(total, Scatter) or total.how == "sum"
    return support(total.count, *total.operands) if is_sum else None


def _rows_of_leaf(leaf: Expr, index: RowIndex) -> Expr:
    note_partial_read(leaf)
    if isinstance(leaf, Mask):
        return Mask(subsets.taken(leaf.up_to(index.needed), index), leaf.positions)
    assert isinstance(leaf, Data)
    if leaf.index is not None:
        return replace(leaf, index=subsets.composed(leaf.index, index))
    if index.is_prefix:
        return Data(leaf.values[: index.count], Domain.EDGE)
    return Data(leaf.values, Domain.SOURCE, index)


class _Restriction:
    def __init__(self, row_set: RowSet, subset: RowIndex) -> None:
        self._row_set = row_set
        self._subset = subset
        self._part_set = row_set.with_count(subset.count)
        self._done: dict[Expr, Expr] = {}
        self._live = {cell.expr: cell for cell in cells.new_cells() if isinstance(cell.expr, Expr)}

    def of(self, expr: Expr) -> Expr:
        if expr.domain is Domain.SHARED:
            return expr
        if expr not in self._done:
            self._done[expr] = self._from_leaf(expr) or self._from_parts(expr)
        return self._done[expr]

    def _from_leaf(self, expr: Expr) -> Expr | None:
        leaf = expr.materialised or expr
        return _rows_of_leaf(leaf, self._subset) if isinstance(leaf, Data | Mask) else None

    def _from_parts(self, expr: Expr) -> Expr:
        subset = self._subset
        parts = expr.parts = expr.parts or _Parts()
        if subset in parts.values:
            return parts.values[subset]
        for larger, part in parts.values.items():
            stored = part.materialised or part
            if isinstance(stored, Data) and subsets.covers(larger, subset):
                return _rows_of_leaf(stored, subsets.places_in(larger, subset))
        parts.rows += subset.count
        is_spent = (
            isinstance(expr, MatMul | KernelResult) and parts.rows > _MAX_READS_A_ROW * self._row_set.count
        )
        part = None if is_spent else self._rebuilt(expr)
        if part is None:
            whole = Cell(RowSet.staged(self._row_set.count), expr, expr.width, getattr(torch, expr.dtype))
            return _rows_of_leaf(Data(whole.store(), Domain.EDGE), subset)
        if (cell := self._live.get(expr)) is not None:  # so that a stage stores what backward will read
            recently_used(
                cell.parts, subset, lambda: Cell(self._part_set, part, cell.width, cell.dtype, is_part=True)
            )
        return recently_used(parts.values, subset, lambda: part)

    def _rebuilt(self, expr: Expr) -> Expr | None:
        """None for a value that can only be computed whole."""
        subset = self._subset
        if blocks := blocks_of(expr):
            return next((block.value for block in blocks if block.place is subset), None)
        if isinstance(expr, KernelResult):
            return Data(expr.call.rows(subset), Domain.EDGE)
        if isinstance(expr, RowTotal):
            return self._scatter(expr) if isinstance(expr, Scatter) and expr.how == "sum" else None
        own = support(self._row_set.count, expr) if isinstance(expr, MatMul) else None
        if own and is_few(own.count, subset.count) and subsets.covers(subset, own):
            product = restricted(self._row_set, expr, own)
            return spread(product, subsets.places_in(subset, own), subset.count)
        return expr.with_operands(tuple([self.of(operand) for operand in expr.operands]))

    def _scatter(self, total: Scatter) -> Expr | None:
        subset = self._subset
        if total.indices == (subset,):
            return total.operands[0]
        if not all(subsets.covers(subset, index) for index in total.indices):
            return None
        places = tuple(subsets.places_in(subset, index) for index in total.indices)
        return replace(total, indices=places, rows=subset.count)
