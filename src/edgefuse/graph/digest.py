"""A digest of a large block of memory, at the speed of all threads' reading.

Each page is first shrunk by NH, the universal hash of UMAC, twice under random keys. Two pages that differ in any
way give the same sums with a chance of at most 2^-64. XXH3 then digests the sums.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from edgefuse.core.errors import CompileError
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

FEWEST_BYTES = 1 << 21  # below which XXH3 alone is as fast
_WORDS, _LANES = 1024, 16  # in a page, and in a step
_TOGETHER = 2  # pages read side by side, since the hardware fetches ahead only within a page
_KEYS = np.frombuffer(os.urandom(2 * 4 * _WORDS), np.uint32)


def _shrink(k: Builder) -> None:
    words, keys, sums = k.array("words", "word"), k.array("keys", "word"), k.array("sums", "int64")
    with k.share(k.integer("pages") // _TOGETHER) as group:
        totals = [k.variable(k.constant(0).broadcast(_LANES // 2)) for _ in range(2 * _TOGETHER)]
        with k.loop(0, _WORDS, _LANES) as at:
            for page in range(_TOGETHER):
                place = words + (group * _TOGETHER + page) * _WORDS + at
                (place + _TOGETHER * _WORDS).prefetch()
                data = place.load(_LANES, _LANES)
                for which, total in enumerate(totals[2 * page : 2 * page + 2]):
                    pairs = (data + (keys + which * _WORDS + at).load(_LANES, _LANES)).reinterpreted("int64")
                    total.value = total.value + (pairs & 0xFFFFFFFF) * pairs.unsigned_shift(32)
        for which, total in enumerate(totals):
            lanes = [total.value.lane(lane) for lane in range(_LANES // 2)]
            sums[group * len(totals) + which] = sum(lanes[1:], lanes[0])


def digest(array: np.ndarray) -> bytes:
    """Of a contiguous vector. It holds for this process and its forks only."""
    data = array.view(np.uint8)
    if len(data) < FEWEST_BYTES:
        return xxhash.xxh3_128_digest(data.data)
    try:
        kernel = compiled(_shrink)
    except CompileError:
        return xxhash.xxh3_128_digest(data.data)
    sums = np.empty((len(data) // (4 * _WORDS * _TOGETHER) * _TOGETHER, 2), np.int64)
    kernel.share(
        True, {"words": address(data), "keys": address(_KEYS), "sums": address(sums), "pages": len(sums)}
    )
    return xxhash.xxh3_128_digest(sums.data) + xxhash.xxh3_128_digest(data[len(sums) * 4 * _WORDS :].data)
