"""Runs a stage on any rows: first its steps on a chunk of them, and then its scatters.

The rows are dealt out in *parts* to a number of *segments* that depends on their count alone. Each segment has its own
partial sums, so no result depends on the threads, or on which other results the stage computes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgefuse.backends.cpu import dense, memory, products
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.stage_tables import (
    BLOCK_ROWS_FOR_PRODUCTS,
    Variable,
    Walker,
    scratch_for,
    table_of,
)
from edgefuse.backends.cpu.sweeps import SCATTER_ROWS
from edgefuse.graph.layouts import address
from edgefuse.ir.stage import Stage
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_PART_ROWS = 192
_FEW_BLOCKS = 16
_MIN_SEGMENTS = 4
_MAX_SEGMENTS = 32
_MIN_SEGMENT_ROWS = 4096
_CHUNK_BYTES_A_THREAD = 512 << 10
_MAX_OWNERS = 16  # each reads the whole index


def segments_for(count: int) -> int:
    return max(_MIN_SEGMENTS, min(_MAX_SEGMENTS, 1 << (count // _MIN_SEGMENT_ROWS).bit_length() >> 1))


def _even_part(count: int, segments: int) -> int:
    """Where a segment has few blocks, a short one would cost nearly as much as the others."""
    turns = -(-count // (segments * BLOCK_ROWS_FOR_PRODUCTS))
    return _PART_ROWS if turns > _FEW_BLOCKS else -(-count // (segments * turns * dense.GROUP)) * dense.GROUP


def _walk_table(k: Builder) -> None:
    """Each unit takes "length" rows in every "period"."""
    walker = Walker(k)
    begin, end, units = map(k.integer, ("begin", "end", "units"))
    walker.set(Variable.OWNERS, units)
    with k.claim(units) as unit, k.loop(begin + unit * k.integer("phase"), end, k.integer("period")) as start:
        walker.set(Variable.SEGMENT, unit)
        walker.set(Variable.OWNER, unit)
        stop = (start + k.integer("length")).at_most(end)
        walker.run("table", start, stop, following=start + k.integer("period"), chunk_start=begin)


class StageRunner:
    def __init__(self, stage: Stage) -> None:
        """Raises CompileError."""
        self.stage = stage
        self._scratch = scratch_for(stage.steps, stage.scatters)
        self._steps = table_of(stage.steps, self._scratch)
        self._scatters = table_of(stage.scatters, self._scratch)
        self._walk = compiled(_walk_table)
        self._chunk_row_bytes = sum(4 * buffer.stride for buffer in stage.chunk_buffers)
        self._table_addresses = (address(self._steps), address(self._scatters))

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
        _keep_alive, scratch = memory.scratch(threads * self._scratch.nbytes + chunk * self._chunk_row_bytes)
        addresses = [*given]
        free = scratch + threads * self._scratch.nbytes
        for buffer in self.stage.chunk_buffers:
            addresses.append(free)
            free += 4 * buffer.stride * chunk
        words = products.table(
            [0, 0, *addresses]
        )  # the threads that have arrived, and what stands for no slot
        common = {"arrivals": ctypes.addressof(words), "addresses": ctypes.addressof(words) + 16}
        common |= {"scratch": scratch, "scratch bytes": self._scratch.nbytes}
        steps, scatters = self._table_addresses
        launches = []
        if len(self._steps):
            sharing = {"units": segments, "phase": part, "period": period, "length": part}
            table = {"table": steps, "table length": len(self._steps), "block rows": self._scratch.block_rows}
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
