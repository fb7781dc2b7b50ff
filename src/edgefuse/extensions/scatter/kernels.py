"""The CPU kernels that `runner.py` launches, between a contiguous [batches, length, width] and [batches, rows, width].

An index is seldom seen twice, so nothing is sorted or kept. A kernel loads each index once, checks it and follows
only that copy; a bad one sets `failed`. Every row is reduced in the order of its positions, so the bits do not depend
on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

PANEL = 64  # columns; a kernel is compiled for the width's remainder, and loops over whole panels
# `extra` holds winners, or the group sizes of a mean. `index_step` leads from one batch's pointers to the next's.
_BUFFERS = ("src", "index", "out", "extra")
ARGUMENTS = (*_BUFFERS, "batches", "length", "rows", "width", "parts", "index_step", "failed")
MIN_PARALLEL_COLUMNS = 8  # threads gain nothing from sharing narrower rows, as each must read the whole index
_STAGED_POSITIONS = 512
_PREFETCH_POSITIONS = 8


class Variant(NamedTuple):
    dtype: str
    reduce: str  # "sum", "mean", "mul", "min" or "max"
    start: float  # the value of a row before its first position
    has_winners: bool
    has_panels: bool
    remainder: int

    @property
    def arithmetic(self) -> str:
        return "float32" if self.dtype in ("float16", "bfloat16") else self.dtype


class _Piece(NamedTuple):
    """Adjacent columns that fit one vector."""

    column: Value | int
    lanes: int  # 0 for a scalar

    def read(self, row: Array) -> Value:
        return (row + self.column).load(self.lanes, self.lanes)

    def write(self, row: Array, value: Value) -> None:
        (row + self.column).store(value.broadcast(self.lanes), self.lanes)


class _Loops:
    """The arguments that all the kernels share, and their loops."""

    def __init__(self, k: Builder, variant: Variant) -> None:
        self._k = k
        self._variant = variant
        for name in ARGUMENTS:
            k.integer(name)
        self.length, self.rows = k.integer("length"), k.integer("rows")
        self.width = k.integer("width") if variant.has_panels else k.constant(variant.remainder)
        self.start, self.zero = (k.constant(number, variant.arithmetic) for number in (variant.start, 0))

    def row(self, name: str, dtype: str, number: Value) -> Array:
        return self._k.array(name, dtype) + number * self.width

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, Value, Value]]:
        """A batch, and the bounds of a range of its rows."""
        parts = self._k.integer("parts")
        with self._k.claim(self._k.integer("batches") * parts) as task:
            batch = task // parts
            part = task - batch * parts
            yield batch, self.rows * part // parts, self.rows * (part + 1) // parts

    def for_panels(self, body: Callable[[list[_Piece]], None]) -> None:
        """Pieces are powers of two and need no masks, since a masked store stalls the next load of its row."""
        variant = self._variant
        max_lanes = self._k.target.vector_bytes // (8 if "64" in variant.dtype else 4)

        def pieces(first: Value | int, count: int) -> list[_Piece]:
            found = []
            done = 0
            while done < count:
                lanes = min(max_lanes, 1 << (count - done).bit_length() - 1)
                found.append(_Piece(first + done, lanes if lanes > 1 else 0))
                done += lanes
            return found

        whole = self.width - variant.remainder if variant.has_panels else 0
        if variant.has_panels:
            with self._k.loop(0, whole, PANEL) as first:
                body(pieces(first, PANEL))
        if variant.remainder:
            body(pieces(whole, variant.remainder))

    def for_pieces(self, body: Callable[[_Piece], None]) -> None:
        def each(pieces: list[_Piece]) -> None:
            for piece in pieces:
                body(piece)

        self.for_panels(each)

    def combined(self, so_far: Value, new: Value) -> Value:
        if self._variant.reduce in ("min", "max"):
            return self.wins(so_far, new).select(new, so_far)
        return so_far * new if self._variant.reduce == "mul" else so_far + new

    def wins(self, so_far: Value, new: Value) -> Value:
        return new > so_far if self._variant.reduce == "max" else new < so_far

    def divisor(self, count: Value) -> Value:
        return (count > 0).select(count, 1).converted(self.zero)

    def fail_unless(self, is_valid: Value) -> None:
        with self._k.when(is_valid.equals(0)):
            self._k.block[len(ARGUMENTS)] = self._k.constant(1)

    @contextmanager
    def segment(self, batch: Value, row: Value) -> Iterator[tuple[Value, Value]]:
        """The bounds of a row's positions. The body runs only if they are valid."""
        pointers = self._k.array("index", "int64") + batch * self._k.integer("index_step")
        first, end = pointers[row], pointers[row + 1]
        is_valid = (first > -1) & (first <= end) & (end <= self.length)
        self.fail_unless(is_valid)
        with self._k.when(is_valid):
            yield first, end


def scatter_rows(k: Builder, variant: Variant) -> None:
    """Reduces src[position] into out[index[position]]. Each thread reads the whole index, and writes its own rows.

    With wide rows it first lists its own positions, without a branch, and can then prefetch their rows.
    Narrow rows must be one part.
    """
    loops = _Loops(k, variant)
    index = k.array("index", "int64")
    with loops.tasks() as (batch, low, high):
        counts = k.array("extra", "int64") + batch * loops.rows

        def rows_of(position: Value, row: Value) -> tuple[Array, Array, Array]:
            return (
                loops.row("src", variant.dtype, batch * loops.length + position),
                loops.row("out", variant.arithmetic, batch * loops.rows + row),
                loops.row("extra", "int64", batch * loops.rows + row),
            )

        def clear(row: Value) -> None:
            _, out, winners = rows_of(k.constant(0), row)
            loops.for_pieces(lambda piece: piece.write(out, loops.start))
            if variant.has_winners:
                loops.for_pieces(lambda piece: piece.write(winners, loops.length))
            if variant.reduce == "mean":
                counts[row] = k.constant(0)

        def accumulate(position: Value, row: Value) -> None:
            src, out, winners = rows_of(position, row)

            def update(piece: _Piece) -> None:
                so_far, new = piece.read(out), piece.read(src)
                piece.write(out, loops.combined(so_far, new))
                if variant.has_winners:
                    piece.write(winners, loops.wins(so_far, new).select(position, piece.read(winners)))

            loops.for_pieces(update)
            if variant.reduce == "mean":
                counts[row] = counts[row] + 1

        def prefetch(position: Value, row: Value) -> None:
            for array in rows_of(position, row)[: 3 if variant.has_winners else 2]:
                with k.loop(0, loops.width.at_most(2 * PANEL), 64 // array.item_bytes) as column:
                    (array + column).prefetch()

        def is_valid(row: Value) -> Value:
            return (row > -1) & (row < loops.rows)

        with k.loop(low, high) as row:
            clear(row)
        if variant.has_panels or variant.remainder >= MIN_PARALLEL_COLUMNS:
            positions, rows = k.local("int64", _STAGED_POSITIONS), k.local("int64", _STAGED_POSITIONS)
            with k.loop(0, loops.length, _STAGED_POSITIONS) as first:
                count = k.variable(k.constant(0))
                with k.loop(first, (first + _STAGED_POSITIONS).at_most(loops.length)) as position:
                    row = index[position]
                    positions[count.value], rows[count.value] = position, row
                    loops.fail_unless(is_valid(row))
                    count.value = ((low <= row) & (row < high)).unsigned() + count.value
                with k.loop(0, count.value) as turn:
                    ahead = (turn + _PREFETCH_POSITIONS).at_most(count.value - 1)
                    prefetch(positions[ahead], rows[ahead])
                    accumulate(positions[turn], rows[turn])
        else:
            with k.loop(0, loops.length) as position:
                row = index[position]
                with k.when(is_valid(row)):
                    accumulate(position, row)
                loops.fail_unless(is_valid(row))

        def finish(piece: _Piece) -> None:
            value = piece.read(out)
            if variant.reduce == "mean":
                piece.write(out, value / loops.divisor(counts[row]))
            else:
                piece.write(out, value.equals(loops.start).select(loops.zero, value))

        if variant.reduce in ("mean", "min", "max"):
            with k.loop(low, high) as row:
                out = rows_of(k.constant(0), row)[1]
                loops.for_pieces(finish)


def reduce_segments(k: Builder, variant: Variant) -> None:
    """out[row] reduces src[index[row] : index[row + 1]], a panel at a time in registers. An empty row gives 0."""
    loops = _Loops(k, variant)

    def reduce_panel(pieces: list[_Piece]) -> None:
        values = [k.variable(loops.start.broadcast(piece.lanes)) for piece in pieces]
        winners = [k.variable(loops.length.broadcast(piece.lanes)) for piece in pieces if variant.has_winners]
        with k.loop(first, end) as position:
            src = loops.row("src", variant.dtype, batch * loops.length + position)
            for number, piece in enumerate(pieces):
                so_far, new = values[number].value, piece.read(src)
                values[number].value = loops.combined(so_far, new)
                if variant.has_winners:
                    winners[number].value = loops.wins(so_far, new).select(position, winners[number].value)
        for number, piece in enumerate(pieces):
            value = values[number].value
            if variant.reduce == "mean":
                value = value / loops.divisor(end - first)
            elif variant.reduce != "sum":
                value = (first < end).select(value, loops.zero)
            piece.write(loops.row("out", variant.arithmetic, batch * loops.rows + row), value)
            if variant.has_winners:
                piece.write(loops.row("extra", "int64", batch * loops.rows + row), winners[number].value)

    with (
        loops.tasks() as (batch, low, high),
        k.loop(low, high) as row,
        loops.segment(batch, row) as (first, end),
    ):
        loops.for_panels(reduce_panel)


def spread_segments(k: Builder, variant: Variant) -> None:
    """The transpose of a "sum" or a "mean": out[index[row] : index[row + 1]] = src[row], and 0 outside them all."""
    loops = _Loops(k, variant)

    def fill(first: Value | int, end: Value, value_of: Callable[[_Piece], Value]) -> None:
        def fill_panel(pieces: list[_Piece]) -> None:
            values = [value_of(piece) for piece in pieces]
            with k.loop(first, end) as position:
                for piece, value in zip(pieces, values, strict=True):
                    piece.write(loops.row("out", variant.dtype, batch * loops.length + position), value)

        loops.for_panels(fill_panel)

    def share(piece: _Piece) -> Value:
        value = piece.read(loops.row("src", variant.dtype, batch * loops.rows + row))
        return value / loops.divisor(end - first) if variant.reduce == "mean" else value

    with (
        loops.tasks() as (batch, low, high),
        k.loop(low, high) as row,
        loops.segment(batch, row) as (first, end),
    ):
        fill(first, end, share)
        with k.when(row.equals(0)):
            fill(0, first, lambda _: loops.zero)
        with k.when(row.equals(loops.rows - 1)):
            fill(end, loops.length, lambda _: loops.zero)
