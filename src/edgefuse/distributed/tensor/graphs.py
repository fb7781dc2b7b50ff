"""A sharded graph, and each worker's layout of it, on which `programs.run` executes.

Every edge is with its target, so only sources can be in the halo: the rows that a worker reads and others own.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import memory
from edgefuse.distributed.tensor import placement
from edgefuse.distributed.tensor.exchange import Exchange
from edgefuse.distributed.tensor.row_sharding import Sharding, joined
from edgefuse.distributed.tensor.sharded import Sharded, StaticKey
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.eager import Executor

_MIN_INTERIOR_SHARE = 0.1  # of the edges, for a second kernel to be worth it


class Overlap(enum.Enum):
    """What is computed while the halo travels."""

    NOTHING = enum.auto()
    LOCAL_EDGES = enum.auto()  # for a sum, which can be continued
    INTERIOR_ROWS = enum.auto()  # those with no source in the halo


@dataclass(frozen=True, eq=False)
class Subgraph:
    topology: Topology
    edges: Callable[[], Tensor] | None  # which of the layout's edges it has, if not all


class Layout:
    """The edges of one part, numbered for one worker."""

    def __init__(self, graph: ShardedGraph, slices: int) -> None:
        self._graph = graph
        self._slices = slices
        # These bring together the rows of the workers that share a part.
        self.pooling = {domain: self._pooling(sharding) for domain, sharding in graph.shardings.items()}
        sources = self._pooled(Domain.SOURCE)
        self.halo = placement.find_halo(graph.shardings[Domain.SOURCE], sources, slices, "rows")

    def _pooling(self, sharding: Sharding) -> Exchange:
        comm = sharding.comm
        inside = [rank // self._slices == comm.rank // self._slices for rank in range(comm.size)]
        rows = comm.all_gather_object(sharding.rows)
        counts = [count if is_inside else 0 for count, is_inside in zip(rows, inside, strict=True)]
        sent = [None if each else torch.empty(0, dtype=torch.long) for each in inside]
        return Exchange(comm, sharding.rows, sent, counts, "rows")

    def _pooled(self, end: Domain) -> Tensor:
        ids = self._graph.ids(end)
        return ids if self._slices == 1 else replace(self.pooling[Domain.EDGE], label="other").pull(ids)

    def _numbered(self) -> tuple[np.ndarray, np.ndarray, int]:
        sharding = self._graph.shardings[Domain.TARGET]
        places, counts = sharding.directory()
        rank = sharding.comm.rank
        part_start = sum(counts[: rank - rank % self._slices])
        targets = places.index_select(0, self._pooled(Domain.TARGET)).sub_(part_start)
        sources = self.halo.numbered(self._pooled(Domain.SOURCE))
        return sources.numpy(), targets.numpy(), sum(self.pooling[Domain.TARGET].counts)

    def subgraphs(self, overlap: Overlap) -> list[Subgraph]:
        """All the edges, or those that need no halo row and then the rest."""

        def build() -> list[Subgraph]:
            subgraphs = self._split(overlap)
            for subgraph in subgraphs:
                subgraph.topology.rows()
            memory.trim()  # a part's temporaries are too small for the allocator to return them by itself
            return subgraphs

        return self._graph.context.once(("subgraphs", self, overlap), build, per_mesh=True)

    def _split(self, overlap: Overlap) -> list[Subgraph]:
        sources, targets, rows = self._numbered()
        local = self.halo.num_local
        columns = local + sum(self.halo.exchange.counts)
        late = sources >= local  # the edges that wait for the halo
        is_worth_it = overlap is not Overlap.NOTHING and columns > local
        if overlap is Overlap.INTERIOR_ROWS:
            waits = np.zeros(rows, bool)
            waits[targets[late]] = True
            late = waits[targets]
            is_worth_it &= int(np.count_nonzero(late)) <= len(late) * (1 - _MIN_INTERIOR_SHARE)
        if not is_worth_it:
            return [Subgraph(Topology(sources, targets, columns, rows), None)]
        bits = np.packbits(late)
        count = len(late)
        skipped = local if overlap is Overlap.LOCAL_EDGES else 0

        def edges(is_late: bool) -> Tensor:
            return torch.from_numpy(np.flatnonzero(np.unpackbits(bits, count=count) == is_late))

        first = Topology(sources[~late], targets[~late], local, rows)
        second = Topology(sources[late] - skipped, targets[late], columns - skipped, rows)
        return [Subgraph(first, lambda: edges(False)), Subgraph(second, lambda: edges(True))]


class ShardedGraph:
    """Stands in for a Topology. With `loops`, it has the edges that are not loops and then a loop on each node."""

    executor: ClassVar[Executor]

    def __init__(
        self, sources: Sharded, targets: Sharded, ends: tuple[Sharding, Sharding], loops: bool
    ) -> None:
        self.context = sources.sharding.context
        self.name = (sources.content(), targets.content(), ends[0].name, loops)
        self._ends = {Domain.SOURCE: sources.local.cpu(), Domain.TARGET: targets.local.cpu()}
        if sources.static_key is None or targets.static_key is None:  # their owner may change them
            self._ends = {end: ids.clone() for end, ids in self._ends.items()}
        edges = sources.sharding
        self._kept = None
        if loops:
            self._kept = self._ends[Domain.SOURCE] != self._ends[Domain.TARGET]
            edges = joined([edges.subset(f"no loops {self.name}", self._kept), ends[1]])
        self.shardings = {Domain.SOURCE: ends[0], Domain.TARGET: ends[1], Domain.EDGE: edges}
        self.num_sources = ends[0].size
        self.num_targets = ends[1].size
        self.num_edges = edges.size
        self.is_at_targets = placement.find_halo(ends[1], self._ends[Domain.TARGET]).is_empty

    def ids(self, end: Domain) -> Tensor:
        ids = self._ends[end].to(torch.int32 if self.shardings[end].size < 2**31 else torch.int64)
        if self._kept is None:
            return ids
        loops = self.shardings[Domain.TARGET].positions().to(ids.dtype)
        return torch.cat([torch.from_numpy(ids.numpy()[self._kept.numpy()]), loops])

    def layout(self, slices: int) -> Layout:
        return self.context.once(("layout", self.name, slices), lambda: Layout(self, slices), per_mesh=True)

    def values(self, kind: str, dtype: str, device: torch.device) -> Tensor:
        """For each target, the "divisors" of a mean or the "scales" of GCN's normalisation."""

        def build() -> Sharded:
            sharding = self.shardings[Domain.TARGET]
            degrees = torch.bincount(self.ids(Domain.TARGET), minlength=sharding.size)
            degrees = degrees[sharding.positions()].double()
            scales = torch.where(degrees > 0, 1 / degrees.sqrt(), 0)
            values = (degrees.clamp(min=1) if kind == "divisors" else scales).to(getattr(torch, dtype))
            return Sharded(values, sharding).with_static_key(StaticKey(f"{kind} {self.name}"))

        return self.context.once((kind, dtype, self.name), build)
