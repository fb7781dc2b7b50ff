"""A hash set of 64-bit keys that keeps them in the order of their arrival. Negative sampling looks up edges in it.

A bucket is one cache line of 16 slots, which are compared at once, and a full one spills into the next. A slot holds
a key's position in its low bits, and a tag from the key's hash above them. So the table takes 8 bytes a key.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgefuse.graph.layouts import address
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if

MAX_KEYS = 1 << 28
MIN_PARALLEL_KEYS = 1 << 14
KEYS_AHEAD = 24  # whose buckets are prefetched
_SLOTS = 16
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)
_OCCUPIED = 1 << 31


class Table:
    """A `KeySet` as a kernel sees it."""

    def __init__(self, k: Builder, args: Arguments) -> None:
        self._k = k
        self.keys = args.keys
        self._slots = args.slots
        self._buckets = args.buckets
        self._position_mask = args.position_mask

    def _bucket_of(self, key: Value) -> Value:
        return ((key * _GOLDEN_RATIO).unsigned_shift(32) * self._buckets).unsigned_shift(32)

    def _tag_of(self, key: Value) -> Value:
        return ((key * _GOLDEN_RATIO) | _OCCUPIED) & (self._position_mask ^ -1)

    def prefetch(self, key: Value) -> None:
        (self._slots + self._bucket_of(key) * _SLOTS).prefetch()

    def search(self, key: Value, on_match: Callable[[Value], None]) -> Array:
        """Calls `on_match` with the key's position if it is there. Returns the free slot in which it would go."""
        from edgefuse.jit.values import Value

        k = self._k
        tag, tag_mask = (
            Value(key.code, x.encode("word")) for x in (self._tag_of(key), self._position_mask ^ -1)
        )
        bucket = k.variable(self._bucket_of(key))
        free = k.variable(k.constant(0))

        def is_full_after_search() -> Value:
            line = self._slots + bucket.value * _SLOTS
            slots = line.load(_SLOTS, _SLOTS)
            matches = k.variable((slots & tag_mask).equals(tag).packed())
            with k.repeat(lambda: matches.value > 0):
                position = line[matches.value.lowest_bit()].unsigned() & self._position_mask
                with k.when(self.keys[position].equals(key)):
                    on_match(position)
                matches.value = matches.value & (matches.value - 1)
            free.value = slots.equals(0).packed()
            return free.value.equals(0)

        with k.repeat(is_full_after_search):
            bucket.value = (bucket.value + 1 < self._buckets).select(bucket.value + 1, 0)
        return self._slots + (bucket.value * _SLOTS + free.value.lowest_bit())

    def add(self, key: Value, position: Value) -> Value:
        """Puts the key at that position if it is new. Returns 1 if it was, and otherwise 0."""
        is_new = self._k.variable(self._k.constant(1))
        slot = self.search(key, lambda _: setattr(is_new, "value", self._k.constant(0)))
        with self._k.when(is_new.value > 0):
            slot[0] = self._tag_of(key) | position
            self.keys[position] = key
        return is_new.value


def _absorb(k: Builder, args: Arguments) -> list[Value]:
    table = Table(k, args)
    count = k.variable(args.count)
    with k.loop(count.value, args.end) as at:
        table.prefetch(table.keys[(at + KEYS_AHEAD).at_most(args.end - 1)])
        count.value = count.value + table.add(table.keys[at], count.value)
    return [count.value]


def _contains(k: Builder, args: Arguments) -> None:
    table = Table(k, args)
    with k.share(args.count) as at:
        table.prefetch(args.asked[(at + KEYS_AHEAD).at_most(args.count - 1)])
        table.search(args.asked[at], lambda _: args.found.__setitem__(at, k.constant(1)))


class KeySet:
    """Its members are `keys[:count]`. The rest of that vector is `room`, where new ones wait to be absorbed."""

    def __init__(self, keys: np.ndarray) -> None:
        """Starts empty, and owns `keys`, which is a contiguous int64 vector."""
        assert len(keys) <= MAX_KEYS and keys.dtype == np.int64 and keys.flags.c_contiguous
        self.keys = keys
        self.count = 0
        buckets = 2 * len(keys) // _SLOTS + 1
        slots = np.zeros((buckets + 1) * _SLOTS, np.uint32)
        self.arguments: dict[str, Any] = {
            "keys": keys,
            "slots": slots[-address(slots) % 64 // slots.itemsize :],  # from the start of a cache line
            "buckets": buckets,
            "position_mask": (1 << len(keys).bit_length()) - 1,
        }

    @property
    def room(self) -> np.ndarray:
        return self.keys[self.count :]

    def absorb(self) -> None:
        """Adds the keys in `room`, in order. Each duplicate leaves room for another."""
        self.count = run(_absorb, count=self.count, end=len(self.keys), **self.arguments)[0]

    def contains(self, asked: np.ndarray) -> np.ndarray:
        """`np.isin(asked, members)`, for a contiguous int64 vector."""
        assert asked.dtype == np.int64 and asked.flags.c_contiguous
        found = np.zeros(len(asked), np.uint16)
        threads = threads_if(len(asked) >= MIN_PARALLEL_KEYS)
        run(_contains, threads=threads, asked=asked, found=found, count=len(asked), **self.arguments)
        return found.astype(bool)
