"""The stream of random bits that pyg-lib draws from, so that one seed gives its batches.

It takes blocks of 128 words from torch's generator, one at the start and more only when a draw needs them. A block
is used from its last word to its first, and a word from its low bits up. A draw below n takes 16 bits if n < 2^16
and otherwise 32, and gives them modulo n. It never spans two words. A cursor counts units of 16 bits.
"""

import torch
from torch import Tensor

from edgefuse.jit.calls import Array, Builder, Value, Variable

WORDS_PER_BLOCK = 128
_UNITS_PER_WORD = 4
UNITS_PER_BLOCK = WORDS_PER_BLOCK * _UNITS_PER_WORD
_REVERSED_WORDS = UNITS_PER_BLOCK - _UNITS_PER_WORD  # XOR with this turns a cursor into an offset in memory
MIN_WIDE_BOUND = 1 << 16  # a draw below a smaller bound takes one unit, and any other two


class RandomBits:
    """The blocks that are not used up yet. `cursor` counts from the first of them."""

    def __init__(self, blocks: int = 1) -> None:
        self.words = draw_blocks(blocks)
        self.cursor = 0

    def extend_to(self, cursor: int) -> None:
        missing = -(-cursor // UNITS_PER_BLOCK) - len(self.words) // WORDS_PER_BLOCK
        if missing > 0:
            self.words = torch.cat([self.words, draw_blocks(missing)])

    def advance_to(self, cursor: int) -> None:
        used, self.cursor = divmod(cursor, UNITS_PER_BLOCK)
        if used:
            self.words = self.words[used * WORDS_PER_BLOCK :]


def draw_blocks(count: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count * WORDS_PER_BLOCK,), device="cpu")


def _place(cursor: Variable, is_wide: Value) -> Value:
    """Where the next draw starts. Moves the cursor past it."""
    is_cut = is_wide & (cursor.value & (_UNITS_PER_WORD - 1)).equals(_UNITS_PER_WORD - 1)
    place = is_cut.select(cursor.value + 1, cursor.value)
    cursor.value = is_wide.select(place + 2, place + 1)
    return place


def draw_below(words: Array, cursor: Variable, bound: Value, may_be_wide: bool) -> Value:
    units = words.viewed("uint16")
    if not may_be_wide:
        place = cursor.value
        cursor.value += 1
        return units[place ^ _REVERSED_WORDS].remainder(bound)
    is_wide = bound > MIN_WIDE_BOUND - 1
    place = _place(cursor, is_wide)
    high = units[(cursor.value - 1) ^ _REVERSED_WORDS]
    return (units[place ^ _REVERSED_WORDS] | is_wide.select(high << 16, 0)).remainder(bound)


def skip(k: Builder, cursor: Variable, draws: Value, degree: Value, replace: bool) -> None:
    """Moves the cursor past a node's draws. Without replacement their bounds rise by one, up to the degree."""
    cursor.value += (degree < MIN_WIDE_BOUND).select(draws, 0)
    with k.when(degree > MIN_WIDE_BOUND - 1), k.loop(degree - draws, degree) as last:
        _place(cursor, (degree if replace else last + 1) > MIN_WIDE_BOUND - 1)
