"""The checksum that `content.py` takes of a vector on a GPU. Only one number for each block comes to the host.

The number is the sum of the block's words, each times its own odd 64-bit number, modulo 2^64. A change to one word
always shows. Other changes escape with a chance of 2^-63 times the largest power of two that divides them all.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import settings
from edgefuse.graph.devices import cacheable, is_gpu
from edgefuse.jit import triton_compiler
from edgefuse.jit.triton_compiler import Source

_BLOCK_WORDS = 1 << 14
_WORDS_AT_ONCE = 1 << 24  # bounds the size of torch's temporary products
_WORDS_A_STEP = 1 << 12  # of the kernel
_KERNEL = f"""\
def block_sums(count, one, other, factors, sums):
    words = one if tl.program_id(1) == 0 else other
    first = tl.program_id(0).to(tl.int64) * {_BLOCK_WORDS}
    total = tl.full([{_WORDS_A_STEP}], 0, tl.int64)
    for step in tl.static_range(0, {_BLOCK_WORDS}, {_WORDS_A_STEP}):
        at = step + tl.arange(0, {_WORDS_A_STEP})
        word = tl.load(words + first + at, mask=first + at < count, other=0)
        total += word.to(tl.int64) * tl.load(factors + at)
    tl.store(sums + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(total, 0))
"""
_SOURCES = {
    getattr(torch, f"int{bits}"): Source(
        "block_sums",
        _KERNEL,
        (
            ("count", "i64"),
            ("one", f"*i{bits}"),
            ("other", f"*i{bits}"),
            ("factors", "*i64"),
            ("sums", "*i64"),
        ),
        16,
    )
    for bits in (16, 32, 64)
}


@functools.cache
def _factors(device: torch.device) -> Tensor:
    odd = np.random.default_rng(0).integers(-(2**63), 2**63, _BLOCK_WORDS, np.int64) | 1
    with torch.inference_mode(False):
        return torch.from_numpy(odd).to(device)


def _as_words(vector: Tensor) -> Tensor:
    if not vector.is_floating_point():
        return vector.resolve_neg()
    # As halves if it has 64 bits, since a changed sign is a change of 2^63.
    words = torch.int16 if vector.element_size() == 2 else torch.int32
    return vector.detach().resolve_neg().contiguous().view(words)


def _by_torch(words: Tensor) -> Tensor:
    factors = _factors(words.device)
    whole = len(words) // _BLOCK_WORDS * _BLOCK_WORDS
    sums = [
        (words[start : min(start + _WORDS_AT_ONCE, whole)].unflatten(0, (-1, _BLOCK_WORDS)) * factors).sum(1)
        for start in range(0, whole, _WORDS_AT_ONCE)
    ]
    return torch.cat([*sums, (words[whole:] * factors[: len(words) - whole]).sum(0, keepdim=True)])


def _by_kernel(words: Sequence[Tensor]) -> Tensor:
    """The same sums in one launch, which reads a third of the bytes. They have a row for each of one or two vectors."""
    one = words[0].contiguous()
    other = words[-1].contiguous() if len(words) > 1 else one
    count = one.numel()
    blocks = count // _BLOCK_WORDS + 1
    sums = one.new_empty((len(words), blocks), dtype=torch.int64)
    triton_compiler.launch(
        _SOURCES[one.dtype], (blocks, len(words)), count, one, other, _factors(one.device), sums
    )
    return sums


@functools.cache
@cacheable()
def _is_kernel_right(dtype: torch.dtype, device: torch.device) -> bool:
    samples = _factors(device).repeat(4)[2:].to(dtype).chunk(2)
    try:
        return torch.equal(_by_kernel(samples), torch.stack([*map(_by_torch, samples)]))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Triton's errors have no base class
        return False


def _has_kernel(words: Tensor) -> bool:
    device = words.device
    may_launch = is_gpu(device) and settings.backend() != "reference" and not triton_compiler.obstacle(device)
    return may_launch and words.dtype in _SOURCES and _is_kernel_right(words.dtype, device)


def block_sums(vectors: Sequence[Tensor]) -> list[np.ndarray]:
    """Those of each vector. It waits once for their device."""
    words = [*map(_as_words, vectors)]
    are_alike = len(words) <= 2 and len({(each.shape, each.dtype, each.device) for each in words}) == 1
    if are_alike and _has_kernel(words[0]):  # as the two ends of the edges are
        return list(_by_kernel(words).cpu().numpy())
    sums = [_by_kernel([each])[0] if _has_kernel(each) else _by_torch(each) for each in words]
    on_host = torch.cat(sums).cpu().numpy()
    ends = itertools.accumulate((each.numel() for each in sums), initial=0)
    return [on_host[start:end] for start, end in itertools.pairwise(ends)]
