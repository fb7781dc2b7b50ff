"""The checksum that `content.py` takes of a vector on a GPU. Only one number for each block comes to the host.

The number is the sum of the block's words, each times its own odd 64-bit number, modulo 2^64. A change to one word
always shows. Other changes escape with a chance of 2^-63 times the largest power of two that divides them all.
"""

import functools

import numpy as np
import torch
from torch import Tensor

_BLOCK_WORDS = 1 << 14
_WORDS_AT_ONCE = 1 << 24  # bounds the size of the temporary products


@functools.cache
def _factors(device: torch.device) -> Tensor:
    odd = np.random.default_rng(0).integers(-(2**63), 2**63, _BLOCK_WORDS, np.int64) | 1
    with torch.inference_mode(False):
        return torch.from_numpy(odd).to(device)


def block_sums(vector: Tensor) -> Tensor:
    words = vector.detach().resolve_neg()
    if words.is_floating_point():  # as halves if it has 64 bits, since a changed sign is a change of 2^63
        words = words.contiguous().view(torch.int16 if words.element_size() == 2 else torch.int32)
    factors = _factors(words.device)
    whole = len(words) // _BLOCK_WORDS * _BLOCK_WORDS
    sums = [
        (words[start : min(start + _WORDS_AT_ONCE, whole)].unflatten(0, (-1, _BLOCK_WORDS)) * factors).sum(1)
        for start in range(0, whole, _WORDS_AT_ONCE)
    ]
    return torch.cat([*sums, (words[whole:] * factors[: len(words) - whole]).sum(0, keepdim=True)])
