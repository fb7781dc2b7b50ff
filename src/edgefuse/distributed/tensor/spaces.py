"""How the rows of a tensor are dealt out: all that two tensors must share to be combined row by row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

from edgefuse.distributed.comm.group import Group
from edgefuse.frontend.entry import realise
from edgefuse.graph.content import fingerprint

T = TypeVar("T")

_KEPT_IF_NEW, _KEPT_IF_REUSED = 2, 200  # calls without a use


def name_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@dataclass
class _Entry:
    value: Any
    made: int
    used: int


class World:
    """One dealing of the graph, and what has been derived from it.

    Deriving takes every worker, so all must remember and forget the same things in the same call.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.slices, self.is_current = group, 1, True
        self.nodes: list[Space] = []
        self.begin()
        self._calls = 0
        self._entries: dict[Hashable, _Entry] = {}
        self._before: dict[Hashable, int] = {}  # when each was last used, before this call
        self._by_size: dict[int, Space] = {}

    def begin(self) -> None:
        self.uses: list[Any] = []  # the programs that run on a graph in this call
        self.slices_taken: list[Any] = []
        self._exact, self._rough = xxhash.xxh3_64(), [0.0, 0.0]

    def witness(self, plain: Tensor) -> None:
        """A plain tensor that meets sharded rows must be the same on every worker. Weights are compared elsewhere."""
        if self.group.size == 1 or plain.requires_grad:
            return
        values = realise(plain).cpu().reshape(-1).contiguous()
        if values.is_floating_point() or values.is_complex():  # which other CPUs may round differently
            values = values.real.nan_to_num(0, 0, 0).double()
            self._rough = [self._rough[0] + float(values.norm()), self._rough[1] + float(values.sum())]
        else:
            self._exact.update(repr(fingerprint(values)).encode())

    @property
    def witnessed(self) -> list[Any]:
        return [self._exact.hexdigest(), *self._rough]

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._entries:
            with torch.inference_mode(False), torch.no_grad():
                self._entries[key] = _Entry(build(), self._calls, self._calls)
        entry = self._entries[key]
        self._before.setdefault(key, entry.used)
        entry.used = self._calls
        return entry.value

    def commit(self) -> None:
        self._calls += 1
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if self._calls - entry.used <= (_KEPT_IF_NEW if entry.used == entry.made else _KEPT_IF_REUSED)
        }
        self._before.clear()
        self._by_size.clear()
        self.slices_taken = []

    def roll_back(self) -> None:
        """Workers stop a failed call at different points, so none may keep anything of it."""
        for key, used in self._before.items():
            self._entries[key].used = used
        self._entries = {key: entry for key, entry in self._entries.items() if entry.made < self._calls}
        self._before.clear()
        self._by_size.clear()

    def end(self) -> None:
        self.is_current, self.uses = False, []
        self._entries.clear()

    def cut_into(self, slices: int) -> None:
        if slices != self.slices:
            unused = ("layout", "sides", "kept rows", "kept edges")
            self._entries = {key: entry for key, entry in self._entries.items() if key[0] not in unused}  # type: ignore[index]
        self.slices = slices

    def note(self, space: Space) -> None:
        self._by_size[space.size] = space

    def guess(self, size: int) -> Space | None:
        """The space that a new tensor of so many rows is probably meant for. A wrong guess changes no result."""
        found = next((space for space in self.nodes if space.size == size), None) or self._by_size.get(size)
        return found if size > 1 else None

    def space_for(self, size: int) -> Space:
        if found := self.guess(size):
            return found
        start, end = (size * rank // self.group.size for rank in (self.group.rank, self.group.rank + 1))
        return Space(self, name_of("even", size), size, end - start, size, lambda: torch.arange(start, end))


@dataclass(eq=False)
class Space:
    """Each row has a *key*, which does not depend on the mesh: the id of the node or edge that it came from.

    Keys ascend with the row's position in the whole tensor, and are below `span`.
    """

    world: World
    name: str
    size: int  # of the whole
    rows: int  # here
    span: int
    make_keys: Callable[[], Tensor]
    targets: Space | None = None  # of edges: the nodes whose workers hold them
    merged: tuple[Space, int] | None = field(default=None)  # it has so many rows for each of another's

    @functools.cached_property
    def keys(self) -> Tensor:
        with torch.inference_mode(False):
            return self.make_keys().to(torch.int32 if self.span < 2**31 else torch.int64)

    def positions(self) -> Tensor:
        """Of our rows, in the whole tensor."""
        if self.span == self.size:
            return self.keys.long()
        everyone = self.world.group.gather
        return self.world.once(
            ("positions", self.name),
            lambda: torch.searchsorted(torch.cat(everyone(self.keys)).sort()[0], self.keys),
        )

    def directory(self) -> tuple[Tensor, list[int]]:
        """For each position, its place among all rows in rank order; and how many rows each rank has."""

        def build() -> tuple[Tensor, list[int]]:
            parts = self.world.group.gather(self.positions().to(self.keys.dtype))
            places = torch.empty(self.size, dtype=self.keys.dtype)
            places[torch.cat(parts)] = torch.arange(self.size, dtype=self.keys.dtype)
            return places, list(map(len, parts))

        return self.world.once(("directory", self.name), build)

    def subset(self, name: str, mask: Tensor) -> Space:
        kept = mask.to("cpu", copy=True)
        rows = int(kept.count_nonzero())
        size = int(self.world.group.sum(torch.tensor(rows), "other"))
        if size == self.size:
            return self
        return Space(
            self.world, name_of(self.name, name), size, rows, self.span, lambda: self.keys[kept], self.targets
        )

    def times(self, count: int) -> Space:
        def keys() -> Tensor:
            return (self.keys.long()[:, None] * count + torch.arange(count)).flatten()

        sizes = (each * count for each in (self.size, self.rows, self.span))
        return Space(self.world, name_of(self.name, count), *sizes, keys, None, (self, count))  # type: ignore[call-arg, arg-type]


def joined(parts: Sequence[Space]) -> Space:
    def keys() -> Tensor:
        return torch.cat(
            [part.keys.long() + sum(p.span for p in parts[:at]) for at, part in enumerate(parts)]
        )

    size, rows, span = (sum(getattr(part, field) for part in parts) for field in ("size", "rows", "span"))
    name = name_of(*(part.name for part in parts))
    return Space(parts[0].world, name, size, rows, span, keys, parts[0].targets)
