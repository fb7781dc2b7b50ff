"""Kernels for a CSR matrix times a dense one that need no layout and no tuning. `row_products.py` launches them.

A product is a reduction of segments whose terms are weight[entry] * src[columns[entry]]. Its gradients run on one
thread, since rows share columns, and read the result's gradient from `out`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from edgefuse.extensions.scatter.kernels import reduce_segments
from edgefuse.extensions.scatter.loops import Loops, Piece, Variant

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value


class _MatrixLoops(Loops):
    def __init__(self, k: Builder, variant: Variant, is_weighted: bool) -> None:
        super().__init__(k, variant)
        self._is_weighted = is_weighted
        for name in ("sources", "columns", "weight", "own_columns", "src_gradient", "weight_gradient"):
            k.integer(name)
        self._last_source = k.integer("sources") - 1
        pointers = k.array("index", "int64")
        self.fail_unless(pointers[0].equals(0) & pointers[self.rows].equals(self.length))

    def pieces(self, first: Value | int, count: int) -> list[Piece]:
        """Whole vectors, the last under a mask, so that an entry takes the fewest loads."""
        lanes = self.max_lanes
        return [Piece(first + at, lanes, min(lanes, count - at)) for at in range(0, count, lanes)]

    def column(self, entry: Value) -> Value:
        """A bad one fails, and reads as 0. So `src` needs a row."""
        column = self.k.array("columns", "int64")[entry]
        is_valid = (column | (self._last_source - column)) > -1
        self.fail_unless(is_valid)
        return is_valid.select(column, 0)

    def weighted(self, value: Value, entry: Value) -> Value:
        return value * self.k.array("weight", self.variant.dtype)[entry] if self._is_weighted else value

    def term(self, batch: Value, position: Value) -> Callable[[Piece], Value]:
        src = self.row("src", self.variant.dtype, self.column(position))
        return lambda piece: self.weighted(piece.read(src), position)

    def add_gradients(
        self, entry: Value, column: Value, gradients: dict[Piece, Value], of_src: bool, of_weight: bool
    ) -> None:
        """Adds what these pieces of a row's gradient owe to one of its entries."""
        dtype = self.variant.dtype
        products = []
        for piece, gradient in gradients.items():
            if of_weight:
                products.append(gradient * piece.read(self.row("src", dtype, column)))
            if of_src:
                total = self.row("src_gradient", dtype, column)
                piece.write(total, piece.read(total) + self.weighted(gradient, entry))
        if of_weight:
            total = self.k.array("weight_gradient", dtype)
            total[entry] = total[entry] + _sum_of_lanes(sum(products[1:], products[0]))


def _sum_of_lanes(vector: Value) -> Value:
    while (half := vector.lanes // 2) > 1:
        vector = vector.pick(list(range(half))) + vector.pick(list(range(half, 2 * half)))
    return vector.lane(0) + vector.lane(1) if vector.lanes else vector


def product(k: Builder, variant: Variant, is_weighted: bool) -> None:
    reduce_segments(k, variant, _MatrixLoops(k, variant, is_weighted))


def sum_gradients(k: Builder, variant: Variant, is_weighted: bool, *wanted: bool) -> None:
    loops = _MatrixLoops(k, variant, is_weighted)
    with loops.segments() as (_, row, first, end):
        incoming = loops.row("out", variant.dtype, row)
        for pieces in loops.panels():
            gradients = {piece: loops.averaged(piece.read(incoming), end - first) for piece in pieces}
            with k.loop(first, end) as entry:
                loops.add_gradients(entry, loops.column(entry), gradients, *wanted)


def extreme_gradients(k: Builder, variant: Variant, is_weighted: bool, *wanted: bool) -> None:
    """It copies the columns as it checks them, since one entry wins many features."""
    loops = _MatrixLoops(k, variant, is_weighted)
    own_columns = k.array("own_columns", "int64")
    with k.loop(0, loops.length) as entry:
        own_columns[entry] = loops.column(entry)
    with k.loop(0, loops.rows) as row, k.loop(0, loops.width) as feature:
        entry = loops.row("extra", "int64", row)[feature]
        with k.when(entry < loops.length):
            gradient = loops.row("out", variant.dtype, row)[feature]
            loops.add_gradients(entry, own_columns[entry], {Piece(feature, 0, 1): gradient}, *wanted)
