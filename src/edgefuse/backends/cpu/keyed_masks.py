"""Dropout for sharded jobs. The mask is a hash of a seed, the row's key and the column, so any worker gets the same."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.lowering import lanes_for
from edgefuse.core import watch
from edgefuse.core.errors import CompileError
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_LANES = 16
_MIN_PARALLEL_ELEMENTS = 1 << 16
_WORD_MASK = 0xFFFFFFFF
_DRAW_BITS = 24
_GOLDEN_RATIO = 0x9E3779B1


def _hash32(word: Any) -> Any:
    """A bijection on 32 bits, in which each input bit flips each output bit about half the time."""
    shifted = Tensor.__rshift__ if isinstance(word, Tensor) else type(word).unsigned_shift
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        word = ((word ^ shifted(word, shift)) * factor) & _WORD_MASK
    return word ^ shifted(word, 16)


def _draws(low: Any, high: Any, columns: Any, seeds: tuple[Any, Any]) -> Any:
    """On words in a kernel, or on 64-bit tensors. Two hashes of the row, so that no two rows share a run of draws."""
    first = _hash32(_hash32(low ^ seeds[0]) ^ high)
    second = _hash32(_hash32(first ^ seeds[1]) ^ _GOLDEN_RATIO)
    counter = (columns * _GOLDEN_RATIO + first) & _WORD_MASK
    return _hash32(_hash32(counter) ^ second) & ((1 << _DRAW_BITS) - 1)


def _drop(k: Builder, dtype: str, width: int, stream: bool) -> None:
    x = k.array("x", dtype)
    out = k.array("out", dtype)
    factor = k.array("factor", dtype)[0]
    keys = k.array("keys", "word")
    numbers = k.array("numbers", "word")
    lanes = min(_LANES, lanes_for(width))
    seeds = (numbers[0], numbers[1])
    limit = numbers[2]
    steps = (numbers + 3).load(lanes, lanes)
    with k.share(k.integer("rows")) as row:
        low = keys[row * 2]
        high = keys[row * 2 + 1]
        columns = k.variable(steps)

        def drop(at: Any, count: int) -> None:
            factors = (_draws(low, high, columns.value, seeds) < limit).select(factor, 0.0)
            product = (x + row * width + at).load(lanes, count) * factors
            into = out + row * width + at
            into.stream(product) if stream else into.store(product, count)
            columns.value = columns.value + lanes

        with k.loop(0, width - width % lanes, lanes) as at:
            drop(at, lanes)
        if width % lanes:
            drop(width - width % lanes, width % lanes)


def in_torch(x: Tensor, keys: Tensor, seed: int, keep: float) -> Tensor:
    keys = keys.to(x.device).long()[:, None]
    columns = torch.arange(x.shape[1:].numel(), device=x.device)
    draws = _draws(keys & _WORD_MASK, keys >> 32, columns, (seed & _WORD_MASK, seed >> 32))
    return x * ((draws < round(keep * 2**_DRAW_BITS)).view(x.shape) * x.new_ones(()).div_(keep))


@watch.point("keyed mask")
def dropped(x: Tensor, keys: Tensor, seed: int, keep: float) -> Tensor:
    """`x / keep` where the mask is set, and `x * 0` elsewhere. `keys` has one for each row."""
    assert keys.shape == x.shape[:1]
    if x.is_cpu and x.numel() and x.is_floating_point():
        x = x.resolve_neg().contiguous()
        keys = keys.long().contiguous()
        words = [seed & _WORD_MASK, seed >> 32, round(keep * 2**_DRAW_BITS), *range(_LANES)]
        tensors = {"x": x, "out": memory.result(tuple(x.shape), x.dtype), "keys": keys}
        tensors |= {"numbers": torch.tensor(words).to(torch.int32), "factor": x.new_ones(1).div_(keep)}
        with contextlib.suppress(CompileError):
            width = x.shape[1:].numel()
            stream = width % _LANES == 0 and memory.is_streamed(tensors["out"])
            kernel = compiled(_drop, str(x.dtype).removeprefix("torch."), width, stream)
            arguments = {name: tensor.data_ptr() for name, tensor in tensors.items()}
            kernel.share(x.numel() >= _MIN_PARALLEL_ELEMENTS, arguments | {"rows": len(x)})
            return tensors["out"]
    return in_torch(x, keys, seed, keep)
