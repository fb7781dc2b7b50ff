"""Kernels for a CSR matrix times a dense one that need no layout and no tuning. `row_products.py` launches them.

They take the width at run time, and are compiled only for its remainder past whole panels of four vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

VECTORS_PER_PANEL = 4


class _Panels:
    """Cuts a row of features into panels, and those into vectors, each an offset and a number of lanes in use."""

    def __init__(self, k: Builder, dtype: str, remainder: int) -> None:
        self._k = k
        self._remainder = remainder
        self.width = k.integer("width")
        self.lanes = k.target.vector_bytes // np.dtype(dtype).itemsize

    def each(self, body: Callable[[list[tuple[Value, int]]], None]) -> None:
        whole = self.width - self._remainder
        size = VECTORS_PER_PANEL * self.lanes
        with self._k.loop(0, whole, size) as start:
            body(self._vectors(start, size))
        if self._remainder:
            body(self._vectors(whole, self._remainder))

    def _vectors(self, start: Value, size: int) -> list[tuple[Value, int]]:
        return [(start + at, min(self.lanes, size - at)) for at in range(0, size, self.lanes)]


def _divisor(first: Value, last: Value, like: Value) -> Value:
    return (first < last).select(last - first, 1).converted(like)


def product(k: Builder, dtype: str, remainder: int, reduce: str, weighted: bool, with_winners: bool) -> None:
    """out[row] = reduce of weight[entry] * x[columns[entry]], and for a min or max the entry that won."""
    pointers, columns = k.array("pointers", "int64"), k.array("columns", "int64")
    x, out = k.array("x", dtype), k.array("out", dtype)
    panels = _Panels(k, dtype, remainder)
    lanes = panels.lanes
    is_extreme = reduce in ("min", "max")
    limits = np.finfo(dtype)
    initial = k.constant({"min": float(limits.max), "max": float(limits.min)}.get(reduce, 0.0), dtype)
    with k.share(k.integer("rows")) as row:
        first, last = pointers[row], pointers[row + 1]

        def panel(vectors: list[tuple[Value, int]]) -> None:
            totals = [k.variable(initial.broadcast(lanes)) for _ in vectors]
            winners = [k.variable(k.integer("entries").broadcast(lanes)) for _ in vectors]
            with k.loop(first, last) as entry:
                source = x + columns[entry] * panels.width
                for (offset, count), total, winner in zip(vectors, totals, winners, strict=True):
                    term = (source + offset).load(lanes, count)
                    term = term * k.array("weight", dtype)[entry] if weighted else term
                    if is_extreme:
                        wins = term > total.value if reduce == "max" else term < total.value
                        updated = wins.select(term, total.value), wins.select(entry, winner.value)
                        total.value, winner.value = updated
                    else:
                        total.value = total.value + term
            for (offset, count), total, winner in zip(vectors, totals, winners, strict=True):
                result = total.value
                place = row * panels.width + offset
                if is_extreme:
                    result = (first < last).select(result, 0.0)
                elif reduce == "mean":
                    result = result / _divisor(first, last, initial)
                (out + place).store(result, count)
                if with_winners:
                    (k.array("winners", "int64") + place).store(winner.value, count)

        panels.each(panel)


def sum_gradients(
    k: Builder, dtype: str, remainder: int, is_mean: bool, weighted: bool, of_x: bool, of_weight: bool
) -> None:
    """Adds to the gradients of x and of the weights. Rows share columns, so it runs on one thread."""
    pointers, columns = k.array("pointers", "int64"), k.array("columns", "int64")
    panels = _Panels(k, dtype, remainder)
    zero = k.constant(0.0, dtype)
    lanes = panels.lanes
    with k.loop(0, k.integer("rows")) as row:
        first, last = pointers[row], pointers[row + 1]

        def panel(vectors: list[tuple[Value, int]]) -> None:
            incoming = [
                (k.array("gradient", dtype) + (row * panels.width + at)).load(lanes, n) for at, n in vectors
            ]
            if is_mean:
                incoming = [each / _divisor(first, last, zero) for each in incoming]
            with k.loop(first, last) as entry:
                start = columns[entry] * panels.width
                dot = zero.broadcast(lanes)
                for (offset, count), gradient in zip(vectors, incoming, strict=True):
                    if of_weight:
                        dot = dot + gradient * (k.array("x", dtype) + (start + offset)).load(lanes, count)
                    if of_x:
                        total = k.array("x_gradient", dtype) + (start + offset)
                        term = gradient * k.array("weight", dtype)[entry] if weighted else gradient
                        total.store(total.load(lanes, count) + term, count)
                if of_weight:
                    weight_gradient = k.array("weight_gradient", dtype)
                    weight_gradient[entry] = weight_gradient[entry] + _sum_of_lanes(dot)

        panels.each(panel)


def _sum_of_lanes(vector: Value) -> Value:
    while (half := vector.lanes // 2) > 1:
        vector = vector.pick(list(range(half))) + vector.pick(list(range(half, 2 * half)))
    return vector.lane(0) + vector.lane(1)


def extreme_gradients(k: Builder, dtype: str, weighted: bool, of_x: bool, of_weight: bool) -> None:
    """As `sum_gradients`, for the entries that won."""
    columns, winners, width = k.array("columns", "int64"), k.array("winners", "int64"), k.integer("width")
    with k.loop(0, k.integer("rows")) as row, k.loop(0, width) as feature:
        entry = winners[row * width + feature]
        gradient = k.array("gradient", dtype)[row * width + feature]
        with k.when(entry < k.integer("entries")):
            place = columns[entry] * width + feature
            if of_x:
                total = k.array("x_gradient", dtype)
                before = total[place]
                total[place] = before + (gradient * k.array("weight", dtype)[entry] if weighted else gradient)
            if of_weight:
                total = k.array("weight_gradient", dtype)
                total[entry] = total[entry] + gradient * k.array("x", dtype)[place]
