"""The arguments and loops that the kernels of the scatters and of the sparse products share.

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
_ARGUMENTS = ("failed", *_BUFFERS, "batches", "length", "rows", "width", "parts", "index_step")
FAILED = 1  # its place in the block that a launch returns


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


class Piece(NamedTuple):
    """Adjacent columns that fit one vector."""

    column: Value | int
    lanes: int  # 0 for a scalar
    columns: int

    def read(self, row: Array) -> Value:
        return (row + self.column).load(self.lanes, self.columns)

    def write(self, row: Array, value: Value) -> None:
        (row + self.column).store(value.broadcast(self.lanes), self.columns)


class Loops:
    def __init__(self, k: Builder, variant: Variant) -> None:
        self.k = k
        self.variant = variant
        for name in _ARGUMENTS:
            k.integer(name)
        self.length = k.integer("length")
        self.rows = k.integer("rows")
        self.width = k.integer("width") if variant.has_panels else k.constant(variant.remainder)
        self.start, self.zero = (k.constant(number, variant.arithmetic) for number in (variant.start, 0))
        self.max_lanes = k.target.vector_bytes // (8 if "64" in variant.dtype else 4)

    def row(self, name: str, dtype: str, number: Value) -> Array:
        return self.k.array(name, dtype) + number * self.width

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, Value, Value]]:
        """A batch, and the bounds of a range of its rows."""
        parts = self.k.integer("parts")
        with self.k.claim(self.k.integer("batches") * parts) as task:
            batch = task // parts
            part = task - batch * parts
            yield batch, self.rows * part // parts, self.rows * (part + 1) // parts

    @contextmanager
    def segments(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A batch, a row, and the bounds of the row's positions. The body runs only if they are valid."""
        with self.tasks() as (batch, low, high), self.k.loop(low, high) as row:
            pointers = self.k.array("index", "int64") + batch * self.k.integer("index_step")
            first = pointers[row]
            end = pointers[row + 1]
            with self.checked((first > -1) & (first <= end) & (end <= self.length)):
                yield batch, row, first, end

    def term(self, batch: Value, position: Value) -> Callable[[Piece], Value]:
        """A function that reads what this position contributes to its segment."""
        src = self.row("src", self.variant.dtype, batch * self.length + position)
        return lambda piece: piece.read(src)

    def pieces(self, first: Value | int, count: int) -> list[Piece]:
        """Powers of two, which need no masks, since a masked store stalls the next load of its row."""
        found = []
        done = 0
        while done < count:
            lanes = min(self.max_lanes, 1 << (count - done).bit_length() - 1)
            found.append(Piece(first + done, lanes if lanes > 1 else 0, lanes))
            done += lanes
        return found

    def panels(self) -> Iterator[list[Piece]]:
        """The body of a `for` over this is emitted once in a loop over whole panels, and once for the remainder."""
        whole = self.width - self.variant.remainder if self.variant.has_panels else 0
        if self.variant.has_panels:
            with self.k.loop(0, whole, PANEL) as first:
                yield self.pieces(first, PANEL)
        if self.variant.remainder:
            yield self.pieces(whole, self.variant.remainder)

    def all_pieces(self) -> Iterator[Piece]:
        for pieces in self.panels():
            yield from pieces

    def combined(self, so_far: Value, new: Value) -> Value:
        if self.variant.reduce in ("min", "max"):
            return self.wins(so_far, new).select(new, so_far)
        return so_far * new if self.variant.reduce == "mul" else so_far + new

    def wins(self, so_far: Value, new: Value) -> Value:
        return new > so_far if self.variant.reduce == "max" else new < so_far

    def averaged(self, value: Value, count: Value) -> Value:
        """Divides only in a mean, where a count of 0 divides as 1."""
        is_mean = self.variant.reduce == "mean"
        return value / (count > 0).select(count, 1).converted(self.zero) if is_mean else value

    def fail_unless(self, is_valid: Value) -> None:
        with self.k.when(is_valid.equals(0)):
            self.k.block[FAILED] = self.k.constant(1)

    @contextmanager
    def checked(self, is_valid: Value) -> Iterator[None]:
        """Runs the body if the condition holds, and otherwise fails."""
        with self.k.when(is_valid):
            yield
        self.fail_unless(is_valid)
