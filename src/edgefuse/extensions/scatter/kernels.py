"""The kernels that `runner.py` launches, between a contiguous [batches, length, width] and [batches, rows, width]."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from edgefuse.extensions.scatter.loops import PANEL, Loops, Piece, Variant

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

MIN_PARALLEL_COLUMNS = 8  # threads gain nothing from sharing narrower rows, as each must read the whole index
_STAGED_POSITIONS = 512
_PREFETCH_POSITIONS = 8


def scatter_rows(k: Builder, variant: Variant) -> None:
    """Reduces src[position] into out[index[position]]. Each thread reads the whole index, and writes its own rows.

    With wide rows it first lists its own positions, without a branch, and can then prefetch their rows.
    Narrow rows must be one part.
    """
    loops = Loops(k, variant)
    index = k.array("index", "int64")
    with loops.tasks() as (batch, low, high):
        counts = k.array("extra", "int64") + batch * loops.rows

        def rows_of(position: Value, row: Value) -> tuple[Array, Array, Array]:
            return (
                loops.row("src", variant.dtype, batch * loops.length + position),
                loops.row("out", variant.arithmetic, batch * loops.rows + row),
                loops.row("extra", "int64", batch * loops.rows + row),
            )

        def accumulate(position: Value, row: Value) -> None:
            src, out, winners = rows_of(position, row)
            for piece in loops.all_pieces():
                so_far = piece.read(out)
                new = piece.read(src)
                piece.write(out, loops.combined(so_far, new))
                if variant.has_winners:
                    piece.write(winners, loops.wins(so_far, new).select(position, piece.read(winners)))
            if variant.reduce == "mean":
                counts[row] = counts[row] + 1

        def prefetch(position: Value, row: Value) -> None:
            for array in rows_of(position, row)[: 3 if variant.has_winners else 2]:
                with k.loop(0, loops.width.at_most(2 * PANEL), 64 // array.item_bytes) as column:
                    (array + column).prefetch()

        with k.loop(low, high) as row:
            _, out, winners = rows_of(k.constant(0), row)
            for piece in loops.all_pieces():
                piece.write(out, loops.start)
                if variant.has_winners:
                    piece.write(winners, loops.length)
            if variant.reduce == "mean":
                counts[row] = k.constant(0)

        if variant.has_panels or variant.remainder >= MIN_PARALLEL_COLUMNS:
            positions = k.local("int64", _STAGED_POSITIONS)
            rows = k.local("int64", _STAGED_POSITIONS)
            with k.loop(0, loops.length, _STAGED_POSITIONS) as first:
                count = k.variable(k.constant(0))
                with k.loop(first, (first + _STAGED_POSITIONS).at_most(loops.length)) as position:
                    row = index[position]
                    positions[count.value] = position
                    rows[count.value] = row
                    loops.fail_unless((row > -1) & (row < loops.rows))
                    count.value = ((low <= row) & (row < high)).unsigned() + count.value
                with k.loop(0, count.value) as turn:
                    ahead = (turn + _PREFETCH_POSITIONS).at_most(count.value - 1)
                    prefetch(positions[ahead], rows[ahead])
                    accumulate(positions[turn], rows[turn])
        else:
            with k.loop(0, loops.length) as position:
                row = index[position]
                with loops.checked((row > -1) & (row < loops.rows)):
                    accumulate(position, row)

        if variant.reduce in ("mean", "min", "max"):
            with k.loop(low, high) as row:
                _, out, _ = rows_of(k.constant(0), row)
                for piece in loops.all_pieces():
                    value = piece.read(out)
                    if variant.reduce == "mean":
                        piece.write(out, loops.averaged(value, counts[row]))
                    else:
                        piece.write(out, value.equals(loops.start).select(loops.zero, value))


def reduce_segments(k: Builder, variant: Variant, loops: Loops | None = None) -> None:
    """out[row] reduces the terms at index[row] : index[row + 1], a panel at a time in registers. An empty row gives 0.

    A term is a row of `src`, unless the given `loops` say otherwise.
    """
    loops = loops or Loops(k, variant)
    with loops.segments() as (batch, row, first, end):
        for pieces in loops.panels():
            totals = [k.variable(loops.start.broadcast(piece.lanes)) for piece in pieces]
            winners = [
                k.variable(loops.length.broadcast(each.lanes)) for each in pieces if variant.has_winners
            ]
            with k.loop(first, end) as position:
                read = loops.term(batch, position)
                for number, piece in enumerate(pieces):
                    so_far = totals[number].value
                    new = read(piece)
                    totals[number].value = loops.combined(so_far, new)
                    if variant.has_winners:
                        winners[number].value = loops.wins(so_far, new).select(
                            position, winners[number].value
                        )
            for number, piece in enumerate(pieces):
                total = loops.averaged(totals[number].value, end - first)
                if variant.reduce in ("min", "max"):
                    total = (first < end).select(total, loops.zero)
                piece.write(loops.row("out", variant.arithmetic, batch * loops.rows + row), total)
                if variant.has_winners:
                    piece.write(loops.row("extra", "int64", batch * loops.rows + row), winners[number].value)


def spread_segments(k: Builder, variant: Variant) -> None:
    """The transpose of a "sum" or a "mean": out[index[row] : index[row + 1]] = src[row], and 0 outside them all."""
    loops = Loops(k, variant)

    def fill(first: Value | int, end: Value, value_of: Callable[[Piece], Value]) -> None:
        for pieces in loops.panels():
            values = [value_of(piece) for piece in pieces]
            with k.loop(first, end) as position:
                for piece, value in zip(pieces, values, strict=True):
                    piece.write(loops.row("out", variant.dtype, batch * loops.length + position), value)

    with loops.segments() as (batch, row, first, end):
        src = loops.row("src", variant.dtype, batch * loops.rows + row)
        fill(first, end, lambda piece: loops.averaged(piece.read(src), end - first))
        with k.when(row.equals(0)):
            fill(0, first, lambda _: loops.zero)
        with k.when(row.equals(loops.rows - 1)):
            fill(end, loops.length, lambda _: loops.zero)
