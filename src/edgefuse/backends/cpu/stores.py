"""How a finished row reaches memory."""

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
        value, before = (
            value.broadcast(span.lanes),
            Span(span.offset - span.lanes, span.lanes, span.lanes, span.head),
        )
        if stream:  # the thread's next claim makes it visible to the others
            tensor.at(row, span).stream(value)
        elif span.count < span.lanes and before in values:  # an overlap is cheaper than a masked store
            whole = (
                values[before]
                .broadcast(span.lanes)
                .pick([span.count + lane for lane in range(span.lanes)], value)
            )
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


def rows_in_a_run(tensor: Operand) -> int:
    """So many rows end on a cache line, whatever their length."""
    return LINE_BYTES // tensor.array.item_bytes


def stream_in_runs(
    k: Builder, tensor: Operand, row: Value, values: dict[Span, Value], heads: int, features: int
) -> None:
    """Rows that end inside a cache line wait on the stack until their run is whole.

    The tensor is contiguous, and one thread takes all the rows of a run, in order.
    """
    run, length = rows_in_a_run(tensor), heads * features
    waiting, place = k.local(tensor.array.dtype, run * length), row & (run - 1)
    store(Operand(waiting, length, features), place, values)
    home, is_whole = tensor.array + (row - place) * length, place.equals(run - 1)
    with k.when(is_whole), k.loop(0, run * length, run) as at:
        (home + at).stream((waiting + at).load(run, run))
    with k.when(row.equals(k.integer("rows") - 1) & (place < run - 1)), k.loop(0, (place + 1) * length) as at:
        home[at] = waiting[at]
