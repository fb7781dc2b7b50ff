"""Stages in the IR. `passes/stages.py` schedules one, and `backends/cpu/stage_runner.py` runs it.

A *stage* computes several results over one set of rows. It takes a block of rows through all of its steps while the
block is in cache, so the values between the steps never exist whole.
"""

import enum
from dataclasses import dataclass

from edgefuse.ir.expressions import Expr, Input

LANES = 16  # of a sweep's vectors on every CPU, so that a sum over features has the same bits on all


def padded_width(width: int) -> int:
    """The length of a row of scratch or of partial sums: whole cache lines."""
    return -(-width // 16) * 16


class Space(enum.Enum):
    """Which part of a buffer a step works on."""

    ROWS = enum.auto()  # a tensor with a row for each of the stage's
    WHOLE = enum.auto()  # a table that an index picks from, a shared row, or a weight
    BLOCK = enum.auto()  # one thread's scratch, which holds the current block
    CHUNK = enum.auto()  # scratch that all threads share, and that holds the rows which await the scatters
    SEGMENT = enum.auto()  # partial sums, of which each segment of the rows has its own


@dataclass(eq=False)
class Buffer:
    space: Space
    stride: int  # in elements, from one row to the next, or from one segment to the next
    dtype: str = "float32"
    slot: int = -1  # among the addresses of a call; scratch has none
    index: int | None = None  # the slot of the index that picks its rows


@dataclass(frozen=True)
class Place:
    """A buffer, from one of its columns on."""

    buffer: Buffer
    column: int = 0
    # If given, a row has one element for each, which a sweep repeats over that head's features.
    heads: int = 0

    def shifted(self, columns: int) -> "Place":
        return Place(self.buffer, self.column + columns)


class Action(enum.Enum):
    """What a sweep does with a value's row."""

    STORE = enum.auto()
    STREAM = enum.auto()  # stores it past the caches
    FEATURE_SUM = enum.auto()
    FEATURE_MAX = enum.auto()
    COLUMN_SUM = enum.auto()
    COLUMN_SQUARES = enum.auto()
    SCATTER_SUM = enum.auto()
    SCATTER_MAX = enum.auto()
    SCATTER_MIN = enum.auto()


@dataclass(frozen=True)
class Write:
    action: Action
    value: Expr
    dtype: str
    # It goes to a tensor, or to a chunk that other cores have read, whose lines must first be fetched.
    is_uncached: bool


@dataclass(frozen=True)
class Sweep:
    """One pass over a block, for elementwise values of one width and the scalars that they use.

    A read on the SOURCE domain looks its rows up in a table. A wide one that states its width has so many heads.
    """

    width: int
    reads: tuple[Input, ...]
    uncached: frozenset[Input]  # those that come from main memory
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Product:
    """A block times a weight. Its places are the block, the weight and the result."""

    depth: int
    width: int


@dataclass(frozen=True)
class OuterProduct:
    """Adds left.T @ right of a block to a sum. Its places are those three."""

    depth: int
    width: int


@dataclass(frozen=True)
class Permutation:
    """Copies these columns of a block, side by side. Its places are the block and the result."""

    source_width: int
    columns: tuple[int, ...]

    @property
    def width(self) -> int:
        return len(self.columns)


@dataclass(frozen=True)
class Step:
    kernel: Sweep | Product | OuterProduct | Permutation
    places: tuple[Place, ...]  # for a sweep: one for each read, and then one for each write


@dataclass(frozen=True)
class Stage:
    """Threads share the rows for `steps`. For `scatters` they share the results' rows, so each sum has one order."""

    steps: tuple[Step, ...]
    scatters: tuple[Step, ...]
    results: tuple[Buffer, ...]
    chunk_buffers: tuple[Buffer, ...]
