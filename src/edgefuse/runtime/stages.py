"""Computes several values on one set of rows as one stage. A structure that was seen before is not scheduled again."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import bit_masks, stage_reference
from edgefuse.backends.cpu import memory, partial_sums, products, recycling
from edgefuse.backends.cpu.partial_sums import MIN_PARALLEL_FLOATS
from edgefuse.backends.cpu.stage_runner import StageRunner, panels_for, segments_for
from edgefuse.core import settings, watch
from edgefuse.core.errors import CompileError
from edgefuse.graph.layouts import address
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import ONE, ZERO, Const, Domain, Expr, Input, walk
from edgefuse.ir.primitives import Columns, ColumnSum, Data, Mask, MatMul, Outer, RowTotal, Scatter
from edgefuse.ir.program import BITS, IDENTITY
from edgefuse.ir.stage import Buffer, Space, padded_width
from edgefuse.jit.compiler import compiled
from edgefuse.passes.stages import Result, schedule
from edgefuse.runtime import cpu
from edgefuse.runtime.torch_state import unwatched

MIN_ROWS = 1024  # with fewer, compiling a stage is not repaid
_MAX_RUNNERS = 512
_LEAVES = (Data, Mask, Const)
# The fields of a value that are neither operands nor sizes.
_SETTINGS = ("op", "value", "heads", "start", "width", "columns", "how", "squares")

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
    weights: dict[int, Tensor] = field(default_factory=dict)  # by the slot that awaits their packed copy

    def describe(self, nodes: list[Expr]) -> None:
        weights = {node.weight for node in nodes if type(node) is MatMul}
        position_of = self.positions.get
        for node in nodes:
            leaf = node.materialised or node
            if isinstance(leaf, _LEAVES) and leaf is not ZERO and leaf is not ONE:
                buffer = self.leaves[node] = self._buffer(leaf, is_weight=node in weights)
                form: Hashable = (leaf.width, leaf.domain, buffer.dtype, buffer.stride, buffer.index)
            else:
                form = (_settings_of(type(node))(node), *map(position_of, node.operands))
                if type(node) is Scatter:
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
            return Buffer(Space.WHOLE, 0, slot=self._slot(_single(leaf)))
        values = leaf.values if isinstance(leaf, Data) else bit_masks.select(leaf.words, leaf.positions, 1)
        if is_weight:
            slot = self._slot(values)
            self.weights[slot] = values.float().resolve_neg()
            return Buffer(Space.WHOLE, 0, slot=slot)
        if values.is_neg() or (values.stride(1) != 1 and values.shape[1] > 1):
            values = values.resolve_neg().contiguous()
        dtype = BITS if isinstance(leaf, Mask) else leaf.dtype
        if leaf.domain is Domain.SHARED:
            return Buffer(Space.WHOLE, 0, dtype, self._slot(values))
        if isinstance(leaf, Data) and leaf.index is not None:
            index = self._index_slot(leaf.index, values.shape[0])
            return Buffer(Space.WHOLE, values.stride(0), dtype, self._slot(values), index)
        if values.shape[0] != self.count:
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


@functools.cache
def _settings_of(kind: type[Expr]) -> Callable[[Expr], Hashable]:
    own = (name for name in _SETTINGS if name in kind.__match_args__)
    return operator.attrgetter("__class__", "rounded_to", *own)


@functools.lru_cache(maxsize=256)
def _single(number: Const) -> Tensor:
    return torch.tensor([number.value], dtype=torch.float64, device="cpu").float()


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
    runner = call.runner(results)
    sums = {at: each for at, (value, _) in enumerate(wanted) if (each := partial_sums.sums_of(value))}
    adders = {at: compiled(partial_sums.add_segments, (each,)) for at, each in sums.items()}
    segments = segments_for(count)
    _keep_alive, starts = _workspace(call, [segments * each.floats for each in sums.values()])
    partial = dict(zip(sums, starts, strict=True))
    runner.run(count, call.addresses + [partial.get(at) or out.data_ptr() for at, out in enumerate(outs)])
    for at, adder in adders.items():
        arguments = {"start": partial[at], "segments": segments, "0": outs[at].data_ptr()}
        adder.share(segments * sums[at].floats >= MIN_PARALLEL_FLOATS, arguments)
    return [_finished(value, out) for (value, _), out in zip(wanted, outs, strict=True)]


def _workspace(call: _Call, sum_floats: list[int]) -> tuple[np.ndarray | None, list[int]]:
    """One buffer, with the call's weights packed and then zeros for each partial sum, whose addresses it gives."""
    records: list[int] = []
    weight_starts = {}
    floats = 0
    for slot, weight in call.weights.items():
        depth, width = weight.shape
        packing = products.Packing(panels_for(width), width, depth + 1, floats)  # with a bias of zeros
        records += [weight.data_ptr(), *packing.record(0, depth, *weight.stride())]
        weight_starts[slot] = floats
        floats += padded_width(packing.floats)
    *sum_starts, end = itertools.accumulate(sum_floats, initial=floats)
    if not end:
        return None, []
    workspace = np.empty(end + 16, np.float32)
    start = -(-address(workspace) // 64) * 64
    compiled(partial_sums.clear).share(end >= MIN_PARALLEL_FLOATS, {"start": start, "lines": end // 16})
    if records:
        products.pack(records, start, floats >= MIN_PARALLEL_FLOATS)
    for slot, offset in weight_starts.items():
        call.addresses[slot] = start + 4 * offset
    return workspace, [start + 4 * offset for offset in sum_starts]


def _allocate(count: int, value: Expr, dtype: torch.dtype) -> Tensor:
    match value:
        case ColumnSum():
            return torch.empty(1, value.width, dtype=getattr(torch, value.dtype), device="cpu")
        case Outer(factors=(left, right)):
            return torch.empty(left.width, right.width, dtype=torch.float32, device="cpu")
        case Scatter(rows=rows, how=how):
            return start_scatter(recycling.temporary((rows, value.width), torch.float32), how)
    return recycling.temporary((count, value.width), dtype)


def start_scatter(out: Tensor, how: str) -> Tensor:
    """Fills it as if no message had come. A max or min has the extremes, and then the count of their ties."""
    if how == "sum":
        return out.zero_()
    start = out.new_zeros(out.shape[1])
    start[: out.shape[1] // 2] = IDENTITY[how]
    return out.copy_(start)


def _finished(value: Expr, out: Tensor) -> Tensor:
    if isinstance(value, Outer) and value.is_transposed:
        return out.t().clone(memory_format=torch.contiguous_format)
    if isinstance(value, Scatter) and value.how != "sum":
        is_empty = out[:, -1] == 0  # a row with any message has a winner in each column
        out.index_fill_(0, is_empty.nonzero()[:, 0], 0)
    return out
