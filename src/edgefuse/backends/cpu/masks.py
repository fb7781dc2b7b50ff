"""Dropout masks of one bit an element, drawn exactly as torch's Mersenne Twister would draw them.

Torch joins two words into a 53-bit fraction for each element, and keeps the element if that is below 1 - p.
"""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.twister_jumps import SHORTEST_JUMP_BLOCKS, advanced
from edgefuse.core import watch
from edgefuse.graph.layouts import address
from edgefuse.jit.calls import threads_if
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.mersenne_twister import STATE_WORDS, tempered, twisted

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_LANES = 16
_ROUND_BLOCKS = 8  # generated before they are used, and few enough for the L1 cache
_ROUND_WORDS = _ROUND_BLOCKS * STATE_WORDS
_MIN_PART_ROUNDS = 4 * SHORTEST_JUMP_BLOCKS // _ROUND_BLOCKS  # for a thread to repay the jump to its start
_MIN_PARALLEL_ELEMENTS = 1 << 16


class _State(ctypes.Structure):
    """The head of what `torch.get_rng_state` returns."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int32),
        ("seeded", ctypes.c_int32),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_uint64 * STATE_WORDS),
    )


def _draw(k: Builder) -> None:
    """Each part has a stream of its own, which starts with the state of its first round."""
    mask = k.array("mask", "uint16")
    high_limit, low_limit = (k.array("limit", "word")[half] for half in (1, 0))
    with k.claim(k.integer("parts")) as part:
        stream = k.array("streams", "word") + part * (STATE_WORDS + _ROUND_WORDS)
        first = part * k.integer("part rounds")
        with k.loop(first, (first + k.integer("part rounds")).at_most(k.integer("rounds"))) as turn:
            with k.when(turn > first), k.loop(0, STATE_WORDS, _LANES) as at:
                (stream + at).store((stream + at + _ROUND_WORDS).load(_LANES, _LANES), _LANES)
            with k.loop(0, _ROUND_WORDS, _LANES) as at:
                words = twisted(stream + at, _LANES)
                (stream + at + STATE_WORDS).store(words, _LANES)
            with k.loop(0, _ROUND_WORDS // 2 // _LANES) as group:
                words = (stream + k.integer("used") + group * (2 * _LANES)).load(2 * _LANES, 2 * _LANES)
                high = tempered(words.pick(list(range(0, 2 * _LANES, 2)))) & 0x1FFFFF
                slot = turn * (_ROUND_WORDS // 2 // _LANES) + group
                mask[slot] = (high < high_limit).packed()
                tied = high.equals(high_limit).packed()
                with k.when(tied > 0):  # the second word decides for one element in two million
                    low = tempered(words.pick(list(range(1, 2 * _LANES, 2))))
                    below = (low ^ 0x80000000) < (low_limit ^ 0x80000000)
                    mask[slot] = mask[slot] | (tied & below.packed())


def _fields(state: Tensor) -> _State:
    return _State.from_buffer(state.numpy().data)


def _words(fields: _State) -> np.ndarray:
    return np.frombuffer(fields.words, np.uint64)


def _words_used(fields: _State) -> int:
    if not 1 <= fields.left <= STATE_WORDS + 1:
        raise ValueError(f"the generator's state has {fields.left} words left of {STATE_WORDS}")
    return STATE_WORDS + 1 - fields.left


def _moved_to(state: Tensor, words: np.ndarray, used: int) -> Tensor:
    state = state.clone()
    fields = _fields(state)
    _words(fields)[:] = words
    fields.next = used
    fields.left = STATE_WORDS + 1 - used
    return state


@watch.point("draw")
def draw(count: int, keep: float, state: Tensor) -> tuple[Tensor, Tensor]:
    """The mask that `bernoulli_(keep)` gives `count` elements from a generator's `state`, and its next state."""
    fields = _fields(state)
    used = _words_used(fields)
    rounds = -(-2 * count // _ROUND_WORDS)
    part_rounds = max(_MIN_PART_ROUNDS, -(-rounds // thread_count()))
    firsts = range(0, rounds, part_rounds) if rounds >= 2 * _MIN_PART_ROUNDS else range(1)
    streams = np.empty((len(firsts), STATE_WORDS + _ROUND_WORDS), np.uint32)
    blocks = [first * _ROUND_BLOCKS for first in firsts]
    streams[:, :STATE_WORDS] = advanced(_words(fields), blocks) if any(blocks) else _words(fields)
    limit = math.ceil(keep * 2**53)
    halves = (ctypes.c_uint32 * 2)(limit % 2**32, limit >> 32)
    mask = torch.empty(rounds * _ROUND_WORDS // 2 // _LANES, dtype=torch.int16, device="cpu")
    arguments = {"streams": address(streams), "limit": ctypes.addressof(halves), "mask": mask.data_ptr()}
    sharing = {
        "used": used,
        "rounds": rounds,
        "parts": len(firsts),
        "part rounds": part_rounds if len(firsts) > 1 else rounds,
    }
    compiled(_draw).launch(threads_if(len(firsts) > 1), arguments | sharing)

    block, last = divmod(used + 2 * count - (rounds - 1) * _ROUND_WORDS - 1, STATE_WORDS)
    return mask, _moved_to(state, streams[-1, block * STATE_WORDS :][:STATE_WORDS], last + 1)


def skip(count: int, state: Tensor) -> Tensor:
    """The state that `draw` would leave."""
    fields = _fields(state)
    block, last = divmod(_words_used(fields) + 2 * count - 1, STATE_WORDS)
    return _moved_to(state, advanced(_words(fields), [block])[0], last + 1)


def _align_rows(k: Builder) -> None:
    mask = k.array("mask", "uint16")
    out = k.array("out", "uint16")
    words = k.integer("words")
    with k.share(k.integer("rows")) as row, k.loop(0, words) as word:
        bit = row * k.integer("width") + word * _LANES
        low = bit // _LANES
        both = mask[low] | (mask[(low + 1).at_most(k.integer("last"))] << _LANES)
        out[row * words + word] = both >> (bit & (_LANES - 1))


def as_rows(mask: Tensor, rows: int, width: int) -> Tensor:
    """The mask of a [rows, width] tensor, with each row starting a word."""
    words = -(-width // _LANES)
    assert rows * width <= mask.numel() * _LANES
    if width % _LANES == 0:
        return mask[: rows * words].view(rows, words)
    out = torch.empty(rows, words, dtype=torch.int16, device="cpu")
    arguments = {"mask": mask.data_ptr(), "out": out.data_ptr(), "last": mask.numel() - 1}
    compiled(_align_rows).share(
        rows * width >= _MIN_PARALLEL_ELEMENTS, arguments | {"rows": rows, "width": width, "words": words}
    )
    return out


def _scale(k: Builder, dtype: str, stream: bool) -> None:
    x = k.array("x", dtype)
    out = k.array("out", dtype)
    mask = k.array("mask", "uint16")
    factor = k.array("factor", "float64" if dtype == "float64" else "float32")[0]
    count = k.integer("count")
    last = count // _LANES
    with k.share(last + 1) as group:  # a product and not a choice, since a dropped NaN stays NaN in torch
        start = group * _LANES
        bits = mask[group.at_most((count - 1) // _LANES)]
        with k.when(group < last):
            factors = bits.unpacked(_LANES).select(factor, 0.0)
            product = (x + start).load(_LANES, _LANES) * factors
            if stream:
                (out + start).stream(product)
            else:
                (out + start).store(product, _LANES)
        with k.when(group.equals(last)), k.loop(start, count) as at:
            out[at] = x[at] * (((bits >> (at - start)) & 1) > 0).select(factor, 0.0)


@watch.point("mask")
def scale(x: Tensor, mask: Tensor, factor: float, inplace: bool = False) -> Tensor:
    """Contiguous `x` times `factor` where the mask is set, and times 0 elsewhere."""
    assert x.is_contiguous() and 0 < x.numel() <= mask.numel() * _LANES
    out = x if inplace else memory.result(tuple(x.shape), x.dtype)
    number = (ctypes.c_double if x.dtype == torch.float64 else ctypes.c_float)(factor)
    arguments = {"x": x.data_ptr(), "out": out.data_ptr(), "mask": mask.data_ptr(), "count": x.numel()}
    stream = not inplace and memory.is_streamed(out)
    compiled(_scale, str(x.dtype).removeprefix("torch."), stream).share(
        x.numel() >= _MIN_PARALLEL_ELEMENTS, arguments | {"factor": ctypes.addressof(number)}
    )
    return out
