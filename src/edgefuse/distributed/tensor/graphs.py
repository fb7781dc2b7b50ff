"""A sharded graph, and each worker's layout of it. Every edge is with its target, so only sources can be far."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import memory
from edgefuse.distributed.tensor import placing
from edgefuse.distributed.tensor.exchange import Exchange
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import Space, joined
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.eager import Executor

_FEWEST_INTERIOR = 0.1  # of the edges, for a second kernel to be worth it


@dataclass(frozen=True)
class Side:
    topology: Topology
    edges: Callable[[], Tensor] | None  # which of the layout's edges it has, if not all


class Layout:
    """The edges of one part, numbered for one worker."""

    def __init__(self, graph: ShardedGraph, slices: int) -> None:
        self._graph, self._slices = graph, slices
        self.near = {domain: self._pooling(graph.spaces[domain]) for domain in (Domain.SOURCE, Domain.TARGET)}
        self.near[Domain.EDGE] = self._pooling(graph.spaces[Domain.EDGE])
        self.sources = placing.access(
            graph.spaces[Domain.SOURCE], self._pooled(Domain.SOURCE), slices, "rows"
        )
        self.far = sum(self.sources.far.counts)

    def _pooling(self, space: Space) -> Exchange:
        group = space.world.group
        inside = [rank // self._slices == group.rank // self._slices for rank in range(group.size)]
        counts = [count * is_inside for count, is_inside in zip(group.share(space.rows), inside, strict=True)]
        return Exchange(
            group,
            space.rows,
            [None if each else torch.empty(0, dtype=torch.long) for each in inside],
            counts,
            "rows",
        )

    def _pooled(self, end: Domain) -> Tensor:
        ids = self._graph.ids(end)
        return ids if self._slices == 1 else replace(self.near[Domain.EDGE], label="other").pull(ids)

    def _numbered(self) -> tuple[np.ndarray, np.ndarray, int]:
        space = self._graph.spaces[Domain.TARGET]
        (domains, counts), rank = space.directory(), space.world.group.rank
        targets = domains.index_select(0, self._pooled(Domain.TARGET)).sub_(
            sum(counts[: rank - rank % self._slices])
        )
        sources = self.sources.numbered(self._pooled(Domain.SOURCE))
        return sources.numpy(), targets.numpy(), sum(self.near[Domain.TARGET].counts)

    def sides(self, split: str) -> list[Side]:
        """One, or the one that needs no far row and then the rest. A sum is split by "edges", and others by "rows"."""

        def build() -> tuple[Layout, list[Side]]:
            sides = self._split(split)
            for side in sides:
                side.topology.rows()
            memory.trim()  # a part's temporaries are too small for the allocator to return them by itself
            return self, sides

        return self._graph.world.once(("sides", id(self), split), build)[1]

    def _split(self, split: str) -> list[Side]:
        (sources, targets, rows), near = self._numbered(), self.sources.near
        late = sources >= near
        if split == "rows":
            waits = np.zeros(rows, bool)
            waits[targets[late]] = True
            late = waits[targets]
        if not (split and self.far) or (
            split == "rows" and np.count_nonzero(late) > len(late) * (1 - _FEWEST_INTERIOR)
        ):
            return [Side(Topology(sources, targets, near + self.far, rows), None)]
        bits, count, skipped = np.packbits(late), len(late), near * (split == "edges")

        def edges(is_late: bool) -> Tensor:
            return torch.from_numpy(np.flatnonzero(np.unpackbits(bits, count=count) == is_late))

        first = Topology(sources[~late], targets[~late], near, rows)
        second = Topology(sources[late] - skipped, targets[late], near + self.far - skipped, rows)
        return [Side(first, functools.partial(edges, False)), Side(second, functools.partial(edges, True))]


class ShardedGraph:
    """Stands in for a Topology. With `loops`, it has the edges that are not loops and then a loop on each node."""

    executor: ClassVar[Executor]

    def __init__(self, sources: Sharded, targets: Sharded, ends: tuple[Space, Space], loops: bool) -> None:
        self.world, self.name = (
            sources.space.world,
            (sources.content(), targets.content(), ends[0].name, loops),
        )
        self._ends = {Domain.SOURCE: sources.local.cpu(), Domain.TARGET: targets.local.cpu()}
        if sources.token is None or targets.token is None:  # their owner may change them
            self._ends = {end: ids.clone() for end, ids in self._ends.items()}
        edges, self._kept = sources.space, None
        if loops:
            self._kept = self._ends[Domain.SOURCE] != self._ends[Domain.TARGET]
            edges = joined([edges.subset(f"no loops {self.name}", self._kept), ends[1]])
        self.spaces = {Domain.SOURCE: ends[0], Domain.TARGET: ends[1], Domain.EDGE: edges}
        self.num_sources, self.num_targets, self.num_edges = (space.size for space in self.spaces.values())
        self.is_at_targets = placing.access(ends[1], self._ends[Domain.TARGET]).is_near

    def ids(self, end: Domain) -> Tensor:
        ids = self._ends[end].to(torch.int32 if self.spaces[end].size < 2**31 else torch.int64)
        if self._kept is None:
            return ids
        return torch.cat(
            [
                torch.from_numpy(ids.numpy()[self._kept.numpy()]),
                self.spaces[Domain.TARGET].positions().to(ids.dtype),
            ]
        )

    def layout(self, slices: int) -> Layout:
        return self.world.once(("layout", self.name, slices), lambda: Layout(self, slices))

    def values(self, kind: str, dtype: str, device: torch.device) -> Tensor:
        """The "divisors" or the "scales"."""

        def build() -> Sharded:
            space = self.spaces[Domain.TARGET]
            degrees = torch.bincount(self.ids(Domain.TARGET), minlength=space.size)[
                space.positions()
            ].double()
            values = (
                degrees.clamp(min=1)
                if kind == "divisors"
                else torch.where(degrees > 0, 1 / degrees.sqrt(), 0)
            )
            return Sharded(values.to(getattr(torch, dtype)), space).named(f"{kind} {self.name}")

        return self.world.once((kind, dtype, self.name), build)
