"""`NeighborSampler._sample` on our sampler, and the sort that its constructor starts with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from edgefuse.core import settings
from edgefuse.core.errors import GraphError
from edgefuse.graph.indices import as_vector, check_nodes
from edgefuse.graph.sampling import hops
from edgefuse.graph.sampling.frontier import Strategy
from edgefuse.graph.sampling.index import as_times, sorted_by_target
from edgefuse.pyg.loaders.index import Index, index_of

_MAX_FAN_OUT = 2**31 - 1
# Pyg-lib leaves so few edges to torch's sort, which is not stable. Its order decides which edge a draw means.
_MAX_EDGES_SORTED_BY_TORCH = 1 << 15


def has_only_torch_sparse() -> bool:
    return torch_geometric.typing.WITH_TORCH_SPARSE and not torch_geometric.typing.WITH_PYG_LIB


def fallback_reason(sampler: Any) -> str:
    """Why stock must sample, or "". Where an installed extension would draw other batches than ours, it does."""
    flags = torch_geometric.typing
    if settings.backend() == "reference":
        return "EDGEFUSE_BACKEND is reference"
    if flags.WITH_PYG_LIB and sampler.subgraph_type != SubgraphType.induced:
        is_weighted = sampler.edge_weight is not None
        return "pyg-lib is installed, and draws by weight in its own way" if is_weighted else ""
    if flags.WITH_TORCH_SPARSE and not sampler.disjoint and sampler.edge_weight is None:
        return "torch-sparse is installed, and draws other batches"
    return ""


def to_csc(stock: Callable[..., Any], data: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """PyG's function of that name, by a stable counting sort. The sources and the permutation come in 32 bits."""
    if hasattr(data, "adj") or hasattr(data, "adj_t") or data.edge_index is None:
        return stock(data, **options)
    if data.edge_index.ndim != 2 or len(data.edge_index) != 2:
        raise GraphError(f"edge_index must have shape [2, edges], but has {list(data.edge_index.shape)}")
    step = -1 if options.get("to_transpose") else 1
    ends = [as_vector(end, "edge_index") for end in data.edge_index.unbind()][::step]
    sizes = [data.size(0), data.size(1)][::step]
    sources, targets = (
        int(end.max(initial=-1)) + 1 if size is None else size for end, size in zip(ends, sizes, strict=True)
    )
    edge_time = options.get("edge_time")
    times = options.get("src_node_time") if edge_time is None else edge_time
    if options.get("is_sorted") or (times is None and len(ends[1]) <= _MAX_EDGES_SORTED_BY_TORCH):
        _check_edges(ends, (sources, targets), bool(options.get("is_sorted")))
        return stock(data, **options)
    rows = sorted_by_target(ends, (sources, targets), times, of_edges=edge_time is not None)
    pointers = torch.from_numpy(rows.pointers).to(torch.promote_types(data.edge_index.dtype, torch.int32))
    return pointers, torch.from_numpy(rows.columns), torch.from_numpy(rows.ids)


def _check_edges(ends: list[np.ndarray], counts: tuple[int, int], is_sorted: bool) -> None:
    """Before the sort, so that an error gives the caller's number for the edge."""
    for nodes, count, role in zip(ends, counts, ("source", "target"), strict=True):
        check_nodes(nodes, count, role)
    if is_sorted and (falls := ends[1][1:] < ends[1][:-1]).any():
        raise GraphError(
            f"is_sorted is True, but edge {falls.argmax() + 1} has a lower target than the edge before it; "
            "sort edge_index by its second row, or pass is_sorted=False"
        )


def sample(sampler: Any, seed: Any, seed_time: Any) -> Any:
    index = index_of(sampler)
    is_typed = isinstance(seed, dict)
    if is_typed != sampler.is_hetero:
        raise TypeError("the seeds of a heterogeneous graph need a node type, and no others may have one")
    seeds, seed_times = (seed, seed_time) if is_typed else ({None: seed}, {None: seed_time})
    if unknown := seeds.keys() - index.tables.counts.keys():
        raise GraphError(
            f"the seeds have node type {unknown.pop()!r}, but the graph has {list(index.tables.counts)}"
        )
    if sampler.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy must be 'uniform' or 'last', but is {sampler.temporal_strategy!r}"
        )
    is_induced = sampler.subgraph_type == SubgraphType.induced
    if is_induced and sampler.disjoint:
        raise ValueError(
            "'disjoint' sampling not supported for neighbor sampling with subgraph_type='induced'"
        )
    request = hops.Request(
        seeds,
        _seed_times(index, seeds, seed_times or {}) if sampler.is_temporal else None,
        Strategy(bool(sampler.replace), latest=sampler.temporal_strategy == "last"),
        bool(sampler.disjoint),
        is_induced,
    )
    subgraph = hops.sample(index.relations(_fan_outs(sampler)), index.tables, request)
    return _output(sampler, subgraph, index.dtype, counts_hops=not is_induced)


def _fan_outs(sampler: Any) -> dict[Any, list[int]]:
    if sampler.is_hetero:
        by_name = sampler.num_neighbors.get_mapped_values(sampler.edge_types)
        fan_outs = {kind: by_name[sampler.to_rel_type[kind]] for kind in sampler.edge_types}
    else:
        fan_outs = {None: sampler.num_neighbors.get_mapped_values()}
    if sampler.replace and any(each > _MAX_FAN_OUT for values in fan_outs.values() for each in values):
        raise ValueError(f"with replacement num_neighbors may be at most {_MAX_FAN_OUT}")
    return {
        kind: [max(-1, min(operator.index(each), _MAX_FAN_OUT)) for each in values]
        for kind, values in fan_outs.items()
    }


def _seed_times(index: Index, seeds: dict[Any, Any], given: dict[Any, Any]) -> Tensor:
    """Without a time of its own a seed has that of its node."""
    parts = []
    for kind, nodes in seeds.items():
        if given.get(kind) is not None:
            parts.append(as_times(given[kind], len(nodes), "the seeds' times")[: len(nodes)])
        elif kind in index.values["node_time"]:
            checked = hops.checked_seeds(nodes, kind, index.tables.counts[kind])
            parts.append(index.values["node_time"][kind][torch.from_numpy(checked)])
        else:
            raise ValueError("the seed nodes have no time attribute; pass input_time or edge_label_time")
    return torch.cat(parts)


def _output(sampler: Any, subgraph: hops.Subgraph, dtype: torch.dtype, counts_hops: bool) -> Any:
    is_backward = getattr(sampler, "sample_direction", "forward") == "backward"
    edges = {kind and kind[::-1] if is_backward else kind: each for kind, each in subgraph.edges.items()}
    ends = {kind: each.edge_index.to(dtype).unbind() for kind, each in edges.items()}
    fields = {
        "node": {kind: nodes.to(dtype) for kind, nodes in subgraph.nodes.items()},
        "row": {kind: pair[is_backward] for kind, pair in ends.items()},
        "col": {kind: pair[not is_backward] for kind, pair in ends.items()},
        "edge": {kind: each.positions.to(dtype) for kind, each in edges.items()},
        "batch": subgraph.seeds and {kind: seeds.to(dtype) for kind, seeds in subgraph.seeds.items()},
        "num_sampled_nodes": subgraph.nodes_per_hop if counts_hops else None,
        "num_sampled_edges": {kind: each.per_hop for kind, each in edges.items()} if counts_hops else None,
    }
    if sampler.is_hetero:
        return HeteroSamplerOutput(**fields)
    return SamplerOutput(**{name: by_type and by_type[None] for name, by_type in fields.items()})
