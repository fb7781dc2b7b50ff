"""Recognise a graph that comes back, within a bound on memory.

A graph that some layer used in its latest call may use the whole bound. The others are probably mini-batches, and
must not add much to a program's peak: they get a corner of it, which is smaller still once their tensors are gone.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from edgefuse.core import decisions, process, settings
from edgefuse.graph.content import fingerprints, location
from edgefuse.graph.memo import Memo

_MOST_GRAPHS = 256
_MOST_ORPHANS, _ORPHAN_BYTES = 8, 32 << 20
_SPARE_GRAPHS = 4  # as large as the largest; stock's messages would take more
_MOST_REMEMBERED = 1024


@dataclass(eq=False)
class _Entry:
    returned: bool
    memo: Memo = field(default_factory=Memo)
    nbytes: int = 0
    owner: Hashable = None  # where its first tensor was last seen
    user: tuple[decisions.Caller, int] | None = None  # who used it last, and in which call

    @property
    def is_current(self) -> bool:
        return self.user is not None and self.user[0].clock - self.user[1] <= 1


class GraphCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # least recently used first
        self._dropped: OrderedDict[Hashable, None] = OrderedDict()
        self._seen: OrderedDict[Hashable, tuple[weakref.ref, Hashable]] = OrderedDict()  # location -> content

    def contents(self, tensors: Sequence[Tensor], static: bool) -> list[Hashable]:
        """Their fingerprints. With `static`, a tensor seen before is not read again."""
        places = list(map(location, tensors))
        # A tensor made under inference_mode counts no writes.
        found = [
            self._content_at(place) if static and not tensor.is_inference() else None
            for tensor, place in zip(tensors, places, strict=True)
        ]
        unknown = [at for at, content in enumerate(found) if content is None]
        for at, content in zip(unknown, fingerprints([tensors[at] for at in unknown]), strict=True):
            with process.lock:
                found[at], self._seen[places[at]] = (
                    content,
                    (weakref.ref(tensors[at].untyped_storage()), content),
                )
                self._seen.move_to_end(places[at])
                _shorten(self._seen)
        return found

    def _content_at(self, place: Hashable) -> Hashable:
        storage, content = self._seen.get(place, (None, None))
        return content if storage is not None and storage() is not None else None

    def recognise(self, indices: tuple[Tensor, ...], detail: Hashable, static: bool) -> Memo:
        """All that has been derived from indices with this content; empty if they are new."""
        return self.memo_of(self.contents(indices, static), detail, location(indices[0]))

    def memo_of(self, contents: Sequence[Hashable], detail: Hashable, owner: Hashable) -> Memo:
        """As `recognise`, for a caller that has the fingerprints. `owner` is the first index's location."""
        key = (*contents, detail)
        with process.lock:
            entry = self._entries.get(key)
            if entry is None:
                entry = self._entries[key] = _Entry(returned=key in self._dropped)
            self._entries.move_to_end(key)
            entry.owner, caller = owner, decisions.current()
            entry.user = None if caller is None else (caller, caller.clock)
            if len(self._entries) > 1:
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
            if "cache_bytes" not in settings.configured:
                idle = [(key, entry) for key, entry in spare if key in self._entries and not entry.is_current]
                corner = _ORPHAN_BYTES + _SPARE_GRAPHS * max(entry.nbytes for entry in self._entries.values())
                self._evict(idle, 0, sum(entry.nbytes for _, entry in idle) - corner)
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
