"""Runs a stage on the edges of a batch of small graphs. `runtime/replay.py` calls it.

No edge leaves its graph. So a thread takes whole graphs through all the steps: it clears their rows of the results, and
scatters each block of messages while that is in its cache.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.backends.cpu import memory, products
from edgefuse.backends.cpu.stage_tables import Variable, Walker, scratch_for, table_of
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Const
from edgefuse.ir.program import IDENTITY
from edgefuse.ir.stage import Action, Buffer, Place, Space, Stage, Step, Sweep, Write
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_STARTS = {Action.SCATTER_MAX: IDENTITY["max"], Action.SCATTER_MIN: IDENTITY["min"]}


def _walk_parts(k: Builder) -> None:
    walker = Walker(k)
    walker.set(Variable.OWNER, k.constant(0))
    walker.set(Variable.OWNERS, k.constant(1))
    with k.claim(k.integer("parts")) as part:
        first_edge, first_node, end_edge, end_node = (
            k.array("bounds", "int64")[part * 2 + i] for i in range(4)
        )
        walker.set(Variable.SEGMENT, part)
        walker.run("clearing", first_node, end_node, following=end_node)
        walker.run("steps", first_edge, end_edge, following=end_edge)


def _fill(place: Place, width: int, number: float) -> Step:
    write = Write(Action.STORE, Const(number), "float32", is_uncached=True)
    return Step(Sweep(width, (), frozenset(), (write,)), (place,))


def _clearing(scatters: Sequence[Step]) -> Iterator[Step]:
    """Beside a max or a min lies its count of ties."""
    for scatter in {step.places[-1].buffer.slot: step for step in scatters}.values():
        assert isinstance(scatter.kernel, Sweep)
        rows = Place(replace(scatter.places[-1].buffer, space=Space.ROWS, index=None))
        width = scatter.kernel.width
        action = scatter.kernel.writes[0].action
        yield _fill(rows, width, _STARTS.get(action, 0.0))
        if action in _STARTS:
            yield _fill(rows.shifted(width), width, 0.0)


def _within_blocks(stage: Stage) -> list[Step]:
    """The steps and then the scatters, with the messages between them in a thread's own scratch."""
    blocks = {chunk: Buffer(Space.BLOCK, chunk.stride) for chunk in stage.chunk_buffers}

    def moved(place: Place) -> Place:
        return replace(place, buffer=blocks.get(place.buffer, place.buffer))

    return [Step(step.kernel, tuple(map(moved, step.places))) for step in (*stage.steps, *stage.scatters)]


class WholeGraphRunner:
    def __init__(self, stage: Stage) -> None:
        """Raises CompileError."""
        steps = _within_blocks(stage)
        clearing = list(_clearing(stage.scatters))
        self._scratch = scratch_for(steps, clearing)
        self._tables = {
            "clearing": table_of(clearing, self._scratch),
            "steps": table_of(steps, self._scratch),
        }
        self._arguments = {"scratch bytes": self._scratch.nbytes, "block rows": self._scratch.block_rows}
        for name, table in self._tables.items():
            self._arguments |= {name: address(table), f"{name} length": len(table)}
        self._walk = compiled(_walk_parts)

    def run(self, bounds: np.ndarray, given: Sequence[int]) -> None:
        """`bounds` comes from `EdgeEnds.independent_parts`, and each part is a segment. `given` is as for any stage."""
        threads = thread_count()
        _keep_alive, scratch = memory.scratch(threads * self._scratch.nbytes)
        words = products.table([0, 0, *given])  # the threads that have arrived, and what stands for no slot
        start = ctypes.addressof(words)
        parts = {"bounds": address(bounds), "parts": len(bounds) - 1}
        own = {"arrivals": start, "addresses": start + 16, "scratch": scratch}
        self._walk.launch(threads, self._arguments | parts | own)
