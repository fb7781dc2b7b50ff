"""A multithreaded hash of a large block of memory, for the fingerprints of `content.py`.

Each page is first shrunk by NH, the universal hash of UMAC, twice under random keys. Two pages that differ in any
way give the same sums with a chance of at most 2^-64. XXH3 then digests the sums.
"""

import os

import numpy as np
import xxhash

from edgefuse.core.errors import CompileError
from edgefuse.jit.calls import Arguments, Builder, run
from edgefuse.jit.launch import thread_count

MIN_PARALLEL_BYTES = 1 << 21  # below which XXH3 alone is as fast
_PAGE_WORDS = 1024
_LANES = 16
_MIN_UNCACHED_BYTES = 1 << 25
_KEYS = np.frombuffer(os.urandom(2 * 4 * _PAGE_WORDS), np.int32)


def _hash_pages(k: Builder, args: Arguments, at_once: int) -> None:
    """So many pages are read side by side, since the hardware prefetches only within a page."""
    with k.share(args.pages // at_once) as group:
        totals = [k.variable(k.constant(0).broadcast(_LANES // 2)) for _ in range(2 * at_once)]
        with k.loop(0, _PAGE_WORDS, _LANES) as at:
            for page in range(at_once):
                place = args.words.viewed("word") + (group * at_once + page) * _PAGE_WORDS + at
                (place + at_once * _PAGE_WORDS).prefetch()
                data = place.load(_LANES, _LANES)
                for which, total in enumerate(totals[2 * page : 2 * page + 2]):
                    key = (args.keys.viewed("word") + which * _PAGE_WORDS + at).load(_LANES, _LANES)
                    pairs = (data + key).reinterpreted("int64")
                    total.value += (pairs & 0xFFFFFFFF) * pairs.unsigned_shift(32)
        for which, total in enumerate(totals):
            lanes = [total.value.lane(lane) for lane in range(_LANES // 2)]
            args.sums[group * len(totals) + which] = sum(lanes[1:], lanes[0])


def digest(array: np.ndarray) -> bytes:
    """The hash of a contiguous vector. It is comparable only within this process and its forks."""
    data = array.view(np.uint8)
    if len(data) < MIN_PARALLEL_BYTES:
        return xxhash.xxh3_128_digest(data.data)
    # Four pages spill registers, but hide more of the memory's latency.
    at_once = 2 if len(data) < _MIN_UNCACHED_BYTES else 4
    sums = np.empty((len(data) // (4 * _PAGE_WORDS * at_once) * at_once, 2), np.int64)
    words = data[: len(sums) * 4 * _PAGE_WORDS].view(np.int32)
    try:
        run(_hash_pages, at_once, threads=thread_count(), words=words, keys=_KEYS, sums=sums, pages=len(sums))
    except CompileError:
        return xxhash.xxh3_128_digest(data.data)
    return xxhash.xxh3_128_digest(sums.data) + xxhash.xxh3_128_digest(data[words.nbytes :].data)
