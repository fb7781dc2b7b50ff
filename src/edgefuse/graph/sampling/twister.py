"""Draws numbers below a bound from the Mersenne Twister of Python's `random`, exactly as that module would.

A draw takes as many bits as its bound has, from one word or two, and is repeated until it is below the bound.
"""

import struct
from typing import Any

import numpy as np

from edgefuse.jit.calls import Arguments, Array, Builder, run
from edgefuse.jit.mersenne_twister import STATE_WORDS, tempered, twisted

_LANES = 16
_STATE = struct.Struct(f"{STATE_WORDS + 1}I")  # the words, and how many of them are used

State = tuple[Any, ...]  # as `random.getstate` gives it


def _twist(k: Builder, state: Array) -> None:
    stream = k.local("word", 2 * STATE_WORDS)
    with k.loop(0, STATE_WORDS, _LANES) as at:
        (stream + at).store((state + at).load(_LANES, _LANES), _LANES)
    with k.loop(0, STATE_WORDS, _LANES) as at:
        words = twisted(stream + at, _LANES)
        (stream + at + STATE_WORDS).store(words, _LANES)
        (state + at).store(words, _LANES)


def _draw(k: Builder, args: Arguments) -> None:
    state = args.state
    out = args.out
    count = args.count
    bound = args.bound
    from_pool = args.pool is not None
    words_per_draw = (args.bits + 31) >> 5
    spare_bits = words_per_draw * 32 - args.bits  # the low ones of the last word
    high_shift = (words_per_draw > 1).select(spare_bits, 32)
    low_shift = k.variable((words_per_draw < 2).select(spare_bits, 0))
    words = k.local("word", STATE_WORDS + 2 * _LANES) + _LANES  # tempered, with room on both sides
    words[STATE_WORDS] = k.constant(0)
    used = k.variable(state[STATE_WORDS].unsigned())
    done = k.variable(k.constant(0))

    with k.repeat(lambda: done.value < count):
        with k.when(used.value + words_per_draw > STATE_WORDS):
            words[-1] = tempered(state[STATE_WORDS - 1])  # a draw may span two states
            _twist(k, state)
            used.value = used.value - STATE_WORDS
        with k.loop(0, STATE_WORDS, _LANES) as at:
            (words + at).store(tempered((state + at).load(_LANES, _LANES)), _LANES)
        with k.repeat(lambda: (done.value < count) & (used.value + words_per_draw <= STATE_WORDS)):
            limit = bound - done.value if from_pool else bound
            if from_pool:
                with k.when((limit >> (k.constant(31) - low_shift.value)).equals(0)):  # it has lost a bit
                    low_shift.value = low_shift.value + 1
            low = words[used.value].unsigned() >> low_shift.value
            number = low | ((words[used.value + 1].unsigned() >> high_shift) << 32)
            out[done.value] = number
            done.value = done.value + (number < limit).unsigned()
            used.value = used.value + words_per_draw
    state[STATE_WORDS] = used.value

    if from_pool:  # each number is a place in the pool, which the last item then fills
        pool = args.pool
        with k.loop(0, count) as at:
            place = out[at]
            out[at] = pool[place].unsigned()
            pool[place] = pool[bound - at - 1]


class Twister:
    """A copy of a generator, whose state the caller may hand back."""

    def __init__(self, state: State) -> None:
        self._version, words, self._spare_gaussian = state
        self._words = np.empty(len(words), np.uint32)
        _STATE.pack_into(self._words.data, 0, *words)

    def state(self) -> State:
        return self._version, _STATE.unpack(self._words.data), self._spare_gaussian

    def fill(self, out: np.ndarray, bound: int) -> None:
        """Fills a contiguous int64 vector as `randrange(bound)` would."""
        self._draw(out, bound, pool=None)

    def fill_from_pool(self, out: np.ndarray, bound: int) -> None:
        """As `fill`, but with distinct numbers, as `random.sample` takes them from a small population."""
        assert len(out) <= bound < 1 << 32
        self._draw(out, bound, pool=np.arange(bound, dtype=np.uint32))

    def _draw(self, out: np.ndarray, bound: int, pool: np.ndarray | None) -> None:
        run(
            _draw, state=self._words, out=out, count=len(out), bound=bound, bits=bound.bit_length(), pool=pool
        )
