"""The cache in which patched layers find what was derived from an `edge_index` that they have seen before.

A graph that some layer used in its latest call may use the whole memory bound. The others are probably mini-batches,
and must not add much to a program's peak. They get a small share, and less still once their tensors are gone (orphans).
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
from edgefuse.graph.small_layouts import MAX_SMALL_EDGES

_MAX_GRAPHS = 256
_MAX_ORPHANS = 8
_MAX_ORPHAN_BYTES = 32 << 20
_IDLE_SHARE_IN_GRAPHS = 4  # of the size of the largest; stock's messages would take more
_MAX_REMEMBERED_KEYS = 1024
_ROOM_TO_GROW = 256 << 20  # more than a small graph adds between two trims


@dataclass(eq=False)
class _Entry:
    was_evicted_before: bool
    memo: Memo = field(default_factory=Memo)
    nbytes: int = 0
    owner: Hashable = None  # where its first tensor was last seen
    last_caller: decisions.Caller | None = None
    last_call: int = 0  # on that caller's clock

    @property
    def is_current(self) -> bool:
        return self.last_caller is not None and self.last_caller.clock - self.last_call <= 1


class GraphCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # least recently used first
        self._evicted: OrderedDict[Hashable, None] = OrderedDict()
        self._seen: OrderedDict[Hashable, tuple[weakref.ref, Hashable]] = OrderedDict()  # location -> content
        self._measured = 0  # the bytes of all entries at the last trim

    def contents(self, tensors: Sequence[Tensor], static: bool) -> list[Hashable]:
        """Their fingerprints. With `static`, a tensor seen before is not read again."""
        locations = list(map(location, tensors))
        # A tensor made under inference_mode counts no writes.
        found = [
            self._content_at(where) if static and not tensor.is_inference() else None
            for tensor, where in zip(tensors, locations, strict=True)
        ]
        unknown = [at for at, content in enumerate(found) if content is None]
        for at, content in zip(unknown, fingerprints([tensors[at] for at in unknown]), strict=True):
            with process.lock:
                found[at] = content
                self._seen[locations[at]] = (weakref.ref(tensors[at].untyped_storage()), content)
                self._seen.move_to_end(locations[at])
                _forget_oldest(self._seen)
        return found

    def _content_at(self, where: Hashable) -> Hashable:
        storage, content = self._seen.get(where, (None, None))
        return content if storage is not None and storage() is not None else None

    def recognise(self, indices: tuple[Tensor, ...], detail: Hashable, static: bool) -> Memo:
        """All that has been derived from indices with this content; empty if they are new."""
        is_small = indices[-1].numel() < MAX_SMALL_EDGES
        return self.memo_of(self.contents(indices, static), detail, location(indices[0]), is_small)

    def memo_of(
        self, contents: Sequence[Hashable], detail: Hashable, owner: Hashable, is_small: bool = False
    ) -> Memo:
        """As `recognise`, for a caller that has the fingerprints. `owner` is the first index's location."""
        key = (*contents, detail)
        with process.lock:
            entry = self._entries.get(key)
            # Measuring a small graph again for each layer would take longer than that layer's kernel.
            is_latest = entry is not None and entry is next(reversed(self._entries.values()))
            may_skip_trim = is_small and is_latest and self._measured + _ROOM_TO_GROW < settings.cache_bytes()
            if entry is None:
                entry = self._entries[key] = _Entry(was_evicted_before=key in self._evicted)
            self._entries.move_to_end(key)
            entry.owner = owner
            entry.last_caller = caller = decisions.current()
            entry.last_call = 0 if caller is None else caller.clock
            if len(self._entries) > 1 and not may_skip_trim:
                self._trim(sweep=not entry.nbytes)
            return entry.memo

    def _trim(self, sweep: bool) -> None:
        """`sweep` also evicts orphans and idle graphs. It is set when the newest entry is new."""
        # Entries grow after they are handed out: backward adds a transpose, and the tuner adds tiles.
        for entry in itertools.islice(reversed(self._entries.values()), 4 if sweep else 2):
            entry.nbytes = entry.memo.nbytes
        spare = list(self._entries.items())[:-1]  # the last one is in use
        if sweep:
            orphans = [(key, entry) for key, entry in spare if self._is_orphan(key, entry)]
            excess = sum(entry.nbytes for _, entry in orphans) - _MAX_ORPHAN_BYTES
            self._evict(orphans, len(orphans) - _MAX_ORPHANS, excess)
            if "cache_bytes" not in settings.configured:
                idle = [(key, entry) for key, entry in spare if key in self._entries and not entry.is_current]
                largest = max(entry.nbytes for entry in self._entries.values())
                share = _MAX_ORPHAN_BYTES + _IDLE_SHARE_IN_GRAPHS * largest
                self._evict(idle, 0, sum(entry.nbytes for _, entry in idle) - share)
        self._measured = sum(entry.nbytes for entry in self._entries.values())
        self._evict(spare, len(self._entries) - _MAX_GRAPHS, self._measured - settings.cache_bytes())

    def _is_orphan(self, key: Hashable, entry: _Entry) -> bool:
        return not entry.was_evicted_before and self._content_at(entry.owner) != key[0]  # type: ignore[index]

    def _evict(self, oldest_first: list[tuple[Hashable, _Entry]], count: int, nbytes: int) -> None:
        for key, entry in oldest_first:
            if count <= 0 and nbytes <= 0:
                break
            if self._entries.pop(key, None):
                count -= 1
                nbytes -= entry.nbytes
                self._evicted[key] = None
        _forget_oldest(self._evicted)

    def clear(self) -> None:
        with process.lock:
            for table in (self._entries, self._evicted, self._seen):
                table.clear()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return sum(entry.memo.nbytes for entry in list(self._entries.values()))


def _forget_oldest(table: OrderedDict) -> None:
    while len(table) > _MAX_REMEMBERED_KEYS:
        table.popitem(last=False)


graphs = GraphCache()
