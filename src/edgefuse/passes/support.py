"""Finds the rows outside which a value is zero: its *support*. The gradient of `out[mask]` has the mask's."""

from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.bounds import Bounds, stays_finite
from edgefuse.ir.break_even import MAX_SHARE_OF_ROWS
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Round
from edgefuse.ir.primitives import Columns, Concat, Data, MatMul, Repeat, Scatter, Shuffle

_Indices = frozenset[RowIndex] | None  # that pick all rows which may not be zero; None if any row may


def support(count: int, *values: Expr) -> RowIndex | None:
    """Of these values on `count` rows, taken together. It is None unless leaving out the other rows pays."""
    if not all(value.may_have_zero_rows for value in values):
        return None
    indices = _Search().joint(values)
    if not indices or max(index.count for index in indices) > MAX_SHARE_OF_ROWS * count:
        return None
    rows = subsets.union(subsets.widened(index, MAX_SHARE_OF_ROWS * count) for index in indices)
    return rows if 2 <= rows.count <= MAX_SHARE_OF_ROWS * count else None


class _Search:
    def __init__(self) -> None:
        self._found: dict[Expr, _Indices] = {}
        self._bounds: Bounds = {}

    def joint(self, values: tuple[Expr, ...]) -> _Indices:
        found: frozenset[RowIndex] = frozenset()
        for value in values:
            if (indices := self._of(value)) is None:
                return None
            found |= indices
        return found

    def _of(self, expr: Expr) -> _Indices:
        if expr not in self._found:
            self._found[expr] = None if expr.materialised else self._by_rule(expr)
        return self._found[expr]

    def _by_rule(self, expr: Expr) -> _Indices:
        match expr:
            case Const(0.0):
                return frozenset()
            case Data(values, Domain.SHARED):  # torch's formulas give `where` their zeros as tensors
                return None if values.any() else frozenset()
            case Round() | Repeat() | Columns() | Shuffle() | Concat() | FeatureSum():
                return self.joint(expr.operands)
            case Apply("add" | "sub" | "neg"):
                return self.joint(expr.operands)
            case _ if not expr.may_have_zero_rows:
                return None
            case Scatter(indices=indices):
                return frozenset(indices)
            case Apply("if_less" | "if_equal", operands):
                return self.joint(operands[2:])
            case Apply("mul", (left, right)):
                found = self._times(left, right)
                return self._times(right, left) if found is None else found
            case Apply("div", (left, right)):
                return self._times(left, 1 / right)
            case MatMul((left,), weight):
                return self._times(left, weight)
        return None

    def _times(self, sparse: Expr, factor: Expr) -> _Indices:
        """Zero times a NaN or an infinity is a NaN, which torch would hand on."""
        found = self._of(sparse)
        return found if found is not None and stays_finite(factor, self._bounds) else None
