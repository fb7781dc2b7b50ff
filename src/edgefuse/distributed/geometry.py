"""What each worker would hold and send on any mesh: counted for our own number of workers, and sampled for others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from edgefuse.distributed.tensor import placing
from edgefuse.distributed.tensor.graphs import ShardedGraph
from edgefuse.distributed.tensor.spaces import Space
from edgefuse.ir.expressions import Domain

_SAMPLED_EDGES = 1 << 19
_FEWEST_NODES = 2000


@dataclass(frozen=True)
class Geometry:
    slices: int
    rows: dict[Domain, np.ndarray]  # of each worker
    sent: np.ndarray  # [workers, parts]: the rows that are far for that part
    near_share: float  # of the edges

    def of_part(self, domain: Domain) -> np.ndarray:
        """For each worker, the rows of its whole part."""
        return self.rows[domain].reshape(-1, self.slices).sum(1).repeat(self.slices)

    @property
    def far(self) -> np.ndarray:
        return self.sent.sum(0).repeat(self.slices)


def slice_counts(workers: int) -> list[int]:
    return [count for count in range(1, workers + 1) if workers % count == 0]


class Survey:
    """Takes every worker to make, and none to ask."""

    def __init__(self, graph: ShardedGraph) -> None:
        group, spaces = graph.world.group, graph.spaces
        self._rows = {domain: np.array(group.share(space.rows)) for domain, space in spaces.items()}
        needs: Any = placing.access(spaces[Domain.SOURCE], graph.ids(Domain.SOURCE)).far.sent
        self._sent = {}
        for slices in slice_counts(group.size):
            parts = [needs[first : first + slices] for first in range(0, group.size, slices)]
            counts = [
                len(torch.cat(part).unique()) * (at != group.rank // slices) for at, part in enumerate(parts)
            ]
            self._sent[slices] = np.array(group.share(counts))
        # All the edges of some sources, with where each end lies in the order in which rows are dealt.
        self._every = max(1, min(graph.num_edges // _SAMPLED_EDGES, graph.num_sources // _FEWEST_NODES))
        sources, targets = graph.ids(Domain.SOURCE).numpy(), graph.ids(Domain.TARGET).numpy()
        chosen = np.flatnonzero(
            (np.random.default_rng(0).integers(self._every, size=graph.num_sources) == 0)[sources]
        )
        self._ends = [
            torch.cat(group.gather(_places(spaces[end], ids[chosen]))).numpy().astype(np.int64)
            for end, ids in ((Domain.SOURCE, sources), (Domain.TARGET, targets))
        ]

    def geometry(self, workers: int, slices: int) -> Geometry:
        is_ours = workers == len(self._rows[Domain.EDGE])
        rows = (
            self._rows
            if is_ours
            else {domain: np.full(workers, own.sum() / workers) for domain, own in self._rows.items()}
        )
        owner, reader = (
            np.minimum(np.searchsorted(rows[end].cumsum(), domains, "right"), workers - 1)
            for end, domains in zip((Domain.SOURCE, Domain.TARGET), self._ends, strict=True)
        )
        is_far, parts = owner // slices != reader // slices, workers // slices
        if is_ours:
            sent = self._sent[slices]
        else:
            _, firsts = np.unique((self._ends[0] * parts + reader // slices)[is_far], return_index=True)
            pairs = (owner * parts + reader // slices)[is_far][firsts]
            counted = np.bincount(pairs, minlength=workers * parts).reshape(workers, parts) * float(
                self._every
            )
            # A sample's largest row or column is mostly noise, so all get the mean.
            sent = counted if self._every == 1 else np.full_like(counted, counted.mean())
        return Geometry(slices, rows, sent, 1 - float(is_far.mean()) if len(is_far) else 1.0)


def _places(space: Space, ids: np.ndarray) -> torch.Tensor:
    return space.directory()[0][torch.from_numpy(ids)]
