"""The content check on a GPU: only a number for each block of a vector comes to the host.

The number is the sum of the block's words, each times its own odd 64-bit number, modulo 2^64. A change to one word
always shows. Other changes escape with a chance of 2^-63 times the largest power of two that divides them all.
"""

import functools

import numpy as np
import torch
from torch import Tensor

_BLOCK, _STEP = 1 << 14, 1 << 24


@functools.cache
def _factors(device: torch.device) -> Tensor:
    odd = np.random.default_rng(0).integers(-(2**63), 2**63, _BLOCK, np.int64) | 1
    with torch.inference_mode(False):
        return torch.from_numpy(odd).to(device)


def block_sums(vector: Tensor) -> Tensor:
    words = vector.detach().resolve_neg()
    if words.is_floating_point():  # as halves if it has 64 bits, since a changed sign is a change of 2^63
        words = words.contiguous().view(torch.int16 if words.element_size() == 2 else torch.int32)
    factors, whole = _factors(words.device), len(words) // _BLOCK * _BLOCK
    sums = [
        (words[start : min(start + _STEP, whole)].unflatten(0, (-1, _BLOCK)) * factors).sum(1)
        for start in range(0, whole, _STEP)
    ]
    return torch.cat([*sums, (words[whole:] * factors[: len(words) - whole]).sum(0, keepdim=True)])
