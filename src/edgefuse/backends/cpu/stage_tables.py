"""Compiles the steps of a stage into a table of kernel calls, and generates the loop that walks such a table.

`stage_runner.py` and `whole_graphs.py` differ in how they deal the rows out to the threads.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from edgefuse.backends.cpu import lookahead, shuffles, sweeps
from edgefuse.ir.stage import Buffer, OuterProduct, Permutation, Place, Product, Space, Step, Sweep
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

BLOCK_ROWS_FOR_PRODUCTS = 96  # this fixes the order of an outer product's sum
_BLOCK_ROWS = (192, 96, 48, 24, 12)
_MAX_BLOCK_BYTES = 24 << 10  # of scratch, for it to stay in the first cache
_GENERATORS: dict[type, Callable[..., None]] = {
    Sweep: sweeps.sweep,
    Product: sweeps.product,
    OuterProduct: sweeps.outer_product,
    Permutation: shuffles.permutation,
}


class Variable(enum.IntEnum):
    """A kernel's argument is an address of the call, plus a constant, plus a multiple of one of these."""

    FIRST = 0  # the block's first row
    FIRST_IN_CHUNK = 1
    COUNT = 2
    SCRATCH = 3
    SEGMENT = 4
    OWNER = 5  # a scatter writes only the rows of this one
    OWNERS = 6
    NEXT = 7  # the first row of the thread's next block


_Argument = tuple[int, int, int, int]  # a slot, the constant, the multiple and the variable
_NO_SLOT = -1  # the address before the first is 0


class Scratch(NamedTuple):
    """One thread's memory: the arguments of the current call, and then the buffers that hold a block."""

    block_rows: int
    offsets: dict[Buffer, int]
    nbytes: int


class Walker:
    """Part of a kernel, which each thread runs. It takes the next "scratch" for its own."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self._variables = k.local("int64", len(Variable))
        arrival = k.array("arrivals", "int64").fetch_add(1)
        self._scratch = k.integer("scratch") + arrival * k.integer("scratch bytes")
        self.set(Variable.SCRATCH, self._scratch)

    def set(self, variable: Variable, value: Value) -> None:
        self._variables[variable.value] = value

    def run(
        self, name: str, start: Value, stop: Value, following: Value, chunk_start: Value | int = 0
    ) -> None:
        """Takes the rows from `start` to `stop` through that table, block by block. The next ones are `following`."""
        k = self._k
        table = k.array(name, "int64")
        addresses = k.array("addresses", "int64")
        arguments = self._scratch.as_array("int64")
        with k.loop(start, stop, k.integer("block rows")) as first:
            after = first + k.integer("block rows")
            self.set(Variable.FIRST, first)
            self.set(Variable.FIRST_IN_CHUNK, first - chunk_start)
            self.set(Variable.NEXT, (after < stop).select(after, following))
            self.set(Variable.COUNT, after.at_most(stop) - first)
            with k.follow(table, k.constant(0), k.integer(f"{name} length")) as record:
                with k.loop(0, (table[record] - 2) >> 2) as at:
                    slot, constant, multiple, variable = (table[record + 2 + at * 4 + i] for i in range(4))
                    arguments[at + 1] = addresses[slot] + constant + multiple * self._variables[variable]
                k.call(table[record + 1], arguments)


def _item_bytes(buffer: Buffer) -> int:
    return getattr(torch, buffer.dtype).itemsize


def _number(value: int) -> _Argument:
    return _NO_SLOT, value, 0, 0


def _ahead(paces: dict[Buffer, int]) -> dict[str, _Argument]:
    """The arguments of a `Lookahead`. One without streams fetches the same line of scratch again and again."""
    given = {"streams": _number(len(paces))}
    for at in range(lookahead.MAX_STREAMS):
        given |= {f"ahead {at}": (_NO_SLOT, 0, 1, Variable.SCRATCH), f"pace {at}": _number(0)}
    for at, (buffer, pace) in enumerate(paces.items()):
        given[f"ahead {at}"] = (buffer.slot, 0, buffer.stride * _item_bytes(buffer), Variable.NEXT)
        given[f"pace {at}"] = _number(pace)
    return given


def _lay_out_blocks(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Where each scratch buffer starts, and their whole length, in bytes for one row. Dead buffers are used again."""
    last_use = {place.buffer: at for at, step in enumerate(steps) for place in step.places}
    starts: dict[Buffer, int] = {}
    free: dict[int, list[int]] = {}
    length = 0
    for at, step in enumerate(steps):
        buffers = list(dict.fromkeys(each.buffer for each in step.places if each.buffer.space is Space.BLOCK))
        for buffer in buffers:
            if buffer in starts:
                continue
            if free.get(buffer.stride):
                starts[buffer] = free[buffer.stride].pop()
            else:
                starts[buffer] = length
                length += 4 * max(buffer.stride, 16)
        for buffer in buffers:
            if last_use[buffer] == at:
                free.setdefault(buffer.stride, []).append(starts[buffer])
    return starts, length


def scratch_for(steps: Sequence[Step], others: Sequence[Step]) -> Scratch:
    """The `others` use it only for their arguments."""
    starts, row_bytes = _lay_out_blocks(steps)
    if any(isinstance(step.kernel, Product | OuterProduct) for step in steps):
        block_rows = BLOCK_ROWS_FOR_PRODUCTS
    else:
        block_rows = next(
            (rows for rows in _BLOCK_ROWS if rows * row_bytes <= _MAX_BLOCK_BYTES), _BLOCK_ROWS[-1]
        )
    places = max(len(step.places) for step in (*steps, *others))
    header = -(-(3 * places + 2 * lookahead.MAX_STREAMS + 9) // 8) * 64
    offsets = {buffer: header + start * block_rows for buffer, start in starts.items()}
    return Scratch(block_rows, offsets, header + block_rows * row_bytes)


def _pointer(place: Place, scratch: Scratch) -> _Argument:
    buffer = place.buffer
    offset = place.column * _item_bytes(buffer)
    if buffer.space is Space.BLOCK:
        return (
            _NO_SLOT,
            scratch.offsets[buffer] + offset,
            1,
            Variable.SCRATCH,
        )
    if buffer.space is Space.WHOLE:
        return buffer.slot, offset, 0, 0
    variable = {
        Space.ROWS: Variable.FIRST,
        Space.CHUNK: Variable.FIRST_IN_CHUNK,
        Space.SEGMENT: Variable.SEGMENT,
    }
    return buffer.slot, offset, buffer.stride * _item_bytes(buffer), variable[buffer.space]


def table_of(steps: Sequence[Step], scratch: Scratch) -> np.ndarray:
    """A record is its length, a kernel, and the kernel's arguments. Raises CompileError."""
    numbers: list[int] = []
    buffers = (place.buffer for step in steps for place in step.places)
    streams = lookahead.streams_for(steps, {each: each.stride * _item_bytes(each) for each in buffers})
    for position, step in enumerate(steps):
        spec = step.kernel
        given: dict[str, _Argument] = {
            "count": (_NO_SLOT, 0, 1, Variable.COUNT),
            "unit": (_NO_SLOT, 0, 1, Variable.OWNER),
            "units": (_NO_SLOT, 0, 1, Variable.OWNERS),
            "width": _number(spec.width),
        }
        names = [str(at) for at in range(len(step.places))]
        kernel = compiled(_GENERATORS[type(spec)], spec)
        if isinstance(spec, Product):
            names = ["x0", "packed", "out"]
            given |= {"first": _number(0), "last": given["count"]}
        if position in streams:
            given |= _ahead(streams[position])
        for name, place in zip(names, step.places, strict=True):
            given[name] = _pointer(place, scratch)
            given[f"{name} stride"] = _number(place.buffer.stride)
            if place.buffer.index is not None:
                given[f"{name} index"] = (place.buffer.index, 0, 4, Variable.FIRST)
        numbers += [2 + 4 * len(kernel.arguments), kernel.address]
        numbers += [number for name in kernel.arguments for number in given[name]]
    return np.array(numbers, np.int64)
