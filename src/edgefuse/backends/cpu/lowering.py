"""Lowers the values of a program to vector code, for the kernels in this folder and those of plans."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from edgefuse.ir.elementwise import OPS, expansion
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Input, Round, rewrite
from edgefuse.ir.program import BITS, WORD_BITS, Task
from edgefuse.jit.target import Target

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

# A sum over features adds feature f into lane f % 16 on every CPU, so its bits do not depend on the CPU.
_SUM_LANES = 16
_MAX_UNROLLED_VECTORS = 8


def primitive(op: str, *operands: Value) -> Value:
    generate = OPS[op].cpu
    assert generate is not None
    return generate(*operands)


@dataclass(frozen=True)
class Span:
    """One vector of a panel: `count` features of one head from `offset` on, in a register of `lanes`."""

    offset: int
    lanes: int
    count: int
    head: int = 0


def lanes_for(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())


def spans(features: int, lanes: int, heads: int = 1) -> list[Span]:
    """Native vectors, then the narrowest that holds the rest. One odd-sized vector would spill."""
    counts = [min(lanes, features - offset) for offset in range(0, features, lanes)]
    return [
        Span(index * lanes, lanes_for(count), count, head)
        for head in range(heads)
        for index, count in enumerate(counts)
    ]


def across(heads: int) -> Span:
    """How a scalar expression is held: one lane a head, so that one exp serves them all."""
    return Span(0, lanes_for(heads) if heads > 1 else 0, heads)


def native_lanes(target: Target, arithmetic: str) -> int:
    return target.vector_bytes // (8 if arithmetic == "float64" else 4)


def packed_stride(features: int, lanes: int) -> int:
    """The length of a packed row: whole vectors, so that no load is masked or straddles a cache line."""
    stride = sum(span.lanes for span in spans(features, lanes))
    return stride if stride < lanes else -(-stride // lanes) * lanes


def is_per_source(expr: Expr) -> bool:
    return expr.wide and expr.domain is Domain.SOURCE


def split_packed(message: Expr) -> tuple[Expr, dict[Input, Expr]]:
    """`message` reading from packed panels, and what each holds: all that depends on the source alone."""
    panels: dict[Expr, Input] = {}

    def rule(node: Expr) -> Expr | None:
        if is_per_source(node):
            return panels.setdefault(node, Input(f"packed {len(panels)}", Domain.SOURCE))
        return node if isinstance(node, FeatureSum) else None  # that needs whole rows, not a panel

    return rewrite(message, rule), {read: expr for expr, read in panels.items()}


@dataclass(frozen=True)
class Operand:
    """A tensor, whose address is that of the pass's first head."""

    array: Array
    stride: Value | int
    head_stride: Value | int = 0
    packed: bool = False
    is_mask: bool = False  # a pass over a mask starts on a word, so no span straddles two

    def elements(self, features: Value | int) -> Value | int:
        return features // WORD_BITS if self.is_mask else features

    def at(self, row: Value | None, span: Span) -> Array:
        start = self.array + self.head_stride * span.head if span.head else self.array
        return (start if row is None else start + row * self.stride) + self.elements(span.offset)


def declare(k: Builder, task: Task, name: str, dtype: str, wide: bool) -> Operand:
    stride = k.integer(f"{name} stride") if wide or task.heads is not None else 1
    head_stride = k.integer(f"{name} head stride") if wide and task.heads is not None else 0
    is_mask = dtype == BITS
    return Operand(k.array(name, "uint16" if is_mask else dtype), stride, head_stride, is_mask=is_mask)


def declare_inputs(k: Builder, task: Task) -> dict[Input, Operand]:
    program = task.program
    outputs = {read: declare(k, task, read.name, task.arithmetic, read.wide) for read in program.side_outputs}
    return outputs | {
        read: declare(k, task, f"input {read.name}", dtype, read.wide)
        for read, dtype in zip(program.inputs, task.dtypes, strict=True)
    }


def is_arranged(task: Task, read: Input) -> bool:
    """One value an edge is worth a copy in the layout's order. More are read where the caller has them."""
    return read.domain is Domain.EDGE and not read.wide and task.heads is None


@dataclass(frozen=True)
class Scope:
    """One point in the loops: the rows that are known there, and the values already computed."""

    k: Builder
    task: Task
    operands: dict[Input, Operand]
    heads: int  # in this pass
    column: Value | int  # the panel's first feature
    rows: dict[Domain, Value] = field(default_factory=dict)
    position: Value | None = None  # of the edge in the layout
    known: dict[tuple[Expr, Span | None], Value] = field(default_factory=dict)
    stacked: dict[Expr, Array] = field(default_factory=dict)  # this edge's scalars, if a batch computed them

    def at(self, rows: dict[Domain, Value], position: Value | None = None) -> Scope:
        return replace(self, rows=self.rows | rows, position=position, known=dict(self.known))

    def hoist(self, expr: Expr, panel: list[Span]) -> None:
        """Compute here the parts of `expr` that inner loops cannot change."""
        if expr.domain is Domain.SHARED or expr.domain in self.rows:
            for span in panel:
                self.value(expr, span)
        elif not isinstance(expr, FeatureSum):
            for operand in expr.operands:
                self.hoist(operand, panel)

    def address(self, read: Input, span: Span) -> Array:
        operand = self.operands[read]
        if read.wide and not operand.packed:
            operand = replace(operand, array=operand.array + operand.elements(self.column))
        return operand.at(self.position if is_arranged(self.task, read) else self.rows.get(read.domain), span)

    def value(self, expr: Expr, span: Span) -> Value:
        """A wide expression at `span`; a scalar one for all heads, as `across` lays them out."""
        key = (expr, span if expr.wide else None)
        if key not in self.known:
            self.known[key] = self._compute(expr, span if expr.wide else across(self.heads))
        return self.known[key]

    def _operands(self, expr: Expr, span: Span, wide: bool) -> list[Value]:
        return [
            self.spread(operand, span) if wide and not operand.wide else self.value(operand, span)
            for operand in expr.operands
        ]

    def spread(self, scalar: Expr, span: Span) -> Value:
        """Its value for the head of `span`. A broadcast from memory is cheaper than one from a register."""
        if scalar in self.stacked:
            return self.stacked[scalar][span.head]
        return for_head(self.value(scalar, span), span)

    def add_to(self, total: Value, expr: Expr, span: Span) -> Value:
        """A product fuses with the addition unless packing could compute it, so packing keeps the bits."""
        if isinstance(expr, Apply) and expr.op == "mul" and not is_per_source(expr):
            return total.plus_product(*self._operands(expr, span, expr.wide))
        return total + self.value(expr, span)

    def _compute(self, expr: Expr, span: Span) -> Value:
        arithmetic = self.task.arithmetic
        if expr in self.stacked:
            return self.stacked[expr].load(span.lanes, span.lanes)
        match expr:
            case Const(number):
                return self.k.constant(number, arithmetic)
            case Input() if self.operands[expr].is_mask:
                word = self.address(expr, span)[0] >> span.offset % WORD_BITS
                return word.unpacked(span.lanes).select(self.k.constant(1.0, arithmetic), 0.0)
            case Input():
                count = span.lanes if self.operands[expr].packed else span.count
                return self.address(expr, span).load(span.lanes, count).to(arithmetic)
            case Round(operand, dtype):
                return self.value(operand, span).rounded(dtype).to(arithmetic)
            case FeatureSum(operand):
                return sum_lanes(self.sum_features(operand))
            case Apply() if formula := expansion(expr):
                return self.value(formula, span)
            case Apply(op):
                return primitive(op, *self._operands(expr, span, expr.wide))
        raise TypeError(f"not an expression: {expr!r}")

    def sum_features(self, expr: Expr) -> list[Value]:
        """For each head, a vector whose lanes add up to the sum."""
        width = self.task.width
        lanes = min(_SUM_LANES, lanes_for(width))
        zeros = self.k.constant(0.0, self.task.arithmetic).broadcast(lanes)
        totals = [self.k.variable(zeros) for _ in range(self.heads)]
        for operand in scalar_parts(expr):
            self.value(operand, across(self.heads))

        def add(column: Value | int, count: int) -> None:
            scalars = {key: value for key, value in self.known.items() if key[1] is None}
            scope = replace(self, column=column, known=scalars)
            for head, total in enumerate(totals):
                added = scope.add_to(total.value, expr, Span(0, lanes, count, head))
                total.value = added.first_lanes(count, total.value)

        whole = width - width % lanes
        if whole <= _MAX_UNROLLED_VECTORS * lanes:
            for start in range(0, whole, lanes):
                add(start, lanes)
        else:
            with self.k.loop(0, whole, lanes) as column:
                add(column, lanes)
        if width > whole:
            add(whole, width - whole)
        return [total.value for total in totals]


def for_head(scalars: Value, span: Span) -> Value:
    """The lane of `span`'s head in all of its lanes."""
    return scalars.pick([span.head] * span.lanes) if scalars.lanes else scalars


def scalar_parts(expr: Expr) -> list[Expr]:
    return [part for operand in expr.operands for part in scalar_parts(operand)] if expr.wide else [expr]


def sum_lanes(totals: list[Value]) -> Value:
    """Add each vector's upper half to its lower until one lane is left, two vectors at a time.

    A head's tree is the same whichever heads it shares a pass with.
    """
    heads = across(len(totals)).lanes
    run = totals[0].lanes  # so many lanes in a row belong to one head
    totals = totals + [totals[0]] * (heads - len(totals))
    while run > 1:
        run //= 2
        pairs = list(zip(totals[::2], totals[1::2] or totals, strict=True))
        lanes = totals[0].lanes * min(len(totals), 2)
        lower = [lane for lane in range(lanes) if lane // run % 2 == 0]
        totals = [
            one.pick(lower, other) + one.pick([lane + run for lane in lower], other) for one, other in pairs
        ]
    return concatenated(totals) if heads else totals[0].lane(0)


def concatenated(vectors: list[Value]) -> Value:
    """Joins equally long vectors, whose number is a power of two."""
    while len(vectors) > 1:
        both = list(range(2 * vectors[0].lanes))
        vectors = [one.pick(both, other) for one, other in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
