"""How many rows each worker would hold and send on any mesh, for `costs.py`.

They are counted for the job's own number of workers, and estimated from a sample of the edges for any other.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from edgefuse.distributed.tensor import placement
from edgefuse.distributed.tensor.graphs import ShardedGraph
from edgefuse.ir.expressions import Domain

_SAMPLED_EDGES = 1 << 19
_MIN_SAMPLED_NODES = 2000


@dataclass(frozen=True)
class Geometry:
    slices: int
    rows: dict[Domain, np.ndarray]  # of each worker
    sent: np.ndarray  # [workers, parts]: how many of that worker's rows are in that part's halo
    local_edge_share: float  # the edges whose source is in the same part

    def part_rows(self, domain: Domain) -> np.ndarray:
        """For each worker, the rows of its whole part."""
        return self.rows[domain].reshape(-1, self.slices).sum(1).repeat(self.slices)

    @property
    def halo_rows(self) -> np.ndarray:
        return self.sent.sum(0).repeat(self.slices)


def slice_counts(workers: int) -> list[int]:
    return [count for count in range(1, workers + 1) if workers % count == 0]


class GraphSample:
    """Making one is a collective. `geometry` is not."""

    def __init__(self, graph: ShardedGraph) -> None:
        comm = graph.context.comm
        shardings = graph.shardings
        self._rows = {at: np.array(comm.all_gather_object(each.rows)) for at, each in shardings.items()}
        sources = graph.ids(Domain.SOURCE)
        needs: Any = placement.find_halo(shardings[Domain.SOURCE], sources).exchange.sent
        self._sent = {}
        for slices in slice_counts(comm.size):
            parts = [needs[first : first + slices] for first in range(0, comm.size, slices)]
            counts = [len(torch.cat(part).unique()) for part in parts]
            counts[comm.rank // slices] = 0
            self._sent[slices] = np.array(comm.all_gather_object(counts))
        # All the edges of some sources, with where each end lies in the order in which workers hold the rows.
        self._every = max(1, min(graph.num_edges // _SAMPLED_EDGES, graph.num_sources // _MIN_SAMPLED_NODES))
        is_sampled = np.random.default_rng(0).integers(self._every, size=graph.num_sources) == 0
        chosen = np.flatnonzero(is_sampled[sources.numpy()])
        self._ends = [
            torch.cat(comm.all_gather(shardings[end].directory()[0][ids[chosen]])).long().numpy()
            for end, ids in ((Domain.SOURCE, sources), (Domain.TARGET, graph.ids(Domain.TARGET)))
        ]

    def geometry(self, workers: int, slices: int) -> Geometry:
        is_ours = workers == len(self._rows[Domain.EDGE])
        rows = self._rows
        if not is_ours:
            rows = {domain: np.full(workers, own.sum() / workers) for domain, own in rows.items()}
        owner, reader = (
            np.minimum(np.searchsorted(rows[end].cumsum(), places, "right"), workers - 1)
            for end, places in zip((Domain.SOURCE, Domain.TARGET), self._ends, strict=True)
        )
        is_in_halo = owner // slices != reader // slices
        parts = workers // slices
        if is_ours:
            sent = self._sent[slices]
        else:
            _, firsts = np.unique((self._ends[0] * parts + reader // slices)[is_in_halo], return_index=True)
            pairs = (owner * parts + reader // slices)[is_in_halo][firsts]
            counted = np.bincount(pairs, minlength=workers * parts).reshape(workers, parts)
            # A sample's largest row or column is mostly noise, so all get the mean.
            sent = counted if self._every == 1 else np.full(counted.shape, counted.mean() * self._every)
        return Geometry(slices, rows, sent, 1 - float(is_in_halo.mean()) if len(is_in_halo) else 1.0)
