"""Lets the products of a stage fetch the rows that its next block reads and writes.

A sweep waits for memory and a product for arithmetic. Without this they would take turns, and their times would add up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.stores import LINE_BYTES
from edgefuse.ir.stage import Buffer, OuterProduct, Product, Space, Step, padded_width
from edgefuse.jit.target import host

if TYPE_CHECKING:
    from edgefuse.backends.cpu.dense import Prefetch
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

MAX_STREAMS = 4  # of one product


class Lookahead:
    """The kernel's tiles serve its "streams" in turn. Stream i starts at "ahead i", and moves by "pace i" floats."""

    def __init__(self, k: Builder) -> None:
        self._streams = k.integer("streams")
        self._turn = k.variable(k.constant(0))
        self._state = k.local("int64", 2 * MAX_STREAMS)
        for at in range(MAX_STREAMS):
            self._state[2 * at] = k.integer(f"ahead {at}")
            self._state[2 * at + 1] = k.integer(f"pace {at}")

    def for_tile(self, steps: Value) -> Prefetch:
        turn = self._turn.value
        start = self._state[turn * 2]
        pace = self._state[turn * 2 + 1]
        self._state[turn * 2] = start + steps * pace * 4
        self._turn.value = (turn + 1 < self._streams).select(turn + 1, 0)
        return lambda at: start.as_array("float32") + at * pace


def streams_for(steps: Sequence[Step], row_bytes: dict[Buffer, int]) -> dict[int, dict[Buffer, int]]:
    """For the position of each product, the tensors that it fetches, each with its pace. Longer products get more."""
    sums_in_tile = host().vector_bytes // 4 * host().registers * 3 // 4
    steps_a_row = {
        at: step.kernel.depth * padded_width(step.kernel.width) / sums_in_tile
        for at, step in enumerate(steps)
        if isinstance(step.kernel, Product | OuterProduct)
    }
    shares: dict[int, list[Buffer]] = {at: [] for at in steps_a_row}
    tensors = (
        buffer for buffer in row_bytes if buffer.space is Space.ROWS and row_bytes[buffer] >= LINE_BYTES
    )
    for buffer in sorted(tensors, key=row_bytes.__getitem__, reverse=True):
        loads = {
            at: sum(row_bytes[each] for each in (buffer, *share)) / steps_a_row[at]
            for at, share in shares.items()
            if len(share) < MAX_STREAMS
        }
        if loads:
            shares[min(loads, key=loads.__getitem__)].append(buffer)
    return {
        at: {buffer: _pace(row_bytes[buffer] * len(share), steps_a_row[at]) for buffer in share}
        for at, share in shares.items()
    }


def _pace(row_bytes: int, steps_a_row: float) -> int:
    return min(int(row_bytes / steps_a_row / 4) + 1, LINE_BYTES // 4)
