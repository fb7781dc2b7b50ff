"""Products of each row with a matrix that was gathered for it, as in `bmm(x_j[:, None], weight[edge_type])`.

They run as products by type, on the table itself. The gradient of the gathered matrices is an outer product on each
row. That is deferred, and the gather's backward sums it straight into the table's gradient. So no row gets a matrix.
"""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import typed_products
from edgefuse.core import internals
from edgefuse.core.errors import CompileError
from edgefuse.frontend.lazy import barriers
from edgefuse.frontend.lazy.edge_sets import RowSet, blame
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.operands import stored_matrix
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, is_deferred
from edgefuse.frontend.views import NoRule
from edgefuse.graph import subsets
from edgefuse.graph.relations import Pairs, Relations, Sizes, TypedEdges
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Apply, Domain, Expr
from edgefuse.ir.primitives import Data, KernelResult
from edgefuse.runtime import typed_matmul

_MIN_ELEMENTS = 64  # in a matrix. Smaller ones cost less to copy than their rows do to sort
_BACKWARD_NODE = "BmmBackward0"
_IS_TRANSPOSED = "edgefuse: its gathered matrices are transposed"  # a key in that node's metadata

_sorted_rows: weakref.WeakKeyDictionary[RowIndex, dict[int, Pairs]] = weakref.WeakKeyDictionary()


class _Product(NamedTuple):
    row_set: RowSet
    is_transposed: bool


_products_in_call: ContextVar[list[_Product] | None] = ContextVar("edgefuse products", default=None)


def _pairs(index: RowIndex, types: int) -> Pairs:
    """The rows, sorted by the matrix that each picks."""
    known = _sorted_rows.setdefault(index, {})
    if types not in known:
        rows = np.arange(index.count, dtype=np.int32)
        known[types] = Relations(
            TypedEdges(rows, rows, index.array), Sizes(len(rows), len(rows), types)
        ).pairs
    return known[types]


def _is_gathered(matrices: object) -> bool:
    """Whether it is a lazy [rows, depth, width] tensor that only picks whole matrices, or their transposes."""
    if not (isinstance(matrices, Lazy) and is_deferred(matrices) and matrices.dim() == 3):
        return False
    cell = matrices.cell
    is_pick = isinstance(cell.expr, Data) and cell.expr.index is not None and cell.expr.dtype == "float32"
    count, depth, width = matrices.shape
    is_whole = (count, depth * width, matrices.stride(0)) == (cell.row_set.count, cell.width, cell.width)
    is_dense = matrices.stride()[1:] in ((width, 1), (1, depth)) and not matrices.storage_offset()
    return is_pick and is_whole and is_dense and min(depth, width) > 1 and cell.width >= _MIN_ELEMENTS


def product(left: Tensor, right: Tensor) -> Tensor:
    """The `bmm` of rows and gathered matrices, or of such matrices and columns. Raises NoRule for any other."""
    if left.shape[1] == 1 and _is_gathered(right):
        matrices = right
        out = _multiplied(left.squeeze(1), right)
    elif right.shape[2] == 1 and _is_gathered(left):
        matrices = left
        out = _multiplied(right.squeeze(2), left.mT)
    else:
        raise NoRule
    if (made := _products_in_call.get()) is not None:
        made.append(_Product(out.cell.row_set, matrices.stride(2) > 1))
    return out.view(len(out), left.shape[1], right.shape[2])


def _multiplied(rows: Tensor, matrices: Any) -> Lazy:
    gather = matrices.cell.expr
    table = gather.values.contiguous()
    if typed_matmul.obstacle(table):
        raise NoRule
    is_on_same_rows = isinstance(rows, Lazy) and is_deferred(rows) and rows.cell.row_set.count == len(rows)
    row_set = (rows if is_on_same_rows else matrices).cell.row_set  # type: ignore[union-attr]
    weight = table.as_strided((len(table), *matrices.shape[1:]), matrices.stride()).unsqueeze(1)
    try:
        pairs = _pairs(gather.index, len(table))
        out = typed_products.multiply(pairs, stored_matrix(row_set, rows, read_at_once=True), weight)
    except CompileError:
        raise NoRule from None
    if out.shape[1] > NARROW:
        row_set.note_materialised(blame("a product with gathered weights"), out.shape[1])
    return from_expr(row_set, Data(out, Domain.EDGE), out.shape[1:], out.dtype)


def deferring_gradients(call: Callable[[], Any], operands: list[Tensor]) -> Any:
    """Makes a call that may come to `product`. Its backward gets a lazy gradient, and so comes to `outer_products`."""
    earlier = {each.grad_fn for each in operands}
    made: list[_Product] = []
    token = _products_in_call.set(made)
    try:
        out = call()
    finally:
        _products_in_call.reset(token)
    nodes = [out.grad_fn] if made else []
    while nodes:
        node = nodes.pop()
        if node is None or node in earlier:
            continue
        earlier.add(node)
        nodes += [parent for parent, _ in node.next_functions]
        if node.name() == _BACKWARD_NODE:
            node.metadata[_IS_TRANSPOSED] = made[0].is_transposed
            node.register_prehook(functools.partial(_lazy_gradients, made[0].row_set))
    return out


def _lazy_gradients(row_set: RowSet, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
    (gradient,) = gradients
    has_rows = gradient is not None and len(gradient) == row_set.count
    return (barriers.lazy_gradient(row_set, gradient) if has_rows else gradient,)


@dataclass(frozen=True)
class _OuterProducts:
    """What a `KernelResult` computes its rows from, if the program reads the gathered matrices' gradient after all."""

    left: Tensor
    right: Tensor

    def values(self) -> list[Expr]:
        return [Data(self.left, Domain.EDGE), Data(self.right, Domain.EDGE)]

    def rows(self, subset: RowIndex | None) -> Tensor:
        left, right = (
            each if subset is None else subsets.taken(each, subset) for each in (self.left, self.right)
        )
        return (left[:, :, None] * right[:, None]).flatten(1)


def outer_products(row_set: RowSet, left: Tensor, right: Tensor) -> Tensor:
    """`left[i, :, None] * right[i]` for each i. Raises NoRule unless that is the gradient of gathered matrices."""
    node: Any = internals.current_autograd_node()
    if node is None or _IS_TRANSPOSED not in node.metadata or not row_set.may_stage:
        raise NoRule
    is_transposed = node.metadata[_IS_TRANSPOSED]
    factors = [stored_matrix(row_set, each) for each in ((right, left) if is_transposed else (left, right))]
    shape = [each.shape[1] for each in factors]
    value = KernelResult(_OuterProducts(*factors), shape[0] * shape[1], 0)
    out = from_expr(row_set.with_count(row_set.count), value, shape, torch.float32)
    return out.mT if is_transposed else out


def has_outer_products(expr: Expr) -> bool:
    """Whether it is a sum, of which they are a term."""
    if isinstance(expr, Apply) and expr.op == "add" and expr.rounded_to is None:
        return any(map(has_outer_products, expr.operands))
    return isinstance(expr, KernelResult) and isinstance(expr.call, _OuterProducts)


def summed(products: KernelResult, index: RowIndex, rows: int) -> Expr | None:
    """The sum of the outer products in each of so many rows, or None if its kernel does not compile."""
    try:
        total = typed_products.weight_gradient(
            _pairs(index, rows), products.call.left, products.call.right, 1
        )
    except CompileError:
        return None
    return Data(total.view(rows, -1), Domain.EDGE)
