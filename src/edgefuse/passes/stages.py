"""Schedules the values that some results need, on one set of rows, as the steps of a stage.

A product, a reduction over features, a concatenation, a slice and a shuffle need their operands in memory. All the
elementwise work between them is grouped into sweeps, one for each level of that dependence and each width.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from edgefuse.ir.cost import instructions
from edgefuse.ir.elementwise import clamp
from edgefuse.ir.expressions import ZERO, Apply, Const, Domain, Expr, FeatureSum, Input, Round, walk
from edgefuse.ir.primitives import (
    Columns,
    ColumnSum,
    Concat,
    FeatureMax,
    MatMul,
    Outer,
    Repeat,
    Scatter,
    Shuffle,
    concat,
)
from edgefuse.ir.program import BITS
from edgefuse.ir.stage import (
    LANES,
    Action,
    Buffer,
    OuterProduct,
    Permutation,
    Place,
    Product,
    Space,
    Stage,
    Step,
    Sweep,
    Write,
    padded_width,
)
from edgefuse.passes.columns import shuffle
from edgefuse.passes.traversal import transform_all

_INLINE = (Apply, Round, Repeat, Const)  # what a sweep computes in registers
_MAX_SCATTER_INSTRUCTIONS = 10  # for a vector of a message that the scatter computes itself
_CROWDING_STRIDE = 128  # in floats
_SCATTERS = {"sum": Action.SCATTER_SUM, "max": Action.SCATTER_MAX, "min": Action.SCATTER_MIN}


class Result(NamedTuple):
    value: Expr
    dtype: str
    is_streamed: bool = False


class _Task(NamedTuple):
    action: Action
    value: Expr
    into: Place


class _Key(NamedTuple):
    """Names a sweep. They run in this order."""

    level: int
    width: int


def schedule(results: Sequence[Result], leaves: Mapping[Input, Buffer], first_slot: int) -> Stage:
    """A scatter's indices are slots. The results take the slots from `first_slot` on, and then the chunk buffers."""
    values = transform_all([result.value for result in results], _by_heads)
    return _Scheduler(
        leaves, first_slot, [each._replace(value=value) for each, value in zip(results, values, strict=True)]
    ).stage()


def _by_heads(expr: Expr, uses: Counter[Expr]) -> Expr | None:
    """Spells out work on heads, where a sweep could not do it on whole vectors."""
    match expr:
        case Repeat(operand, width) if operand.width > 1:
            run = width // operand.width
            if run % LANES == 0 or LANES % run == 0:
                return None
            if run < LANES and (spread := shuffle(operand, np.arange(width) // run)):
                return spread
            return concat(Repeat(Columns(operand, head, 1), run) for head in range(operand.width))
        case FeatureSum(operand, heads) | FeatureMax(operand, heads):
            run = operand.width // heads
            parts = [Columns(operand, head * run, run) for head in range(heads)] if heads > 1 else [operand]
            if run == 1:
                reduced = operand + 0 if isinstance(expr, FeatureSum) else operand
            elif terms := _across_heads(operand, heads):
                reduced = sum(terms, ZERO) if isinstance(expr, FeatureSum) else functools.reduce(clamp, terms)
            else:
                reduced = concat(type(expr)(part) for part in parts)
            return Round(reduced, expr.rounded_to) if expr.rounded_to not in (None, "float32") else reduced
    return None


def _across_heads(expr: Expr, heads: int) -> list[Expr] | None:
    """The first feature of every head, the second, and so on. It is None unless the heads are many and short."""
    run = expr.width // heads
    if run >= min(heads + 1, LANES):
        return None
    transposed = shuffle(expr, np.arange(expr.width).reshape(heads, run).T.ravel())
    return None if transposed is None else [Columns(transposed, at * heads, heads) for at in range(run)]


def _repeats_heads(expr: Expr) -> TypeGuard[Repeat]:
    return isinstance(expr, Repeat) and expr.operand.width > 1


def _scratch(space: Space, width: int, slot: int = -1) -> Place:
    return Place(Buffer(space, 1 if width == 1 else padded_width(width), slot=slot))


def _crowds_cache(stride: int) -> bool:
    """Whether a column of rows so far apart falls into few of the first cache's sets, and so evicts itself."""
    return stride % _CROWDING_STRIDE == 0


class _Scheduler:
    def __init__(self, leaves: Mapping[Input, Buffer], first_slot: int, results: list[Result]) -> None:
        self._places: dict[Expr, Place] = {leaf: Place(buffer) for leaf, buffer in leaves.items()}
        self._levels: dict[Expr, int] = {}
        self._groups: defaultdict[_Key, list[_Task]] = defaultdict(list)
        self._between_sweeps: defaultdict[int, list[Step]] = defaultdict(list)
        self._copies: dict[Expr, Place] = {}
        self._chunks: dict[Expr, Place] = {}
        self._scatters: list[Step] = []
        self._first_chunk_slot = first_slot + len(results)
        nodes = walk(*(result.value for result in results))
        self._uses = Counter(operand for expr in nodes for operand in expr.operands)
        for expr in nodes:
            self._visit(expr)
        self._results = [self._add_result(result, slot) for slot, result in enumerate(results, first_slot)]

    def _add(self, action: Action, value: Expr, into: Place) -> None:
        self._groups[_Key(self._levels[value], value.width)].append(_Task(action, value, into))

    def _dense(self, expr: Expr, is_reread: bool = False) -> Place:
        """Where a product can read it: in float32, with a row for each of the block's."""
        place = None if _repeats_heads(expr) else self._places.get(expr)
        is_dense = (
            place is not None and place.buffer.dtype == "float32" and place.buffer.space is not Space.WHOLE
        )
        if place is not None and is_dense and not (is_reread and _crowds_cache(place.buffer.stride)):
            return place
        if expr not in self._copies:
            spare = 16 if _crowds_cache(padded_width(expr.width)) else 0
            self._copies[expr] = _scratch(Space.BLOCK, expr.width + spare)
            self._add(Action.STORE, expr, self._copies[expr])
        return self._copies[expr]

    def _readable(self, expr: Expr) -> Place:
        """Where a sweep can read any of its columns."""
        is_there = expr in self._places and expr.dtype != BITS and not _repeats_heads(expr)
        return self._places[expr] if is_there else self._dense(expr)

    def _visit(self, expr: Expr) -> None:
        level = max((self._levels[operand] for operand in expr.operands), default=0)
        reads_memory = isinstance(expr, MatMul | FeatureSum | FeatureMax | Concat | Columns | Shuffle)
        self._levels[expr] = level + (reads_memory or _repeats_heads(expr))
        match expr:
            case MatMul((operand,), weight):
                self._places[expr] = _scratch(Space.BLOCK, expr.width)
                places = (self._dense(operand), self._places[weight], self._places[expr])
                self._between_sweeps[level].append(Step(Product(operand.width, expr.width), places))
            case Shuffle(operand, columns):
                self._places[expr] = _scratch(Space.BLOCK, expr.width)
                step = Step(Permutation(operand.width, columns), (self._dense(operand), self._places[expr]))
                self._between_sweeps[level].append(step)
            case FeatureSum(operand) | FeatureMax(operand):
                self._places[expr] = _scratch(Space.BLOCK, 1)
                action = Action.FEATURE_SUM if isinstance(expr, FeatureSum) else Action.FEATURE_MAX
                self._add(action, operand, self._places[expr])
            case Concat(parts):
                place = self._places[expr] = _scratch(Space.BLOCK, expr.width)
                for part in parts:
                    self._add(Action.STORE, part, place)
                    place = place.shifted(part.width)
            case Columns(operand, start):
                self._places[expr] = self._readable(operand).shifted(start)
            case Repeat(operand) if operand.width > 1:
                self._places[expr] = replace(self._readable(operand), heads=operand.width)

    def _add_result(self, result: Result, slot: int) -> Buffer:
        match expr := result.value:
            case ColumnSum(operand=operand, squares=squares):
                buffer = Buffer(Space.SEGMENT, padded_width(expr.width), "float64", slot)
                self._add(Action.COLUMN_SQUARES if squares else Action.COLUMN_SUM, operand, Place(buffer))
            case Outer(factors=(left, right)):
                buffer = Buffer(Space.SEGMENT, left.width * padded_width(right.width), slot=slot)
                places = (self._dense(left), self._dense(right, is_reread=True), Place(buffer))
                self._between_sweeps[self._levels[expr]].append(
                    Step(OuterProduct(left.width, right.width), places)
                )
            case Scatter(operands=messages, indices=indices, how=how):
                buffer = Buffer(Space.WHOLE, expr.width, slot=slot)
                for message, index in zip(messages, indices, strict=True):
                    self._add_scatter(_Task(_SCATTERS[how], message, Place(replace(buffer, index=index))))
            case _:
                buffer = Buffer(Space.ROWS, expr.width, result.dtype, slot)
                self._add(Action.STREAM if result.is_streamed else Action.STORE, expr, Place(buffer))
        return buffer

    def _add_scatter(self, task: _Task) -> None:
        """A cheap message is computed in the scatter, from tensors and from scalars. Any other waits in the chunk."""
        message = task.value
        scalars = {
            expr for expr in walk(message) if _repeats_heads(expr) or not (expr.wide or _is_trivial(expr))
        }
        wide = [
            expr
            for expr in walk(message, without=scalars)
            if expr.wide and not isinstance(expr, Input | Repeat)
        ]
        is_cheap = all(isinstance(expr, _INLINE) for expr in wide)
        is_cheap = is_cheap and sum(map(instructions, wide)) <= _MAX_SCATTER_INSTRUCTIONS
        is_cheap = is_cheap and not (
            wide and self._uses[message] > 1
        )  # each scatter would read its operands again
        used = [message, *(operand for expr in walk(message, without=scalars) for operand in expr.operands)]
        waiting = [expr for expr in used if expr in scalars] if is_cheap else [message]
        places = self._places | {expr: self._in_chunk(expr) for expr in waiting}
        self._scatters.append(_sweep(message.width, [task], places))

    def _in_chunk(self, expr: Expr) -> Place:
        if _repeats_heads(expr) and not _repeats_heads(expr.operand):
            return replace(self._in_chunk(expr.operand), heads=expr.operand.width)
        if expr not in self._chunks:
            self._chunks[expr] = _scratch(Space.CHUNK, expr.width, self._first_chunk_slot + len(self._chunks))
            self._add(Action.STORE, expr, self._chunks[expr])
        return self._chunks[expr]

    def stage(self) -> Stage:
        homes: dict[Expr, _Key] = {}  # the sweep that first computes each value
        order = sorted(self._groups)
        for key in order:
            self._share_values(key, homes)
        steps: list[Step] = []
        for level in range(max(self._levels.values()) + 1):
            for key in (key for key in order if key.level == level):
                earlier = {expr: place for expr, place in self._copies.items() if homes.get(expr, key) < key}
                steps.append(_sweep(key.width, self._groups[key], self._places | earlier))
            steps += self._between_sweeps[level]
        chunks = tuple(place.buffer for place in self._chunks.values())
        return Stage(tuple(steps), tuple(self._scatters), tuple(self._results), chunks)

    def _share_values(self, key: _Key, homes: dict[Expr, _Key]) -> None:
        """A value that an earlier sweep computes is stored there, and read here."""
        roots = [task.value for task in self._groups[key]]
        computed = walk(*roots, without=self._places.keys() | homes.keys())
        for expr in (*roots, *(operand for each in computed for operand in each.operands)):
            if expr in homes and expr not in self._copies:
                self._copies[expr] = _scratch(Space.BLOCK, expr.width)
                self._groups[homes[expr]].append(_Task(Action.STORE, expr, self._copies[expr]))
        homes |= {expr: key for expr in computed if expr.width == key.width and not _is_trivial(expr)}


def _is_trivial(expr: Expr) -> bool:
    """Whether it costs less to compute again than to store."""
    return isinstance(expr, Input | Const | Repeat) or (
        isinstance(expr, _INLINE) and expr.domain is Domain.SHARED
    )


def _sweep(width: int, tasks: list[_Task], places: Mapping[Expr, Place]) -> Step:
    """Values that have a place are read from it. The kernel numbers them, so that equal sweeps share their code."""
    reads: dict[Input, Place] = {}
    lowered: dict[Expr, Expr] = {}

    def lower(expr: Expr) -> Expr:
        if expr not in lowered:
            buffer = places[expr].buffer
            domain = Domain.EDGE if buffer.space is not Space.WHOLE else Domain.SHARED
            read = Input(
                str(len(reads)),
                domain if buffer.index is None else Domain.SOURCE,
                expr.wide,
                places[expr].heads,
                buffer.dtype,
            )
            reads[read] = places[expr]
            lowered[expr] = read
        return lowered[expr]

    for expr in walk(*(task.value for task in tasks), without=places):
        operands = tuple(map(lower, expr.operands))
        inner = Apply(expr.op, operands) if isinstance(expr, Apply) else operands[0] if operands else expr
        lowered[expr] = inner if expr.rounded_to in (None, "float32") else Round(inner, expr.rounded_to)
    writes = tuple(
        Write(
            action,
            lower(value),
            into.buffer.dtype,
            action is Action.STORE and into.buffer.space in (Space.ROWS, Space.CHUNK),
        )
        for action, value, into in tasks
    )
    uncached = frozenset(
        read
        for read, place in reads.items()
        if place.buffer.space is not Space.BLOCK and read.domain is not Domain.SHARED
    )
    return Step(
        Sweep(width, tuple(reads), uncached, writes), (*reads.values(), *(task.into for task in tasks))
    )
