"""Fuses a scatter with the gathers and elementwise ops before it, so that a dynamic plan stores nothing on edges."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgefuse.frozen.steps import row_count
from edgefuse.ir.expressions import Apply, Domain, Expr, FeatureSum, Rows
from edgefuse.ir.primitives import Columns, Reduce, Repeat
from edgefuse.ir.program import Fused
from edgefuse.passes.regions import Region

_MAX_TREE_SIZE = 80


@dataclass(frozen=True)
class Gathered:
    table: Expr
    index: Expr


def gathered_rows(value: Expr, gathers: Mapping[Expr, Gathered]) -> Gathered | None:
    if isinstance(value, Columns) and (whole := gathers.get(value.operand)):
        return Gathered(Columns(whole.table, value.start, value.width), whole.index)
    return gathers.get(value)


class _Message(Region):
    """Rows that are gathered along the scatter's own index are the targets'. The first other index is the sources'."""

    def __init__(self, root: Reduce, targets: Expr, count: int, gathers: Mapping[Expr, Gathered]) -> None:
        self._targets = targets
        self._count = count
        self._gathers = gathers
        self._domains: dict[Expr, Domain] = {}
        self.sources: Gathered | None = None
        super().__init__(root)

    def _is_inside(self, expr: Expr) -> bool:
        return isinstance(expr, Repeat) or expr.domain == self._targets.domain

    def operand(self, expr: Expr) -> Expr:
        gather = gathered_rows(expr, self._gathers)
        if gather is None:
            domain = Domain.EDGE if expr.domain == self._targets.domain else Domain.SHARED
        elif gather.index is self._targets and row_count(gather.table) == self._count:
            domain = Domain.TARGET
        else:
            self.sources = self.sources or gather
            is_source = (
                gather.index is self.sources.index and gather.table.domain == self.sources.table.domain
            )
            domain = Domain.SOURCE if is_source else Domain.EDGE
        value = gather.table if gather and domain is not Domain.EDGE else expr
        self._domains[value] = domain
        return super().operand(value)

    def _domain_of(self, expr: Expr) -> Domain:
        return self._domains[expr]


def _tree_size(value: Expr, rows: Domain | Rows, budget: int) -> int:
    """Of the elementwise ops on these rows that give it. Counting stops once it is over the budget."""
    size = 1
    for operand in (
        value.operands if isinstance(value, Apply | Repeat | FeatureSum) and value.domain == rows else ()
    ):
        size += _tree_size(operand, rows, budget - size) if size <= budget else 0
    return size


def fused_message(
    message: Expr, reduce: str, targets: Expr, count: int, gathers: Mapping[Expr, Gathered]
) -> tuple[Fused, Gathered] | None:
    """The kernel that reduces it, and a gather that tells its sources. None if it gathers from none."""
    if row_count(targets) == 1 or _tree_size(message, targets.domain, _MAX_TREE_SIZE) > _MAX_TREE_SIZE:
        return None
    region = _Message(Reduce(message, reduce, name="messages"), targets, count, gathers)
    kernel = region.kernel()
    return (kernel, region.sources) if region.sources and kernel.width == message.width else None
