"""Which worker holds which rows of a tensor, and the context that caches what is derived from that.

Two tensors can be combined row by row if they have the same `Sharding`. `LocalGraph` makes the first ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

from edgefuse.distributed import state
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.frontend.lazy.entry import to_plain

T = TypeVar("T")

_MAX_IDLE_CALLS_IF_NEW = 2
_MAX_IDLE_CALLS_IF_REUSED = 200


def name_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@dataclass(eq=False)
class _Entry:
    value: Any
    per_mesh: bool  # dropped when the number of feature slices changes
    last_call: int = 0  # the last for which it is kept; 0 until the call that made it has counted


class ShardContext:
    """One assignment of the graph's rows to workers, and a cache of what has been derived from it.

    Deriving is a collective, so all workers must add and evict the same entries in the same call.
    """

    def __init__(self, comm: Communicator, slices: int = 1) -> None:
        self.comm = comm
        self.slices = slices
        self.is_current = True
        self.nodes: list[Sharding] = []
        self.begin()
        self._call = 1
        self._entries: dict[Hashable, _Entry] = {}
        self._used: set[_Entry] = set()  # in this call
        self._by_size: dict[int, Sharding] = {}

    @property
    def mesh(self) -> str:
        return f"{self.comm.size // self.slices}x{self.slices}"

    def begin(self) -> None:
        self.kernel_calls: list[Any] = []  # the programs that run on a graph in this call
        self.slices_taken: list[Any] = []
        self.plain_hash = xxhash.xxh3_64()
        self.plain_sums = [0.0, 0.0]
        self.outside_masks: set[str] = set()  # a digest of each plain mask or index, for checkpoints

    def record_plain(self, plain: Tensor) -> None:
        """A plain tensor that is combined with a sharded one must be the same everywhere, which the vote checks."""
        if not (plain.is_floating_point() or plain.is_complex()):
            digest = state.digest("", {"": to_plain(plain)})
            self.plain_hash.update(digest.encode())
            if plain.numel() > 1:
                self.outside_masks.add(digest)
        elif self.comm.size > 1 and not plain.requires_grad:  # other CPUs may round these differently
            values = to_plain(plain).cpu().reshape(-1).real.nan_to_num(0, 0, 0).double()
            self.plain_sums[0] += float(values.norm())
            self.plain_sums[1] += float(values.sum())

    def once(self, key: Hashable, build: Callable[[], T], per_mesh: bool = False) -> T:
        if key not in self._entries:
            with torch.inference_mode(False), torch.no_grad():
                self._entries[key] = _Entry(build(), per_mesh)
        entry = self._entries[key]
        self._used.add(entry)
        return entry.value

    def commit(self) -> None:
        for entry in self._used:
            max_idle = _MAX_IDLE_CALLS_IF_REUSED if entry.last_call else _MAX_IDLE_CALLS_IF_NEW
            entry.last_call = self._call + max_idle
        self._call += 1
        self.slices_taken = []
        self.evict()

    def evict(self) -> None:
        """Without a `commit`, nothing of the call is kept, since workers stop a failed one at different points."""
        self._entries = {key: entry for key, entry in self._entries.items() if entry.last_call >= self._call}
        self._used.clear()
        self._by_size.clear()

    def end(self) -> None:
        self.is_current = False
        self.kernel_calls = []
        self._entries.clear()

    def set_slices(self, slices: int) -> None:
        if slices != self.slices:
            self._entries = {key: entry for key, entry in self._entries.items() if not entry.per_mesh}
        self.slices = slices

    def register(self, sharding: Sharding) -> None:
        self._by_size[sharding.size] = sharding

    def guess(self, size: int) -> Sharding | None:
        """The sharding that a new tensor of so many rows is probably meant for. A wrong guess changes no result."""
        found = next((each for each in self.nodes if each.size == size), self._by_size.get(size))
        return found if size > 1 else None

    def sharding_for(self, size: int) -> Sharding:
        if found := self.guess(size):
            return found
        start, end = (size * rank // self.comm.size for rank in (self.comm.rank, self.comm.rank + 1))
        keys = functools.partial(torch.arange, start, end)
        return Sharding(self, name_of("even", size), size, end - start, size, keys)


@dataclass(eq=False)
class Sharding:
    """Each row has a *key*, which does not depend on the mesh: the id of the node or edge that it came from.

    Keys ascend with the row's position in the whole tensor, and are below `span`.
    """

    context: ShardContext
    name: str
    size: int  # of the whole
    rows: int  # here
    span: int
    make_keys: Callable[[], Tensor]
    targets: Sharding | None = None  # of edges: the nodes whose workers hold them
    merged: tuple[Sharding, int] | None = None  # it has so many rows for each of another's

    @property
    def comm(self) -> Communicator:
        return self.context.comm

    @functools.cached_property
    def keys(self) -> Tensor:
        with torch.inference_mode(False):
            return self.make_keys().to(torch.int32 if self.span < 2**31 else torch.int64)

    def positions(self) -> Tensor:
        """Where our rows are in the whole tensor."""
        if self.span == self.size:
            return self.keys.long()
        everyone = self.comm.all_gather
        return self.context.once(
            ("positions", self.name),
            lambda: torch.searchsorted(torch.cat(everyone(self.keys)).sort()[0], self.keys),
        )

    def directory(self) -> tuple[Tensor, list[int]]:
        """For each position, its place among all rows in rank order; and how many rows each rank has."""

        def build() -> tuple[Tensor, list[int]]:
            parts = self.comm.all_gather(self.positions().to(self.keys.dtype))
            places = torch.empty(self.size, dtype=self.keys.dtype)
            places[torch.cat(parts)] = torch.arange(self.size, dtype=self.keys.dtype)
            return places, list(map(len, parts))

        return self.context.once(("directory", self.name), build)

    def subset(self, name: str, mask: Tensor) -> Sharding:
        kept = mask.to("cpu", copy=True)
        rows = int(kept.count_nonzero())
        size = int(self.comm.all_reduce(torch.tensor(rows), "other"))
        if size == self.size:
            return self
        name = name_of(self.name, name)
        return Sharding(self.context, name, size, rows, self.span, lambda: self.keys[kept], self.targets)

    def times(self, count: int) -> Sharding:
        def keys() -> Tensor:
            return (self.keys.long()[:, None] * count + torch.arange(count)).flatten()

        sizes = (each * count for each in (self.size, self.rows, self.span))
        return Sharding(self.context, name_of(self.name, count), *sizes, keys, None, (self, count))  # type: ignore[call-arg, arg-type]


def joined(parts: Sequence[Sharding]) -> Sharding:
    def keys() -> Tensor:
        starts = itertools.accumulate((part.span for part in parts), initial=0)
        return torch.cat([part.keys.long() + start for part, start in zip(parts, starts, strict=False)])

    size, rows, span = (sum(getattr(part, name) for part in parts) for name in ("size", "rows", "span"))
    name = name_of(*(part.name for part in parts))
    return Sharding(parts[0].context, name, size, rows, span, keys, parts[0].targets)
