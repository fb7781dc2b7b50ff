"""Clears the partial sums of a stage's totals and adds up their segments, for `runtime/stages.py` and `replay.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from edgefuse.backends.cpu import dense
from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import ColumnSum, Outer
from edgefuse.ir.stage import padded_width

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

MIN_PARALLEL_FLOATS = 1 << 15
_LANES = 16


class Sums(NamedTuple):
    """A total of [rows, width], whose partial sums have padded rows."""

    rows: int
    width: int
    partial_dtype: str
    dtype: str
    scale: float = 1.0

    @property
    def floats(self) -> int:
        """How many float32 would fill one segment."""
        return self.rows * padded_width(self.width) * (2 if self.partial_dtype == "float64" else 1)


def sums_of(value: Expr, scale: float = 1.0) -> Sums | None:
    """None for a value that has no partial sums. Only an outer product takes a scale."""
    if isinstance(value, ColumnSum):
        return Sums(1, value.width, "float64", value.dtype)
    if isinstance(value, Outer):
        left, right = value.factors
        return Sums(left.width, right.width, "float32", "float32", scale)
    return None


def clear(k: Builder) -> None:
    """So many cache "lines" from "start" on."""
    lines, chunks = map(k.integer, ("lines", "chunks"))
    with k.claim(chunks) as chunk:
        first = lines * chunk // chunks
        count = lines * (chunk + 1) // chunks - first
        dense.clear(k, k.array("start", "float32") + first * _LANES, count * _LANES)


def add_segments(k: Builder, totals: tuple[Sums, ...]) -> None:
    """For each total, adds its "segments" in their order. They lie one after the other, from "start" on."""
    segments, chunks = map(k.integer, ("segments", "chunks"))
    with k.claim(chunks) as chunk:
        start = k.array("start", "float32")
        for at, total in enumerate(totals):
            with k.loop(chunk * total.rows // chunks, (chunk + 1) * total.rows // chunks) as row:
                sums = start.viewed(total.partial_dtype) + row * padded_width(total.width)
                _add_row(k, total, sums, k.array(str(at), total.dtype) + row * total.width)
            start = start + segments * total.floats


def _add_row(k: Builder, total: Sums, sums: Array, out: Array) -> None:
    stride = total.rows * padded_width(total.width)
    whole = total.width - total.width % _LANES

    def vector(column: Value | int, count: int) -> None:
        found = k.variable((sums + column).load(_LANES, _LANES))
        with k.loop(1, k.integer("segments")) as segment:
            found.value = found.value + (sums + segment * stride + column).load(_LANES, _LANES)
        (out + column).store(found.value if total.scale == 1 else found.value * total.scale, count)

    if whole:
        with k.loop(0, whole, _LANES) as column:
            vector(column, _LANES)
    if whole < total.width:
        vector(whole, total.width - whole)
