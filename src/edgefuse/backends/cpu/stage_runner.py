"""Compiles a stage into tables of kernel calls, and runs them. One generic kernel walks the tables.

The rows are dealt out in *parts* to a number of *segments* that depends on their count alone. Each segment has its own
partial sums, so no result depends on the threads, or on which other results the stage computes.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from edgefuse.backends.cpu import dense, lookahead, memory, products, sweeps
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.sweeps import SCATTER_ROWS
from edgefuse.graph.layouts import address
from edgefuse.ir.stage import Buffer, Place, Product, Space, Stage, Step, Sweep
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_PART_ROWS = 192
_BLOCK_ROWS_FOR_PRODUCTS = 96  # this fixes the order of an outer product's sum
_BLOCK_ROWS = (192, 96, 48, 24, 12)
_MAX_BLOCK_BYTES = 24 << 10  # of scratch, for it to stay in the first cache
_FEW_BLOCKS = 16
_MIN_SEGMENTS = 4
_MAX_SEGMENTS = 32
_MIN_SEGMENT_ROWS = 4096
_CHUNK_BYTES_A_THREAD = 512 << 10
_MAX_OWNERS = 16  # each reads the whole index


class _Variable(enum.IntEnum):
    """A kernel's argument is an address of the call, plus a constant, plus a multiple of one of these."""

    FIRST = 0  # the block's first row
    FIRST_IN_CHUNK = 1
    COUNT = 2
    SCRATCH = 3
    UNIT = 4  # the segment, or for scatters the owner
    UNITS = 5
    NEXT = 6  # the first row of the unit's next block


_Argument = tuple[int, int, int, int]  # a slot, the constant, the multiple and the variable
_NO_SLOT = -1  # the address before the first is 0


def segments_for(count: int) -> int:
    return max(_MIN_SEGMENTS, min(_MAX_SEGMENTS, 1 << (count // _MIN_SEGMENT_ROWS).bit_length() >> 1))


def _even_part(count: int, segments: int) -> int:
    """Where a segment has few blocks, a short one would cost nearly as much as the others."""
    turns = -(-count // (segments * _BLOCK_ROWS_FOR_PRODUCTS))
    return _PART_ROWS if turns > _FEW_BLOCKS else -(-count // (segments * turns * dense.GROUP)) * dense.GROUP


def _walk_table(k: Builder) -> None:
    """Each unit takes "length" rows in every "period", block by block. A record is its length, a kernel, arguments."""
    table = k.array("table", "int64")
    addresses = k.array("addresses", "int64")
    begin, end, units = map(k.integer, ("begin", "end", "units"))
    variables = k.local("int64", len(_Variable))
    scratch = k.integer("scratch") + k.array("arrivals", "int64").fetch_add(1) * k.integer("scratch bytes")
    block = scratch.as_array("int64")
    variables[_Variable.SCRATCH.value] = scratch
    variables[_Variable.UNITS.value] = units
    with k.claim(units) as unit, k.loop(begin + unit * k.integer("phase"), end, k.integer("period")) as start:
        variables[_Variable.UNIT.value] = unit
        stop = (start + k.integer("length")).at_most(end)
        with k.loop(start, stop, k.integer("block rows")) as first:
            variables[_Variable.FIRST.value] = first
            variables[_Variable.FIRST_IN_CHUNK.value] = first - begin
            after = first + k.integer("block rows")
            variables[_Variable.NEXT.value] = (after < stop).select(after, start + k.integer("period"))
            variables[_Variable.COUNT.value] = (stop - first).at_most(k.integer("block rows"))
            with k.follow(table, k.constant(0), k.integer("table length")) as record:
                with k.loop(0, (table[record] - 2) >> 2) as at:
                    slot, constant, multiple, variable = (table[record + 2 + at * 4 + i] for i in range(4))
                    block[at + 1] = addresses[slot] + constant + multiple * variables[variable]
                k.call(table[record + 1], block)


def _item_bytes(buffer: Buffer) -> int:
    return getattr(torch, buffer.dtype).itemsize


def _number(value: int) -> _Argument:
    return _NO_SLOT, value, 0, 0


def _ahead(paces: dict[Buffer, int]) -> dict[str, _Argument]:
    """The arguments of a `Lookahead`. One without streams fetches the same line of scratch again and again."""
    given = {"streams": _number(len(paces))}
    for at in range(lookahead.MAX_STREAMS):
        given |= {f"ahead {at}": (_NO_SLOT, 0, 1, _Variable.SCRATCH), f"pace {at}": _number(0)}
    for at, (buffer, pace) in enumerate(paces.items()):
        given[f"ahead {at}"] = (buffer.slot, 0, buffer.stride * _item_bytes(buffer), _Variable.NEXT)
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


class StageRunner:
    def __init__(self, stage: Stage) -> None:
        """Raises CompileError."""
        self.stage = stage
        self._starts, row_bytes = _lay_out_blocks(stage.steps)
        if any(not isinstance(step.kernel, Sweep) for step in stage.steps):
            self._block_rows = _BLOCK_ROWS_FOR_PRODUCTS
        else:
            fitting = (rows for rows in _BLOCK_ROWS if rows * row_bytes <= _MAX_BLOCK_BYTES)
            self._block_rows = next(fitting, _BLOCK_ROWS[-1])
        places = max(len(step.places) for step in (*stage.steps, *stage.scatters))
        self._header_bytes = (
            -(-(3 * places + 2 * lookahead.MAX_STREAMS + 9) // 8) * 64
        )  # the arguments of the current call
        self._scratch_bytes = self._header_bytes + self._block_rows * row_bytes
        self._steps, self._scatters = map(self._table, (stage.steps, stage.scatters))
        self._walk = compiled(_walk_table)
        self._chunk_row_bytes = sum(4 * buffer.stride for buffer in stage.chunk_buffers)
        self._table_addresses = (address(self._steps), address(self._scatters))

    def _pointer(self, place: Place) -> _Argument:
        buffer = place.buffer
        offset = place.column * _item_bytes(buffer)
        if buffer.space is Space.BLOCK:
            return (
                _NO_SLOT,
                self._header_bytes + self._starts[buffer] * self._block_rows + offset,
                1,
                _Variable.SCRATCH,
            )
        if buffer.space is Space.WHOLE:
            return buffer.slot, offset, 0, 0
        variable = {
            Space.ROWS: _Variable.FIRST,
            Space.CHUNK: _Variable.FIRST_IN_CHUNK,
            Space.SEGMENT: _Variable.UNIT,
        }
        return buffer.slot, offset, buffer.stride * _item_bytes(buffer), variable[buffer.space]

    def _table(self, steps: Sequence[Step]) -> np.ndarray:
        numbers: list[int] = []
        buffers = (place.buffer for step in steps for place in step.places)
        streams = lookahead.streams_for(steps, {each: each.stride * _item_bytes(each) for each in buffers})
        for position, step in enumerate(steps):
            spec = step.kernel
            given: dict[str, _Argument] = {
                "count": (_NO_SLOT, 0, 1, _Variable.COUNT),
                "unit": (_NO_SLOT, 0, 1, _Variable.UNIT),
                "units": (_NO_SLOT, 0, 1, _Variable.UNITS),
                "width": _number(spec.width),
            }
            names = [str(at) for at in range(len(step.places))]
            if isinstance(spec, Product):
                kernel = compiled(sweeps.product, spec)
                names = ["x0", "packed", "out"]
                given |= {"first": _number(0), "last": given["count"]}
            else:
                kernel = compiled(sweeps.sweep if isinstance(spec, Sweep) else sweeps.outer_product, spec)
            if position in streams:
                given |= _ahead(streams[position])
            for name, place in zip(names, step.places, strict=True):
                given[name] = self._pointer(place)
                given[f"{name} stride"] = _number(place.buffer.stride)
                if place.buffer.index is not None:
                    given[f"{name} index"] = (place.buffer.index, 0, 4, _Variable.FIRST)
            numbers += [2 + 4 * len(kernel.arguments), kernel.address]
            numbers += [number for name in kernel.arguments for number in given[name]]
        return np.array(numbers, np.int64)

    def run(self, count: int, given: Sequence[int], segments: int | None = None) -> None:
        """`given` has the address for each slot, up to the results'. The caller has checked every shape.

        A caller that chooses the `segments` gets parts that fill them evenly, which matters where the rows are few.
        """
        threads = thread_count()
        part = _PART_ROWS if segments is None else _even_part(count, segments)
        segments = segments or segments_for(count)
        period = segments * part
        chunk = count
        if self._chunk_row_bytes:
            chunk = period * max(1, threads * _CHUNK_BYTES_A_THREAD // (self._chunk_row_bytes * period))
        _keep_alive, scratch = memory.scratch(threads * self._scratch_bytes + chunk * self._chunk_row_bytes)
        addresses = [*given]
        free = scratch + threads * self._scratch_bytes
        for buffer in self.stage.chunk_buffers:
            addresses.append(free)
            free += 4 * buffer.stride * chunk
        words = products.table(
            [0, 0, *addresses]
        )  # the threads that have arrived, and what stands for no slot
        common = {"arrivals": ctypes.addressof(words), "addresses": ctypes.addressof(words) + 16}
        common |= {"scratch": scratch, "scratch bytes": self._scratch_bytes}
        steps, scatters = self._table_addresses
        launches = []
        if len(self._steps):
            sharing = {"units": segments, "phase": part, "period": period, "length": part}
            table = {"table": steps, "table length": len(self._steps), "block rows": self._block_rows}
            launches.append(common | sharing | table)
        if len(self._scatters):
            owners = min(_MAX_OWNERS, 1 << threads.bit_length() - 1)
            sharing = {"units": owners, "phase": 0, "period": SCATTER_ROWS, "length": SCATTER_ROWS}
            table = {"table": scatters, "table length": len(self._scatters), "block rows": SCATTER_ROWS}
            launches.append(common | sharing | table)
        for begin in range(0, count, chunk):
            for arguments in launches:
                words[0] = 0
                self._walk.launch(threads, arguments | {"begin": begin, "end": min(begin + chunk, count)})


def panels_for(width: int) -> Panels:
    """How a stage's weights must be packed."""
    return Panels.of(host(), width, sparse=False)
