"""A thread-safe memo of what is derived from one graph, such as its layouts, degrees and compiled runners."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from edgefuse.core import process

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_MAX_RECENT_KEYS = 3


class Memo:
    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._recent: dict[Hashable, Any] = {}

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._kept:
            with process.lock:
                if key not in self._kept:
                    self._kept[key] = build()
        return self._kept[key]

    def recent(self, key: Hashable, build: Callable[[], T]) -> T:
        """For keys that may never stop coming, such as the fingerprints of changing weights."""
        return recently_used(self._recent, key, build)

    def values(self) -> list[Any]:
        return list(self._kept.values()) + list(self._recent.values())

    @property
    def nbytes(self) -> int:
        return sum([getattr(value, "nbytes", 0) for value in self.values()])


def recently_used(store: dict[K, T], key: K, build: Callable[[], T]) -> T:
    """`store[key]`, built if need be. The store keeps its last few keys."""
    with process.lock:
        value = store[key] = store.pop(key) if key in store else build()
        if len(store) > _MAX_RECENT_KEYS:
            del store[next(iter(store))]
    return value
