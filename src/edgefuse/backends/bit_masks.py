"""Masks with one bit for each feature, in plain torch. Feature f is bit f % 16 of word f // 16."""

import numpy as np
import torch
from torch import Tensor

from edgefuse.ir.program import WORD_BITS, words_for


def _bit_numbers(device: torch.device) -> Tensor:
    return torch.arange(WORD_BITS, dtype=torch.int16, device=device)


def pack(values: Tensor) -> Tensor:
    """[..., width] to [..., words], with a bit set for each value that is not 0."""
    width = values.shape[-1]
    words = words_for(width)
    bits = torch.nn.functional.pad((values != 0).to(torch.int16), (0, words * WORD_BITS - width))
    shifted = bits.unflatten(-1, (words, WORD_BITS)) << _bit_numbers(values.device)
    return shifted.sum(-1, dtype=torch.int16)


def unpack(words: Tensor, width: int) -> Tensor:
    """[..., words] to [..., width] of 0 and 1."""
    return ((words.unsqueeze(-1) >> _bit_numbers(words.device)) & 1).flatten(-2)[..., :width]


def positions(heads: int, width: int) -> np.ndarray:
    """Where each feature's bit lies in a row. Every head starts a new word."""
    return np.add.outer(np.arange(heads) * words_for(width) * WORD_BITS, np.arange(width)).ravel()


def select(words: Tensor, chosen: np.ndarray, heads: int) -> Tensor:
    """The bits at the `chosen` positions of [rows, words], laid out as a mask with so many heads."""
    width = len(chosen) // heads
    count = heads * words_for(width)
    if heads == 1 and chosen.tolist() == list(range(width)):  # as dropout's mask is read at every step
        return words[:, :count]
    wanted = positions(heads, width)
    first_word = int(chosen[0]) // WORD_BITS
    if np.array_equal(chosen, wanted + first_word * WORD_BITS) and first_word + count <= words.shape[1]:
        return words[:, first_word : first_word + count]
    out = words.new_zeros(len(words), count)
    # Neighbouring bits move together, until either side reaches the end of a word.
    starts_run = (np.diff(chosen, prepend=-2) != 1) | (chosen % WORD_BITS == 0) | (wanted % WORD_BITS == 0)
    starts = np.flatnonzero(starts_run).tolist()
    for start, end in zip(starts, [*starts[1:], len(chosen)], strict=True):
        from_word, from_bit = divmod(int(chosen[start]), WORD_BITS)
        to_word, to_bit = divmod(int(wanted[start]), WORD_BITS)
        run = words[:, from_word] >> from_bit
        if end - start < WORD_BITS:
            run &= (1 << end - start) - 1
        out[:, to_word] |= run << to_bit
    return out
