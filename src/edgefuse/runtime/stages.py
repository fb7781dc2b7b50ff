"""Computes several values on one set of rows as one stage. A structure that was seen before is not scheduled again."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import bit_masks, stage_reference
from edgefuse.backends.cpu import memory, products, recycling
from edgefuse.backends.cpu.stage_runner import StageRunner, panels_for, segments_for
from edgefuse.core import settings, watch
from edgefuse.core.errors import CompileError
from edgefuse.graph.layouts import address
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import ONE, ZERO, Const, Domain, Expr, Input, walk
from edgefuse.ir.primitives import Columns, ColumnSum, Data, Mask, MatMul, Outer, RowTotal, Scatter
from edgefuse.ir.program import BITS, IDENTITY
from edgefuse.ir.stage import Buffer, Space, padded_width
from edgefuse.passes.stages import Result, schedule
from edgefuse.runtime import cpu
from edgefuse.runtime.torch_state import unwatched

MIN_ROWS = 1024  # with fewer, compiling a stage is not repaid
_MAX_RUNNERS = 512

_runners: dict[Hashable, StageRunner] = {}


@dataclass
class _Call:
    """The structure of some values, apart from the addresses that they read."""

    count: int
    structure: list[Hashable] = field(default_factory=list)
    positions: dict[Expr, int] = field(default_factory=dict)
    addresses: list[int] = field(default_factory=list)
    leaves: dict[Expr, Buffer] = field(default_factory=dict)
    index_slots: dict[RowIndex, int] = field(default_factory=dict)
    keep_alive: list[object] = field(default_factory=list)

    def describe(self, nodes: list[Expr]) -> None:
        weights = {node.weight for node in nodes if isinstance(node, MatMul)}
        for node in nodes:
            leaf = node.materialised or node
            if isinstance(leaf, Data | Mask | Const) and leaf is not ZERO and leaf is not ONE:
                buffer = self.leaves[node] = self._buffer(leaf, is_weight=node in weights)
                form: Hashable = (leaf.width, leaf.domain, buffer.dtype, buffer.stride, buffer.index)
            else:
                fields = (getattr(node, name) for name in _SETTINGS if name in node.__match_args__)
                form = (type(node), node.rounded_to, *fields, *map(self.positions.get, node.operands))
                if isinstance(node, Scatter):
                    form = (form, *(self._index_slot(index, node.rows) for index in node.indices))
            self.positions[node] = len(self.structure)
            self.structure.append(form)

    def _slot(self, owner: np.ndarray | Tensor) -> int:
        self.keep_alive.append(owner)
        self.addresses.append(owner.data_ptr() if isinstance(owner, Tensor) else address(owner))
        return len(self.addresses) - 1

    def _index_slot(self, index: RowIndex, rows: int) -> int:
        """This and `_buffer` make the last checks before generated code."""
        if index.count != self.count or index.needed > rows:
            raise ValueError(
                f"an index of {index.count} entries up to {index.needed} does not fit {rows} rows"
            )
        if index not in self.index_slots:
            self.index_slots[index] = self._slot(index.array)
        return self.index_slots[index]

    def _buffer(self, leaf: Data | Mask | Const, is_weight: bool) -> Buffer:
        if isinstance(leaf, Const):  # as an argument, so that a schedule of values compiles once
            return Buffer(Space.WHOLE, 0, slot=self._slot(_single(leaf.value)))
        values = leaf.values if isinstance(leaf, Data) else bit_masks.select(leaf.words, leaf.positions, 1)
        if is_weight:
            zeros = torch.zeros(leaf.width, dtype=torch.float32, device="cpu")
            return Buffer(
                Space.WHOLE,
                0,
                slot=self._slot(products.packed(values.float().t(), zeros, panels_for(leaf.width))),
            )
        if values.is_neg() or (values.stride(1) != 1 and values.shape[1] > 1):
            values = values.resolve_neg().contiguous()
        dtype = BITS if isinstance(leaf, Mask) else leaf.dtype
        if leaf.domain is Domain.SHARED:
            return Buffer(Space.WHOLE, 0, dtype, self._slot(values))
        if isinstance(leaf, Data) and leaf.index is not None:
            index = self._index_slot(leaf.index, len(values))
            return Buffer(Space.WHOLE, values.stride(0), dtype, self._slot(values), index)
        if len(values) != self.count:
            raise ValueError(f"a tensor of {len(values)} rows cannot join a stage of {self.count}")
        return Buffer(Space.ROWS, values.stride(0), dtype, self._slot(values))

    def runner(self, results: list[Result]) -> StageRunner:
        key = (*self.structure, *((self.positions[value], *rest) for value, *rest in results))
        if (runner := _runners.get(key)) is None:
            if len(_runners) >= _MAX_RUNNERS:
                _runners.clear()
            runner = _runners[key] = self._scheduled(results)
        return runner

    def _scheduled(self, results: list[Result]) -> StageRunner:
        """From a copy of the values that holds no tensor."""
        copies: dict[Expr, Expr] = {}
        buffers: dict[Input, Buffer] = {}
        for node in self.positions:
            operands = tuple(copies[operand] for operand in node.operands)
            if buffer := self.leaves.get(node):
                domain = Domain.SHARED if node.domain is Domain.SHARED else Domain.EDGE
                leaf = copies[node] = Input(str(buffer.slot), domain, node.wide, node.width, buffer.dtype)
                buffers[leaf] = buffer
            elif isinstance(node, Scatter):
                copies[node] = replace(
                    node, operands=operands, indices=tuple(map(self.index_slots.get, node.indices))
                )
            else:
                copies[node] = node.with_operands(operands)
        copied = [result._replace(value=copies[result.value]) for result in results]
        return StageRunner(schedule(copied, buffers, len(self.addresses)))


_SETTINGS = (
    "op",
    "value",
    "heads",
    "start",
    "width",
    "how",
    "squares",
)  # the fields that are neither operands nor sizes


def _single(number: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array([number], np.float32)


def is_double(value: Expr) -> bool:
    """Whether it takes float64 arithmetic, for which stages have no kernels."""
    return (value.operand if isinstance(value, ColumnSum) else value).arithmetic == "float64"


def compute(count: int, wanted: Sequence[tuple[Expr, torch.dtype]]) -> list[Tensor]:
    """A new matrix for each value. Any total that they read must have been stored. Only a row's value takes a dtype."""
    with unwatched():
        nodes = walk(*(value for value, _ in wanted))
        backend = settings.backend()
        if count >= MIN_ROWS and not any(is_double(value) for value, _ in wanted) and backend != "reference":
            try:
                return _run(count, wanted, nodes)
            except CompileError as error:
                # A max's backward compares a whole value with what the kernels gave for it in forward.
                compares = any(
                    isinstance(node, Columns) and node.width == node.operand.width for node in nodes
                )
                if backend == "cpu" or compares:
                    raise
                cpu.warn_of(error)
        values = stage_reference.evaluate(count, [value for value, _ in wanted])
        return [
            out if isinstance(value, RowTotal) else memory.empty((count, value.width), dtype).copy_(out)
            for (value, dtype), out in zip(wanted, values, strict=True)
        ]


@watch.point("stage")
def _run(count: int, wanted: Sequence[tuple[Expr, torch.dtype]], nodes: list[Expr]) -> list[Tensor]:
    call = _Call(count)
    call.describe(nodes)
    outs = [_allocate(count, value, dtype) for value, dtype in wanted]
    results = [
        Result(
            value,
            str(out.dtype).removeprefix("torch."),
            value.width * out.element_size() % 64 == 0 and memory.is_streamed(out),
        )
        for (value, _), out in zip(wanted, outs, strict=True)
    ]
    call.runner(results).run(count, call.addresses + [out.data_ptr() for out in outs])
    return [_finished(value, out) for (value, _), out in zip(wanted, outs, strict=True)]


def _allocate(count: int, value: Expr, dtype: torch.dtype) -> Tensor:
    match value:
        case ColumnSum():
            return torch.zeros(
                segments_for(count), 1, padded_width(value.width), dtype=torch.float64, device="cpu"
            )
        case Outer(factors=(left, right)):
            return memory.empty(
                (segments_for(count), left.width, padded_width(right.width)), torch.float32
            ).zero_()
        case Scatter(rows=rows, how="sum"):
            return recycling.temporary((rows, value.width), torch.float32).zero_()
        case Scatter(rows=rows, how=how):  # the extremes, and then the count of their ties
            start = torch.zeros(value.width, dtype=torch.float32, device="cpu")
            start[: value.width // 2] = IDENTITY[how]
            return recycling.temporary((rows, value.width), torch.float32).copy_(start)
    return recycling.temporary((count, value.width), dtype)


def _finished(value: Expr, out: Tensor) -> Tensor:
    if isinstance(value, ColumnSum | Outer):
        while len(out) > 1:  # by halves, which is one order on any machine
            out = torch.add(*out.chunk(2))
        is_transposed = isinstance(value, Outer) and value.is_transposed
        sums = out[0, :, : value.operands[0].width].t() if is_transposed else out[0, :, : value.width]
        return sums.to(getattr(torch, value.dtype), memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, Scatter) and value.how != "sum":
        is_empty = out[:, -1] == 0  # a row with any message has a winner in each column
        out.index_fill_(0, is_empty.nonzero()[:, 0], 0)
    return out
