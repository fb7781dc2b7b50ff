"""Puts our sampler behind `HGTSampler`, and so behind HGTLoader, where torch-sparse is absent."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.sampler import HeteroSamplerOutput, HGTSampler, hgt_sampler

from edgefuse.core import decisions
from edgefuse.core.errors import GraphError
from edgefuse.core.overrides import override, wrap
from edgefuse.graph.indices import as_array, as_count, as_integers
from edgefuse.graph.sampling import hgt
from edgefuse.graph.sampling.hops import seed_vector


def install(undo: ExitStack) -> None:
    if hgt_sampler.WITH_TORCH_SPARSE:
        return
    override(undo, hgt_sampler, "WITH_TORCH_SPARSE", True)  # that module's copy guards only the constructor
    wrap(undo, HGTSampler, "__init__", _construct)
    override(undo, HGTSampler, "sample_from_nodes", StandaloneHGTSampler.sample_from_nodes)  # for subclasses


def _construct(
    stock: Any,
    sampler: Any,
    /,
    data: Any,
    num_samples: Any,
    is_sorted: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    if isinstance(data, HeteroData):  # stock refuses any other
        _check_edges(data, is_sorted)
    stock(sampler, data, num_samples, is_sorted, *args, **kwargs)
    _check_counts(sampler)
    sampler.node_counts = {kind: data[kind].num_nodes for kind in data.node_types}
    if type(sampler) is HGTSampler:
        sampler.__class__ = StandaloneHGTSampler


class StandaloneHGTSampler(HGTSampler):
    """What an `HGTSampler` becomes, so that it also works in a spawned worker, which is not patched."""

    def sample_from_nodes(self, inputs: Any) -> HeteroSamplerOutput:
        if inputs.input_type not in self.node_counts:
            raise GraphError(
                f"the seeds are of type {inputs.input_type!r}, but the graph has {self.node_types}"
            )
        seeds = seed_vector(inputs.node, "input_nodes")
        _check_range(seeds, self.node_counts[inputs.input_type], "input_nodes", inputs.input_type)
        graph = {
            kind: hgt.Columns(as_array(self.colptr_dict[name]), as_array(self.row_dict[name]))
            for kind, name in self.to_rel_type.items()
        }
        random = np.random.default_rng(int(torch.randint(2**63 - 1, (), device="cpu")))
        nodes, edges = hgt.sample(graph, inputs.input_type, seeds, self.num_samples, random)
        decisions.named("HGTSampler").ran("our layer-wise sampler")
        return HeteroSamplerOutput(
            node={kind: _tensor(each) for kind, each in nodes.items() if len(each)},
            row={kind: _tensor(each.sources) for kind, each in edges.items()},
            col={kind: _tensor(each.targets) for kind, each in edges.items()},
            edge={kind: _tensor(each.positions) for kind, each in edges.items()},
            batch=None,
            metadata=(inputs.input_id, inputs.time),
        )


def _tensor(array: np.ndarray) -> Tensor:
    """A copy, since a tensor on NumPy's memory cannot be resized."""
    return torch.from_numpy(array).to(torch.int64, copy=True)


def _check_range(nodes: np.ndarray, count: int | None, holder: str, kind: str) -> None:
    """PyG may not know how many nodes a type has."""
    if len(nodes) and (nodes.min() < 0 or (count is not None and nodes.max() >= count)):
        node = nodes.min() if nodes.min() < 0 else nodes.max()
        raise GraphError(
            f"{holder} holds node {node}, but there are {count} nodes of type {kind!r}, numbered from 0"
        )


def _check_edges(data: HeteroData, is_sorted: bool) -> None:
    for kind, store in data.edge_items():
        if missing := [end for end in kind[::2] if end not in data.node_types]:
            raise GraphError(f"{kind} has nodes of type {missing[0]!r}; set data[{missing[0]!r}].num_nodes")
        if "edge_index" not in store:
            continue
        ends = as_integers(store.edge_index, f"the edge_index of {kind}")
        for nodes, end in zip(ends, kind[::2], strict=True):
            _check_range(nodes, data[end].num_nodes, f"the edge_index of {kind}", end)
        if is_sorted and (ends[1, 1:] < ends[1, :-1]).any():
            raise GraphError(f"is_sorted is True, but the edges of {kind} are not sorted by target")


def _check_counts(sampler: Any) -> None:
    for kind in dict.fromkeys([*sampler.node_types, *sampler.num_samples]):
        counts = sampler.num_samples.get(kind)
        if counts is None or len(counts) != sampler.num_hops:
            raise ValueError(
                f"num_samples needs {sampler.num_hops} counts for each node type, but has {counts} for {kind!r}"
            )
        for count in counts:
            as_count(count, f"num_samples for {kind!r}")
