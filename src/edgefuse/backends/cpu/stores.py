"""Emits the stores of a finished row for `walk_edges`: plain, streamed past the caches, or packed into bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.backends.cpu.lowering import Operand, Span
from edgefuse.ir.program import WORD_BITS

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

LINE_BYTES = 64


def store(tensor: Operand, row: Value, values: dict[Span, Value], stream: bool = False) -> None:
    if tensor.is_mask:
        _store_bits(tensor, row, values)
        return
    for span, value in values.items():
        value = value.broadcast(span.lanes)
        before = Span(span.offset - span.lanes, span.lanes, span.lanes, span.head)
        if stream:  # the thread's next claim makes it visible to the others
            tensor.at(row, span).stream(value)
        elif span.count < span.lanes and before in values:  # an overlap is cheaper than a masked store
            last_lanes = [span.count + lane for lane in range(span.lanes)]
            whole = values[before].broadcast(span.lanes).pick(last_lanes, value)
            (tensor.at(row, before) + span.count).store(whole, span.lanes)
        else:
            tensor.at(row, span).store(value, span.count)


def _store_bits(mask: Operand, row: Value, values: dict[Span, Value]) -> None:
    words: dict[Span, Value] = {}
    for span, value in values.items():
        first_bit = span.offset % WORD_BITS
        bits = (value.broadcast(span.lanes).differs(0.0).packed() & (1 << span.count) - 1) << first_bit
        word = Span(span.offset - first_bit, 0, 1, span.head)
        words[word] = words[word] | bits if word in words else bits
    for word, bits in words.items():
        mask.at(row, word)[0] = bits


def rows_per_buffer(tensor: Operand) -> int:
    """This many rows end on a cache line, whatever their length."""
    return LINE_BYTES // tensor.array.item_bytes


def stream_buffered(
    k: Builder, tensor: Operand, row: Value, values: dict[Span, Value], heads: int, features: int
) -> None:
    """Streams rows that end inside a cache line, by collecting them in a buffer on the stack until it is full.

    The tensor is contiguous, and one thread takes all the rows of a buffer, in order.
    """
    rows = rows_per_buffer(tensor)
    length = heads * features
    buffer = k.local(tensor.array.dtype, rows * length)
    slot = row & (rows - 1)
    store(Operand(buffer, length, features), slot, values)
    out = tensor.array + (row - slot) * length
    with k.when(slot.equals(rows - 1)), k.loop(0, rows * length, rows) as at:
        (out + at).stream((buffer + at).load(rows, rows))
    with k.when(row.equals(k.integer("rows") - 1) & (slot < rows - 1)), k.loop(0, (slot + 1) * length) as at:
        out[at] = buffer[at]
