"""The storage of lazy tensors, and the choice of what else a stage computes when one of them is needed.

A cell is *pending* while it holds a value of the IR, and *stored* if that value is a tensor that only we can reach.
It has *escaped* once the program may write to its memory, and from then on it is an ordinary tensor's.

A value has the same bits whether it is stored or computed again, so these choices change only time and memory.
"""

import functools
import itertools
import os
import threading
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory, recycling
from edgefuse.core import decisions, internals
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet
from edgefuse.frontend.lazy.evaluation import evaluate
from edgefuse.graph.content import is_owned
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, walk
from edgefuse.ir.primitives import Data, KernelResult, MatMul, RowTotal, Scatter
from edgefuse.runtime import stages
from edgefuse.runtime.launch import DTYPES

_MIN_TENSORS_TO_STORE = 3  # that a value without a product reads, as the sum of a residual stream comes to
_MAX_HEADS = 16
_MAX_REMEMBERED_FORMS = 4096
_MIN_ROWS_A_MESSAGE_TO_WAIT = 8
_FORWARD = -1

lock = threading.RLock()  # storing a value changes it, so nobody else may be reading it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_serial = itertools.count()
_new_cells: weakref.WeakValueDictionary[int, "Cell"] = weakref.WeakValueDictionary()  # that no stage has met
_totals: weakref.WeakValueDictionary[int, RowTotal] = weakref.WeakValueDictionary()  # that are not stored yet
# The forms of values that a stage passed over, and that the program then used.
_needed_again: set[int] = set()


@dataclass(eq=False)
class Cell:
    """What a tensor and its views share: [rows, width] elements."""

    row_set: RowSet
    expr: Expr | Tensor
    width: int
    dtype: torch.dtype
    made_in: int = field(default_factory=lambda: _autograd_pass())  # forward, or one run of backward
    passed_over_as: int | None = None  # its form, if a stage could have stored it
    first_rows: RowIndex | None = None  # if the program has sliced those off, and may read no others
    is_part: bool = False  # of another cell's rows
    picks: int = 0  # how often the program has taken a few of its rows
    parts: dict[RowIndex, "Cell"] = field(default_factory=dict)  # the same value on subsets of its rows

    def __post_init__(self) -> None:
        self.assign(self.row_set, self.expr)

    def assign(self, row_set: RowSet, expr: Expr | Tensor) -> None:
        self.row_set = row_set
        self.expr = expr
        self.passed_over_as = None
        if self.row_set.may_stage and isinstance(self.expr, Expr) and self.expr.operands:
            _new_cells[next(_serial)] = self

    def current(self) -> Expr:
        """The value, for an op to build on. One that was costly, and is wanted a second time, is stored."""
        if self.passed_over_as is not None and self.made_in == _autograd_pass() and self.dtype in DTYPES:
            self.store()
        assert isinstance(self.expr, Expr)
        self.expr = self.expr.materialised or self.expr
        return self.expr

    def is_stored(self) -> bool:
        data = self.expr.materialised or self.expr if isinstance(self.expr, Expr) else None
        if (
            not isinstance(data, Data)
            or data.index is not None
            or data.domain in (Domain.SOURCE, Domain.TARGET)
        ):
            return False
        values = data.values
        return (
            values.shape == (self.row_set.count, self.width)
            and values.dtype == self.dtype
            and values.is_contiguous()
        )

    def values(self) -> Tensor:
        """A new tensor, while the cell is pending."""
        assert isinstance(self.expr, Expr)
        dtype = self.dtype if self.dtype in DTYPES else torch.float32
        if not self.row_set.stages(self.expr):
            assert isinstance(self.row_set, EdgeSet)
            return evaluate(self.row_set, self.expr, dtype).to(self.dtype)
        if self.dtype in DTYPES:
            return copy_of(self.store())
        return _compute(self.row_set, self.expr, dtype).to(self.dtype)

    def store(self) -> Tensor:
        """The elements, which nobody may change."""
        with lock:
            assert isinstance(self.expr, Expr)
            if not self.is_stored():
                self._remember_if_passed_over()
                if self.row_set.stages(self.expr):
                    values = _compute(self.row_set, self.expr, self.dtype)
                else:
                    with torch.inference_mode(False), torch.no_grad():
                        values = self.values()
                self.expr = _stored(self.expr, values)
            self.passed_over_as = None
            self.parts.clear()
            self.expr = self.expr.materialised or self.expr
            return self.expr.values  # type: ignore[attr-defined]

    def _remember_if_passed_over(self) -> None:
        if self.passed_over_as is not None and self.made_in == _autograd_pass():
            if len(_needed_again) >= _MAX_REMEMBERED_FORMS:
                _needed_again.clear()
            _needed_again.add(self.passed_over_as)

    def escape(self) -> Tensor:
        """The cell's own memory. Values that were built from it go on reading what it held until now."""
        with lock, torch.inference_mode(False), torch.no_grad():  # it may be written to later, in any mode
            if isinstance(self.expr, Tensor):
                return self.expr
            if not (self.row_set.may_stage and self.dtype in DTYPES):
                self.expr = self.values()
                return self.expr
            # A new tensor on the same memory is its only holder, unless some value still reads the stored one.
            self.expr = alias_of(self.store())
            if is_owned(self.expr) or recycling.is_lent(self.expr) or not has_own_storage(self.expr):
                self.expr = copy_of(self.expr)
            return self.expr


def _autograd_pass() -> int:
    return _FORWARD if internals.STAGES.obstacle else internals.current_graph_task_id()


def copy_of(values: Tensor) -> Tensor:
    return memory.result(tuple(values.shape), values.dtype).copy_(values)


def alias_of(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, with neither the history nor a reference to the given one."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def has_own_storage(tensor: Tensor) -> bool:
    """Whether no other tensor or array shares its memory."""
    return _holders(tensor) == _holders_of_new_tensor()


def _holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return internals.storage_use_count(storage._cdata)


@functools.cache
def _holders_of_new_tensor() -> int:
    return _holders(torch.empty(1, device="cpu"))


def deferred(total: RowTotal) -> RowTotal:
    """The next stage on its rows will compute it too, if it is still wanted by then."""
    is_mostly_zero = isinstance(total, Scatter) and total.count * _MIN_ROWS_A_MESSAGE_TO_WAIT <= total.rows
    if not is_mostly_zero:  # of which backward may need only the other rows
        _totals[id(total)] = total
    return total


def new_cells() -> list[Cell]:
    """The pending cells of live tensors that no stage has met."""
    return list(_new_cells.values())


def _stored(expr: Expr, values: Tensor) -> Data:
    if isinstance(expr.materialised, Data) and expr.materialised.values is values:
        return expr.materialised
    is_shared = expr.domain is Domain.SHARED
    data = Data(values, Domain.SHARED if is_shared and isinstance(expr, RowTotal) else Domain.EDGE)
    if _is_waiting(expr) or (expr.operands and not is_shared):  # rows of any number may read a shared one
        _totals.pop(id(expr), None)
        expr.store(data)
    return data


def _is_waiting(expr: Expr) -> bool:
    return expr.is_computed_apart and not expr.materialised


def _compute(row_set: RowSet, root: Expr, dtype: torch.dtype) -> Tensor:
    """`root`, in one stage with the other results that are due on its rows. Those are stored."""
    with lock:
        root = root.materialised or root
        if isinstance(root, KernelResult):
            return root.call.rows(None)
        for total in [expr for expr in walk(*root.operands) if _is_waiting(expr)]:
            if not total.materialised:
                _stored(total, _compute(row_set, total, torch.float32))
        count = root.count if isinstance(root, RowTotal) else row_set.count
        wanted = {root: dtype}
        if root.operands and not stages.is_double(root):
            wanted |= dict.fromkeys(_due_totals(count, root), torch.float32)
            wanted |= _worth_storing(count, wanted)
        with decisions.calling(row_set.caller):
            values, *others = stages.compute(count, list(wanted.items()))
        for expr, each in zip(list(wanted)[1:], others, strict=True):
            _stored(expr, each)
        return values


def _due_totals(count: int, root: Expr) -> list[Expr]:
    """The others over so many rows that wait for nothing. Most share their operands, which are visited once."""
    ready: set[Expr] = set()
    due: list[Expr] = []
    for total in list(_totals.values()):
        if total is not root and total.count == count:
            nodes = walk(*total.operands, without=ready)
            if _is_ready(nodes):
                ready.update(nodes)
                due.append(total)
    return due


def _is_ready(nodes: list[Expr]) -> bool:
    return not any(_is_waiting(expr) or expr.arithmetic == "float64" for expr in nodes)


def _is_score(expr: Expr, nodes: list[Expr]) -> bool:
    """Whether it is a scalar, or one for each head of a dot product among its `nodes`."""
    if not 1 < expr.width <= _MAX_HEADS:
        return expr.width == 1
    return any(type(node) is FeatureSum and node.heads == expr.width for node in nodes)


def _worth_storing(count: int, roots: dict[Expr, torch.dtype]) -> dict[Expr, torch.dtype]:
    """The values of live tensors that share costly work with this stage, if they are likely to be read."""
    in_stage = set(walk(*roots))
    products = {node for node in in_stage if type(node) is MatMul}
    chosen: dict[Expr, torch.dtype] = {}
    now = _autograd_pass()
    for serial, cell in list(_new_cells.items()):
        expr = cell.expr
        if not (isinstance(expr, Expr) and expr.operands and cell.dtype in DTYPES) or isinstance(
            expr, RowTotal
        ):
            del _new_cells[serial]
            continue
        if (
            cell.row_set.count != count
            or cell.made_in != now
            or expr.domain is Domain.SHARED
            or expr in roots
            or not (products or expr in in_stage)
        ):
            continue
        nodes = walk(expr, without=chosen)
        has_product = not products.isdisjoint(nodes)
        if not (has_product or expr in in_stage) or not _is_ready(nodes):
            continue
        del _new_cells[serial]
        leaves = [leaf for node in nodes if isinstance(leaf := node.materialised or node, Data)]
        tensors = sum(leaf.width == expr.width and leaf.domain is Domain.EDGE for leaf in leaves)
        # Backward reads these, and they take no more room than stock gives them: scores, and products on nodes.
        is_on_nodes = cell.is_part or all(leaf.index is None for leaf in leaves)
        is_saved = _is_score(expr, nodes) or (has_product and is_on_nodes)
        if is_saved and now == _FORWARD and expr.depth > 1:
            chosen[expr] = cell.dtype
        elif has_product or tensors >= _MIN_TENSORS_TO_STORE:
            form = hash(tuple((type(node), node.width, getattr(node, "op", "")) for node in nodes))
            if form in _needed_again:
                chosen[expr] = cell.dtype
            else:
                cell.passed_over_as = form
    return chosen
