"""Recognise a graph that comes back, within a bound on memory.

A graph whose tensors the program still holds, or that returned after being dropped, may use the whole
bound. Others are probably mini-batches that will never return, and get a small corner of it.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from edgefuse.core import process, settings
from edgefuse.graph.content import fingerprint, location
from edgefuse.graph.memo import Memo

_MOST_GRAPHS = 256
_MOST_ORPHANS, _ORPHAN_BYTES = 8, 32 << 20
_MOST_REMEMBERED = 1024


@dataclass(eq=False)
class _Entry:
    returned: bool
    memo: Memo = field(default_factory=Memo)
    nbytes: int = 0
    owner: Hashable = None  # where its first tensor was last seen


class GraphCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # least recently used first
        self._dropped: OrderedDict[Hashable, None] = OrderedDict()
        self._seen: OrderedDict[Hashable, tuple[weakref.ref, Hashable]] = OrderedDict()  # location -> content

    def content(self, tensor: Tensor, static: bool) -> Hashable:
        """The fingerprint of `tensor`. With `static`, a tensor seen before is not read again."""
        place = location(tensor)
        # A tensor made under inference_mode counts no writes.
        if static and not tensor.is_inference() and (known := self._content_at(place)) is not None:
            return known
        content = fingerprint(tensor)
        with process.lock:
            self._seen[place] = (weakref.ref(tensor.untyped_storage()), content)
            self._seen.move_to_end(place)
            _shorten(self._seen)
        return content

    def _content_at(self, place: Hashable) -> Hashable:
        storage, content = self._seen.get(place, (None, None))
        return content if storage is not None and storage() is not None else None

    def recognise(self, indices: tuple[Tensor, ...], detail: Hashable, static: bool) -> Memo:
        """All that has been derived from indices with this content; empty if they are new."""
        key = (*(self.content(tensor, static) for tensor in indices), detail)
        with process.lock:
            entry = self._entries.get(key)
            if entry is None:
                entry = self._entries[key] = _Entry(returned=key in self._dropped)
            self._entries.move_to_end(key)
            entry.owner = location(indices[0])
            self._trim(sweep=not entry.nbytes)
            return entry.memo

    def _trim(self, sweep: bool) -> None:
        # Entries grow after they are handed out: backward adds a transpose, and the tuner tiles.
        for entry in itertools.islice(reversed(self._entries.values()), 4 if sweep else 2):
            entry.nbytes = entry.memo.nbytes
        spare = list(self._entries.items())[:-1]  # the last one is in use
        if sweep:
            orphans = [(key, entry) for key, entry in spare if self._is_orphan(key, entry)]
            self._evict(
                orphans, len(orphans) - _MOST_ORPHANS, sum(e.nbytes for _, e in orphans) - _ORPHAN_BYTES
            )
        excess = sum(entry.nbytes for entry in self._entries.values()) - settings.cache_bytes()
        self._evict(spare, len(self._entries) - _MOST_GRAPHS, excess)

    def _is_orphan(self, key: Hashable, entry: _Entry) -> bool:
        return not entry.returned and self._content_at(entry.owner) != key[0]  # type: ignore[index]

    def _evict(self, oldest_first: list[tuple[Hashable, _Entry]], count: int, nbytes: int) -> None:
        for key, entry in oldest_first:
            if count <= 0 and nbytes <= 0:
                break
            if self._entries.pop(key, None):
                count, nbytes = count - 1, nbytes - entry.nbytes
                self._dropped[key] = None
        _shorten(self._dropped)

    def clear(self) -> None:
        with process.lock:
            for table in (self._entries, self._dropped, self._seen):
                table.clear()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return sum(entry.memo.nbytes for entry in list(self._entries.values()))


def _shorten(table: OrderedDict) -> None:
    while len(table) > _MOST_REMEMBERED:
        table.popitem(last=False)


graphs = GraphCache()
