"""The aggregate of a layer's input features, which in full-batch training is the same at every step."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from edgefuse.core import process, settings
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import Owned, fingerprint
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

MIN_EDGES_A_NODE = 4  # with fewer, reading x for its fingerprint saves little
_MAX_MISSES = 3  # new contents in a row, after which it looks at only two calls of each pause
_PAUSE_CALLS = 100
_MAX_KEPT = 4  # for one graph: a mean, max, min and sum of the same input


@dataclass
class _Kept:
    calls: int = 0  # since the content last recurred
    last: tuple[Hashable, Owned] | None = None  # one field, as threads may share a graph

    @property
    def nbytes(self) -> int:
        return self.last[1].nbytes if self.last else 0


@dataclass
class _KeptInputs:
    """One graph's entries, the least recently used first."""

    entries: dict[Hashable, _Kept] = field(default_factory=dict)

    def entry(self, key: Hashable) -> _Kept:
        with process.lock:
            kept = self.entries[key] = self.entries.pop(key, _Kept())
            if len(self.entries) > _MAX_KEPT:
                del self.entries[next(iter(self.entries))]
        return kept

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in list(self.entries.values()))


def cached_aggregate(adjacency: Adjacency, x: Tensor, reduce: str) -> Tensor:
    """As `aggregate`, for a caller that neither changes the result nor hands it out."""
    if executor_for().records_ops or not _may_recur(adjacency, x):
        return aggregate(adjacency, x, reduce)
    topology = adjacency.topology
    kept = topology.memo.once("inputs", _KeptInputs).entry((reduce, adjacency.scale, x.shape[1], x.dtype))
    kept.calls += 1
    last = kept.last
    # A graph seen once costs nothing. The second call keeps its result, as a third would start tuning for nothing.
    if not (last or kept.calls > 1) or (kept.calls > _MAX_MISSES and kept.calls % _PAUSE_CALLS >= 2):
        kept.last = None
        return aggregate(adjacency, x, reduce)
    content = fingerprint(x.view(-1))
    if last and content == last[0]:
        kept.calls = 0
    else:
        kept.last = last = None  # freed first
        out = aggregate(adjacency, x, reduce)
        if max(graphs.nbytes, topology.nbytes) + out.nbytes > settings.cache_bytes():
            return out
        kept.last = last = (content, Owned.copy_of(out))
    return last[1].tensor()


def _may_recur(adjacency: Adjacency, x: Tensor) -> bool:
    if x.requires_grad or adjacency.weight is not None:
        return False
    if (
        not (x.is_cpu and holds_plain_values(x)) or active_transform()
    ):  # a GPU would have to wait for its fingerprint
        return False
    is_dense = adjacency.topology.num_edges >= MIN_EDGES_A_NODE * len(x)
    exact = x.dtype == adjacency.result_dtype(x.dtype) and x.dtype in (torch.float32, torch.float64)
    return is_dense and exact and x.dim() == 2 and x.is_contiguous() and torch.is_grad_enabled()
