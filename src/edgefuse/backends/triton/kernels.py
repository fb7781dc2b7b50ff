"""Generates the Triton source of a task's kernels, which `launch.py` runs.

A Triton program takes a block of rows through their edges in step. Each output has one writer, which adds in the
layout's order, so there are no atomics and the schedule cannot change a bit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse.backends.triton import reductions
from edgefuse.backends.triton.lowering import Code, Scope
from edgefuse.backends.triton.schedule import Schedule, panel_shape
from edgefuse.ir.expressions import Domain, Input, inputs_of, walk
from edgefuse.ir.program import BITS, WORD_BITS, Task, words_for
from edgefuse.jit.triton_compiler import Source

_TRITON_TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "i16",
    BITS: "i16",
    "int32": "i32",
    "int64": "i64",
}


class Operand(NamedTuple):
    """How an input lies in memory. Its strides are constants of the kernel, so that loads can be vectors."""

    strides: tuple[int, int, int]  # of a row, a head and a feature
    is_aligned: bool  # to 16 bytes, for which Triton compiles another binary
    is_arranged: bool = False  # per-edge values that are in the layout's order already


@dataclass(frozen=True, eq=False)
class Variant:
    """All that decides a task's machine code. The program reduces to targets, or keeps its values.

    Variants compare by identity, which keeps look-ups cheap. `interned` gives one object for equal arguments.
    """

    task: Task
    schedule: Schedule
    operands: tuple[Operand, ...]
    index: str
    has_ids: bool

    @functools.cached_property
    def block(self) -> tuple[int, int, int]:
        return (self.schedule.block, *panel_shape(self.task, self.schedule.panel))

    @functools.cached_property
    def panels(self) -> tuple[int, int]:
        """How many programs share a row's heads, and a head's features."""
        _, heads, features = self.block
        return -(-self.task.head_count // heads), max(1, -(-self.task.result_width // features))


interned = functools.cache(Variant)


class _Kernel:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.task = variant.task
        self.program = variant.task.program
        self.code = code = Code(self.task.arithmetic, variant.block)
        rows, heads, features = variant.block
        panels = variant.panels[1]
        code.line(f"item = tl.program_id(0).to(tl.int64) * {rows} + tl.arange(0, {rows})[:, None, None]")
        code.line(f"head = tl.program_id(1) // {panels} * {heads} + tl.arange(0, {heads})[None, :, None]")
        code.line(
            f"feature = tl.program_id(1) % {panels} * {features} + tl.arange(0, {features})[None, None, :]"
        )
        code.line(f"narrow = head < {self.task.head_count}")
        code.line(f"wide = narrow & (feature < {self.task.width})")
        code.line("valid = item < count")

    def index(self, address: str, live: str) -> str:
        return self.code.let(f"tl.load({address}, mask={live}, other=0).to(tl.int64)")

    def _locate(self, name: str, row: str, strides: Sequence[int], live: str, wide: bool) -> tuple[str, str]:
        """An address and its mask. A stride of 0 still gives the block its dimension."""
        address = f"{name} + {row} * {strides[0]} + head * {strides[1]}"
        if wide:
            address += f" + feature * {strides[2]}"
        return address, f"{live} & {'wide' if wide else 'narrow'}"

    def locate_dense(self, name: str, row: str, live: str, wide: bool) -> tuple[str, str]:
        """An address and its mask in a contiguous tensor that we allocated."""
        width = self.task.width if wide else 1
        return self._locate(name, row, (self.task.head_count * width, width, 1), live, wide)

    def scope(self, rows: dict[Domain, str], live: str, position: str = "") -> Scope:
        def load(read: Input) -> str:
            at = self.program.inputs.index(read)
            operand = self.variant.operands[at]
            row = position if operand.is_arranged else rows.get(read.domain, "item")
            if self.task.dtypes[at] == BITS:
                return self._load_bits(f"input{at}", row, operand.strides, live)
            address, mask = self._locate(f"input{at}", row, operand.strides, live, read.wide)
            stored = self.code.let(f"tl.load({address}, mask={mask}, other=0)")
            return self.code.decoded(stored, self.task.dtypes[at])

        return Scope(self.code, load)

    def _load_bits(self, name: str, row: str, strides: tuple[int, ...], live: str) -> str:
        first_word, _ = self._locate(name, row, strides, live, wide=False)
        word = self.code.let(f"tl.load({first_word} + feature // {WORD_BITS}, mask={live} & wide, other=0)")
        bit = f"({word}.to(tl.int32) >> feature % {WORD_BITS}) & 1"
        return self.code.let(f"({bit}).to(tl.{self.task.arithmetic})")

    def store_bits(self, name: str, row: str, live: str, value: str) -> None:
        let = self.code.let
        rows, heads, features = self.variant.block
        in_block = words_for(features)
        in_head = words_for(self.task.width)
        bits = let(f"tl.where({live} & wide & ({value} != 0), 1, 0) << feature % {WORD_BITS}")
        words = let(f"tl.sum(tl.reshape({bits}, {[rows, heads, in_block, features // in_block]}), 3)")
        first = f"tl.program_id(1) % {self.variant.panels[1]} * {in_block}"
        word = let(f"{first} + tl.arange(0, {in_block})[None, None, :]")
        strides = (self.task.head_count * in_head, in_head, 1)
        address, mask = self._locate(name, row, strides, live, wide=False)
        self.code.line(
            f"tl.store({address} + {word}, {words}.to(tl.int16), mask={mask} & ({word} < {in_head}))"
        )

    def store(self, name: str, row: str, live: str, wide: bool, value: str, dtype: str) -> None:
        address, mask = self.locate_dense(name, row, live, wide)
        if not wide and self.variant.panels[1] > 1:  # every panel has the same scalar
            mask += f" & (tl.program_id(1) % {self.variant.panels[1]} == 0)"
        self.code.line(f"tl.store({address}, {self.code.encoded(value, dtype)}, mask={mask})")

    def begin_rows(self) -> tuple[Scope, reductions.Sum]:
        for at, name in enumerate(("row", "start", "length", "slot")):
            self.code.line(f"{name} = {self.index(f'table + item * 4 + {at}', 'valid')}")
        # The table is sorted, so the block's first row is its longest.
        self.code.line(
            f"longest = tl.load(table + tl.program_id(0).to(tl.int64) * {self.code.block[0] * 4} + 2)"
        )
        return self.scope({Domain.TARGET: "row"}, "valid"), reductions.start(self.code, self.program)

    def end_rows(self, row: Scope, reduction: reductions.Sum) -> None:
        widths = reductions.state_widths(self.program)
        for at, (value, wide) in enumerate(zip(reduction.results(row), widths, strict=True)):
            dtype = self.task.arithmetic if at else self.task.result
            self.store(f"out{at}", "row", "valid & (slot < 0)", wide, value, dtype)

    def source(self, name: str, indices: tuple[str, ...]) -> Source:
        task = self.task
        parts = range(len(reductions.state_widths(self.program)))
        arrays = dict.fromkeys(indices, self.variant.index)
        arrays |= {f"out{at}": task.arithmetic if at else task.result for at in parts}
        arrays |= {f"partial{at}": task.arithmetic for at in parts if self.program.domain is not Domain.EDGE}
        arrays |= {f"input{at}": dtype for at, dtype in enumerate(task.dtypes)}
        types = {array: f"*{_TRITON_TYPES[dtype]}" for array, dtype in arrays.items()}
        signature = (("count", "i64"), *types.items())
        text = "\n".join([f"def {name}({', '.join(dict(signature))}):", *self.code.lines, ""])
        return Source(name, text, signature, self.variant.schedule.warps)


@functools.cache
def keep_edges(variant: Variant) -> Source:
    """The kernel of a program that stores a value for each edge."""
    k = _Kernel(variant)
    ends = {end: k.index(f"{end.value}s + item", "valid") for end in (Domain.SOURCE, Domain.TARGET)}
    value = k.scope(ends, "valid").value(k.program.message)
    if k.task.result == BITS:
        k.store_bits("out0", "item", "valid", value)
    else:
        k.store("out0", "item", "valid", k.program.wide, value, k.task.result)
    return k.source("keep_edges", ("sources", "targets"))


@functools.cache
def walk_pieces(variant: Variant) -> Source:
    """The kernel that reduces each row, or each piece of a long row."""
    k = _Kernel(variant)
    code = k.code
    unroll = variant.schedule.unroll
    row, reduction = k.begin_rows()
    for node in walk(*k.program.on_edges):
        if node.domain in (Domain.TARGET, Domain.SHARED):
            row.value(node)
    with code.steps("longest", variant.schedule.unroll):
        edges = []
        for ahead in range(unroll):  # all the indices, then all the rows, so that their latencies overlap
            live = code.let(f"step + {ahead} < length")
            position = code.let(f"start + step + {ahead}")
            source = k.index(f"columns + {position}", live)
            edge = k.index(f"ids + {position}", live) if variant.has_ids else position
            edges.append((k.scope({Domain.SOURCE: source, Domain.EDGE: edge}, live, position), live))
        for scope, _ in edges:
            scope.known |= row.known
            for read in inputs_of(*k.program.on_edges):
                scope.value(read)
        for scope, live in edges:
            reduction.include(scope, live)
    for at, (value, wide) in enumerate(zip(reduction.state, reductions.state_widths(k.program), strict=True)):
        k.store(f"partial{at}", "slot", "valid & (slot >= 0)", wide, value, k.task.arithmetic)
    k.end_rows(row, reduction)
    return k.source("walk_pieces", ("table", "columns", "ids"))


@functools.cache
def join_pieces(variant: Variant) -> Source:
    """The kernel that merges the partial results of each long row's pieces."""
    k = _Kernel(variant)
    code = k.code
    widths = reductions.state_widths(k.program)
    row, reduction = k.begin_rows()
    with code.steps("longest", variant.schedule.unroll):
        pieces = []
        for ahead in range(variant.schedule.unroll):
            live = code.let(f"step + {ahead} < length")
            slot = code.let(f"start + step + {ahead}")
            partials = (k.locate_dense(f"partial{at}", slot, live, wide) for at, wide in enumerate(widths))
            state = [code.let(f"tl.load({address}, mask={mask}, other=0)") for address, mask in partials]
            pieces.append((state, live))
        for state, live in pieces:
            reduction.merge(state, live)
    k.end_rows(row, reduction)
    return k.source("join_pieces", ("table",))
