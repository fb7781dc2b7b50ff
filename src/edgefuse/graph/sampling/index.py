"""What the sampler reads: each node's incoming edges, and the times or weights that restrict the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.core.errors import GraphError
from edgefuse.graph import layouts
from edgefuse.graph.indices import as_array, as_vector, checked_copy, checked_pointers, index_dtype

_BLOCK_EDGES = 1 << 20
_MAX_DEGREE = 2**32 - 1  # a draw has at most 32 bits


class InEdges:
    """A validated copy of a CSC matrix. It is held in tensors, which spawned workers share and do not copy."""

    @watch.point("prepare")
    def __init__(self, pointers: Any, sources: Any, num_sources: int | None) -> None:
        sources = as_vector(sources, "row")
        pointers = checked_pointers(pointers, len(sources), "colptr")
        if len(sources) > _MAX_DEGREE and np.diff(pointers).max() > _MAX_DEGREE:
            raise GraphError(f"a node has more than {_MAX_DEGREE} edges, which is too many to sample from")
        self.num_targets = len(pointers) - 1
        self.num_edges = len(sources)
        self.num_sources = int(sources.max(initial=-1)) + 1 if num_sources is None else num_sources
        dtype = index_dtype(self.num_sources, self.num_edges)
        self.pointers = torch.from_numpy(pointers.astype(dtype, copy=False))
        self.sources = torch.from_numpy(checked_copy(sources, self.num_sources, "source", dtype))

    def check_times(self, times: Tensor, of_edges: bool) -> None:
        """The sampler finds the edges up to a time by bisection, so each node's must be in order."""
        values = as_array(times)
        pointers = self.pointers.numpy()
        sources = self.sources.numpy()
        for start in range(0, self.num_edges, _BLOCK_EDGES):
            block = slice(start, start + _BLOCK_EDGES + 1)
            in_order = values[block] if of_edges else values[sources[block]]
            falls = np.flatnonzero(in_order[1:] < in_order[:-1]) + (start + 1)
            targets = np.searchsorted(pointers, falls.astype(pointers.dtype), side="right") - 1
            if len(unsorted := targets[pointers[targets] != falls]):
                raise ValueError(
                    f"the edges into node {unsorted[0]} are not sorted by time; "
                    "sort them, or make a loader on an edge_index with is_sorted=False, which will"
                )


@dataclass(frozen=True)
class Relation:
    """One edge type, and how to sample it. Times and weights are in the order of `edges`."""

    source_type: Any
    target_type: Any
    edges: InEdges
    fan_outs: Sequence[int]  # for each hop; below zero takes every edge
    edge_times: Tensor | None = None
    source_times: Tensor | None = None
    weights: Tensor | None = None


def as_times(times: Any, count: int | None, name: str) -> Tensor:
    """Contiguous int64 on the CPU, with at least `count` entries."""
    times = torch.as_tensor(times)
    if times.is_floating_point() or times.is_complex():
        raise TypeError(f"{name} must hold integers, but holds {times.dtype}; scale it and use .long()")
    return _vector(times, count, name, torch.int64)


def as_weights(weights: Any, count: int) -> Tensor:
    """Contiguous float32 or float64 on the CPU, finite and not negative."""
    weights = torch.as_tensor(weights)
    dtype = torch.float64 if weights.dtype == torch.float64 else torch.float32
    weights = _vector(weights, count, "the edge weights", dtype)
    if len(invalid := weights[~(weights.isfinite() & (weights >= 0))]):
        raise ValueError(f"the edge weights must be finite and not negative, but one is {invalid[0].item()}")
    return weights


def _vector(values: Tensor, count: int | None, name: str, dtype: torch.dtype) -> Tensor:
    if values.dim() == 0 or values.numel() != len(values) or len(values) < (count or 0):
        raise ValueError(f"{name} must be a vector of {count} values, but has shape {list(values.shape)}")
    return values.detach().to("cpu", dtype).contiguous().view(-1)


@watch.point("prepare")
def sorted_by_target(
    edge_index: Sequence[Any], counts: tuple[int, int], times: Tensor | None, of_edges: bool
) -> layouts.Rows:
    """A stable sort by target, and within a target by the time of the edge or of its source."""
    dtype = index_dtype(*counts, len(edge_index[0]))
    sources, targets = (
        checked_copy(as_vector(end, "edge_index"), count, role, dtype)
        for end, count, role in zip(edge_index, counts, ("source", "target"), strict=True)
    )
    if times is None:
        return layouts.grouped(targets, counts[1], sources, counts[0])
    times = as_times(times, len(sources) if of_edges else counts[0], "the time attribute")
    in_time = times[: len(sources)] if of_edges else times[torch.from_numpy(sources)]
    order = in_time.argsort(stable=True).numpy().astype(dtype)
    rows = layouts.grouped(targets[order], counts[1], sources[order], counts[0])
    return layouts.Rows(rows.pointers, rows.columns, order[rows.ids], counts[0])
