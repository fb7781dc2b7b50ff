"""Generates the steps of a stage, whose products use the kernel of `dense.py`. Each works on one block of "count" rows.

A step's place i comes as the arguments "i" and "i stride", and as "i index" if an index picks its rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from edgefuse.backends.cpu import dense
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.lookahead import Lookahead
from edgefuse.backends.cpu.lowering import lanes_for, primitive, sum_lanes
from edgefuse.backends.cpu.stores import LINE_BYTES
from edgefuse.ir.elementwise import expansion
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, Input, Round, walk
from edgefuse.ir.program import BITS, WORD_BITS
from edgefuse.ir.stage import LANES, Action, OuterProduct, Product, Sweep, Write, padded_width

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder, Variable
    from edgefuse.jit.values import Array, Value

SCATTER_ROWS = 768  # that a scatter takes at a time
_PREFETCH_BYTES = 4096
_MAX_ROWS_AHEAD = 32
_MIN_OWNED_ROWS = 16  # that lie next to each other, unless a row is whole cache lines
_MAX_UNROLLED_OPS = 48
_SCATTERS = (Action.SCATTER_SUM, Action.SCATTER_MAX, Action.SCATTER_MIN)
_STARTS = {Action.FEATURE_SUM: 0.0, Action.FEATURE_MAX: float("-inf")}


def _value(k: Builder, expr: Expr, known: dict[Expr, Value]) -> Value:
    """No two ops fuse, so a value has the same bits in whichever sweep computes it."""
    for node in walk(expr, without=known):
        match node:
            case Const(number):
                known[node] = k.constant(number, "float32")
            case Round(operand, dtype):
                known[node] = known[operand].rounded(dtype)
            case Apply() if formula := expansion(node):
                known[node] = _value(k, formula, known)
            case Apply("div", (left, right)) if left.wide and not right.wide and k.target.has_fma:
                known[node] = _divided_by_scalar(known[left], known[right])
            case Apply(op, operands):
                known[node] = primitive(op, *(known[operand] for operand in operands))
    return known[expr]


def _divided_by_scalar(row: Value, divisor: Value) -> Value:
    """A product with the reciprocal, and one step that corrects its rounding. A vector division takes far longer."""
    size = abs(divisor)
    scale = (size < 2.0**-100).select(size.like(2.0**60), (size > 2.0**100).select(size.like(2.0**-60), 1.0))
    row = row * scale
    divisor = divisor * scale
    reciprocal = divisor.like(1.0) / divisor
    rough = row * reciprocal
    corrected = rough.plus_product(row.plus_product(rough, -divisor), reciprocal)
    return (abs(corrected) > 0.0).select(corrected, rough)


def _load(k: Builder, row: Array, read: Input, column: Value | int, lanes: int, count: int) -> Value:
    if read.dtype != BITS:
        return (row + column).load(lanes, count).to("float32")
    word = row[column // WORD_BITS]
    is_set = word.unpacked(lanes) if lanes else (word & 1) > 0
    return is_set.select(k.constant(1.0, "float32"), 0.0)


def _load_heads(row: Array, run: int, column: Value | int, lanes: int, count: int) -> Value:
    """From a row with one element for each `run` features."""
    first = row + column // run
    if run >= lanes:
        return first[0].to("float32").broadcast(lanes)
    return first.load(lanes // run, count // run).to("float32").pick([lane // run for lane in range(lanes)])


def _beats(action: Action, value: Value, best: Value) -> Value:
    """A NaN wins."""
    return (value < best if action is Action.SCATTER_MIN else value > best) | value.is_nan()


def _largest_lane(vector: Value) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = (vector.pick(list(range(start, start + half))) for start in (0, half))
        vector = _beats(Action.FEATURE_MAX, high, low).select(high, low)
    return vector.lane(0)


def _write(write: Write, into: Array, value: Value, count: int, total: Variable | None) -> None:
    lanes = value.lanes
    match write.action:
        case Action.STORE:
            into.store(value, count)
        case Action.STREAM:
            into.stream(value)
        case Action.FEATURE_SUM if total:
            total.value = (total.value + value).first_lanes(count, total.value)
        case Action.FEATURE_MAX if total:
            best = _beats(write.action, value, total.value).select(value, total.value)
            total.value = best.first_lanes(count, total.value)
        case Action.COLUMN_SUM:
            into.store(into.load(lanes, count) + value.to("float64"), count)
        case Action.COLUMN_SQUARES:
            wide = value.to("float64")
            into.store(into.load(lanes, count).plus_product(wide, wide), count)
        case Action.SCATTER_SUM:
            into.store(into.load(lanes, count) + value, count)


def _scatter_extreme(write: Write, best: Array, ties: Array, value: Value, count: int) -> None:
    before = best.load(value.lanes, count)
    tied = ties.load(value.lanes, count)
    wins = _beats(write.action, value, before)
    best.store(wins.select(value, before), count)
    ties.store(wins.select(tied.like(1.0), value.equals(before).select(tied + 1.0, tied)), count)


@contextmanager
def _each_owned_row(k: Builder, index: Array, shift: int, ahead: int) -> Iterator[tuple[Value, Value]]:
    """The rows whose index this "unit" owns, each with one that comes later. There are "units", a power of two."""
    owned = k.local("int32", SCATTER_ROWS + 1)
    found = k.variable(k.constant(0))
    with k.loop(0, k.integer("count")) as row:
        owned[found.value] = row
        owner = ((index[row] >> shift) * 0x9E3779B1 >> 16) & (k.integer("units") - 1)
        found.value = found.value + owner.equals(k.integer("unit")).unsigned()
    count = found.value
    with k.loop(0, count) as at:
        yield owned[at], owned[(at + ahead).at_most(count - 1)]


@contextmanager
def _each_row(k: Builder, ahead: int) -> Iterator[tuple[Value, Value]]:
    with k.loop(0, k.integer("count")) as row:
        yield row, row + ahead


def _each_vector(k: Builder, width: int, ops: int, body: Callable[[Value | int, int], None]) -> None:
    """Calls `body` with each vector's first column and its number of features. Short bodies are unrolled."""
    whole = width - width % LANES
    vectors = max(1, min(4, _MAX_UNROLLED_OPS // ops))
    looped = whole - whole % (vectors * LANES) if whole >= 2 * vectors * LANES else 0
    if looped:
        with k.loop(0, looped, vectors * LANES) as column:
            for vector in range(vectors):
                body(column + vector * LANES, LANES)
    for start in range(looped, width, LANES):
        body(start, min(LANES, width - start))


def sweep(k: Builder, spec: Sweep) -> None:
    """For each row, computes the scalars and then walks along the features."""
    width = spec.width
    lanes = 0 if width == 1 else min(LANES, lanes_for(width))
    nodes = walk(*(write.value for write in spec.writes))
    ahead = max(2, min(_MAX_ROWS_AHEAD, _PREFETCH_BYTES // (4 * width)))
    scatters = spec.writes[0].action in _SCATTERS

    def row_of(place: int, dtype: str, row: Value | None, is_looked_up: bool) -> Array:
        array = k.array(str(place), "uint16" if dtype == BITS else dtype)
        if row is None:
            return array
        return array + (k.array(f"{place} index", "int32")[row] if is_looked_up else row) * k.integer(
            f"{place} stride"
        )

    def read_at(place: int, read: Input, row: Value) -> Array:
        own = None if read.domain is Domain.SHARED else row
        return row_of(place, read.dtype, own, read.domain is Domain.SOURCE)

    def write_at(place: int, write: Write, row: Value) -> Array:
        is_one_row = write.action in (Action.COLUMN_SUM, Action.COLUMN_SQUARES)
        return row_of(place, write.dtype, None if is_one_row else row, scatters)

    if scatters:  # few cache lines then hold rows of two owners
        shift = max(_MIN_OWNED_ROWS if width % LANES else 1, LINE_BYTES // width).bit_length() - 1
        rows = _each_owned_row(k, k.array(f"{len(spec.reads)} index", "int32"), shift, ahead)
    else:
        rows = _each_row(k, ahead)
    with rows as (row, later):
        reads = {read: read_at(place, read, row) for place, read in enumerate(spec.reads)}
        outs = [write_at(place, write, row) for place, write in enumerate(spec.writes, len(reads))]
        to_read = [
            read_at(place, read, later)
            for place, read in enumerate(spec.reads)
            if read in spec.uncached and read.wide and not read.width and read.dtype != BITS
        ]
        to_write = [
            write_at(place, write, later)
            for place, write in enumerate(spec.writes, len(reads))
            if scatters or (write.is_uncached and width > 1)
        ]
        scalars: dict[Expr, Value] = {
            read: _load(k, at, read, 0, 0, 1) for read, at in reads.items() if not read.wide
        }
        for node in nodes:
            if not node.wide:
                _value(k, node, scalars)
        totals = [
            k.variable(k.constant(_STARTS[write.action], "float32").broadcast(lanes))
            if write.action in _STARTS
            else None
            for write in spec.writes
        ]

        def vector(column: Value | int, count: int) -> None:
            for array in to_read:
                (array + column).prefetch()
            for array in to_write:
                (array + column).prefetch(for_writing=True)
            known = scalars | {
                read: _load_heads(at, width // read.width, column, lanes, count)
                if read.width
                else _load(k, at, read, column, lanes, count)
                for read, at in reads.items()
                if read.wide
            }
            for write, out, total in zip(spec.writes, outs, totals, strict=True):
                value = _value(k, write.value, known).broadcast(lanes)
                if write.action in (Action.SCATTER_MAX, Action.SCATTER_MIN):
                    _scatter_extreme(write, out + column, out + column + width, value, count)
                else:
                    _write(write, out + column, value, count, total)

        _each_vector(k, width, 2 * sum(node.wide for node in nodes) + 1, vector)
        for write, out, total in zip(spec.writes, outs, totals, strict=True):
            if total:
                is_sum = write.action is Action.FEATURE_SUM
                out[0] = sum_lanes([total.value]) if is_sum else _largest_lane(total.value)


def product(k: Builder, spec: Product) -> None:
    panels = Panels.of(k.target, spec.width, sparse=False)
    dense.multiply_rows(k, False, panels, (spec.depth,), dense.RUN, Lookahead(k).for_tile)


def outer_product(k: Builder, spec: OuterProduct) -> None:
    """Adds left.T @ right to sums whose rows are padded to whole vectors."""
    panels = Panels.of(k.target, spec.width, sparse=False)
    lanes = panels.lanes
    left, right, sums = (k.array(str(place), "float32") for place in range(3))
    lookahead = Lookahead(k)

    def tile(column: Value, counts: list[int], feature: Value | int, height: int) -> None:
        totals = [dense.zeros(k, lanes, len(counts)) for _ in range(height)]
        ahead = lookahead.for_tile(k.integer("count"))
        with k.loop(0, k.integer("count")) as row:
            ahead(row).prefetch(level=2)
            start = right + row * k.integer("1 stride") + column
            factors = [(start + v * lanes).load(lanes, count) for v, count in enumerate(counts)]
            for i, variables in enumerate(totals):
                value = (left + row * k.integer("0 stride") + feature)[i]
                for total, factor in zip(variables, factors, strict=True):
                    total.value = total.value.plus_product(value, factor)
        for i, variables in enumerate(totals):
            into = sums + (feature + i) * padded_width(spec.width) + column
            dense.add_into(into, *(total.value for total in variables))

    def panel(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = dense.tile_height(k, len(counts))
        tiles = functools.partial(tile, column, counts)
        if spec.depth >= height:
            with k.loop(0, spec.depth - spec.depth % height, height) as feature:
                tiles(feature, height)
        if rest := spec.depth % height:
            tiles(spec.depth - rest, rest)

    panels.each(k, panel)
