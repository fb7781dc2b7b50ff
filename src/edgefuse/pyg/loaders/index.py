"""The index that we keep on one of PyG's `NeighborSampler`s, in place of its CSC tensors.

PyG's tensors take 16 bytes an edge and anyone may write to them. Ours take 8, and generated code reads only ours.
A sampler gets PyG's back as soon as someone asks for them.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from edgefuse.graph.content import location
from edgefuse.graph.sampling.hops import NodeTables
from edgefuse.graph.sampling.index import InEdges, Relation, as_times, as_weights

ATTRIBUTE = "_edgefuse_index"
CSC_ATTRIBUTES = ("colptr", "row", "colptr_dict", "row_dict")
_VALUE_ATTRIBUTES = ("node_time", "edge_time", "edge_weight")


@dataclass(frozen=True)
class Identity:
    """Identifies the values of some attributes. It changes on an assignment, or a write to a tensor through torch."""

    locations: tuple[Hashable, ...] = ()
    values: tuple[Any, ...] = field(default=(), compare=False)  # kept alive, so no other gets their addresses


@dataclass(eq=False)
class Index:
    """Its dictionaries are keyed by edge type. In a homogeneous graph the edge type and the node type are None."""

    edges: dict[Any, InEdges]
    tables: NodeTables
    dtype: torch.dtype  # of PyG's tensors, and so of the results
    made_from: Identity  # those tensors, if the sampler still has them
    # The sampler's times and weights, as kernels read them, by attribute and then by type.
    values: dict[str, dict[Any, Tensor]] = field(default_factory=dict)
    values_from: Identity | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker has no patch of its own."""
        from edgefuse.pyg.loaders import installation

        vars(self).update(state)
        installation.install_permanently()

    def relations(self, fan_outs: dict[Any, list[int]]) -> dict[Any, Relation]:
        node_times, edge_times, weights = (self.values[name] for name in _VALUE_ATTRIBUTES)
        return {
            kind: Relation(
                *_ends(kind),
                edges,
                fan_outs[kind],
                edge_times.get(kind),
                node_times.get(_ends(kind)[0]),
                weights.get(kind),
            )
            for kind, edges in self.edges.items()
        }


def _ends(edge_type: Any) -> tuple[Any, Any]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def _by_type(sampler: Any, value: Any) -> dict[Any, Any]:
    """PyG keys edge types by their joined names."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        return {None: value}
    return {sampler.to_edge_type.get(key, key): each for key, each in value.items()}


def _identity(sampler: Any, attributes: tuple[str, ...]) -> Identity:
    values = {
        (name, kind): value
        for name in attributes
        for kind, value in _by_type(sampler, vars(sampler).get(name)).items()
    }
    locations = tuple(
        (key, location(value) if isinstance(value, Tensor) else id(value)) for key, value in values.items()
    )
    return Identity(locations, tuple(values.values()))


def index_of(sampler: Any) -> Index:
    index = vars(sampler).get(ATTRIBUTE)
    if index is None or index.made_from != _identity(sampler, CSC_ATTRIBUTES):
        index = vars(sampler)[ATTRIBUTE] = _build(sampler)
    if index.values_from != (identity := _identity(sampler, _VALUE_ATTRIBUTES)):
        index.values = _checked_values(sampler, index)
        index.values_from = identity
    return index


def _build(sampler: Any) -> Index:
    suffix = "_dict" if sampler.is_hetero else ""
    pointers, sources = (_by_type(sampler, getattr(sampler, name + suffix)) for name in ("colptr", "row"))
    counts = dict(sampler.num_nodes) if sampler.is_hetero else {None: sampler.num_nodes}
    edges = {}
    for kind in sampler.edge_types if sampler.is_hetero else [None]:
        edges[kind] = InEdges(pointers[kind], sources[kind], counts.get(_ends(kind)[0]))
    for kind, each in edges.items():
        for end, count in zip(_ends(kind), (each.num_sources, each.num_targets), strict=True):
            counts[end] = max(counts.get(end) or 0, count)
    tables = NodeTables({kind: count or 0 for kind, count in counts.items()})
    dtype = next((each.dtype for each in pointers.values()), torch.int64)
    return Index(edges, tables, dtype, _identity(sampler, CSC_ATTRIBUTES))


def _checked_values(sampler: Any, index: Index) -> dict[str, dict[Any, Tensor]]:
    node_times, edge_times, weights = (
        _by_type(sampler, getattr(sampler, name)) for name in _VALUE_ATTRIBUTES
    )
    if weights and (node_times or edge_times):
        raise ValueError("a sampler takes time_attr or weight_attr, but not both")
    for kind, times in node_times.items():
        node_times[kind] = as_times(times, index.tables.counts[kind], "the nodes' time attribute")
    for kind, edges in index.edges.items():
        if kind in weights:
            weights[kind] = as_weights(weights[kind], edges.num_edges)
        if kind in edge_times:
            edge_times[kind] = as_times(edge_times[kind], edges.num_edges, "the edges' time attribute")
            edges.check_times(edge_times[kind], of_edges=True)
        elif _ends(kind)[0] in node_times:
            edges.check_times(node_times[_ends(kind)[0]], of_edges=False)
    return dict(zip(_VALUE_ATTRIBUTES, (node_times, edge_times, weights), strict=True))


def drop_csc_tensors(sampler: Any) -> None:
    index = index_of(sampler)
    for name in CSC_ATTRIBUTES:
        vars(sampler).pop(name, None)
    index.made_from = Identity()


def restore_csc_tensors(sampler: Any) -> None:
    """As stock's constructor would have left them. What someone has assigned since then stays."""
    state = vars(sampler)
    index = state[ATTRIBUTE]
    was_current = index.made_from == _identity(sampler, CSC_ATTRIBUTES)
    for name, part in (("colptr", "pointers"), ("row", "sources")):
        if name not in state and f"{name}_dict" not in state:
            copies = {
                kind: getattr(each, part).to(index.dtype, copy=True) for kind, each in index.edges.items()
            }
            if sampler.is_hetero:
                state[f"{name}_dict"] = {sampler.to_rel_type[kind]: each for kind, each in copies.items()}
            else:
                state[name] = copies[None]
    if isinstance(sampler.perm, dict):
        sampler.perm = {kind: None if each is None else each.long() for kind, each in sampler.perm.items()}
    elif sampler.perm is not None:
        sampler.perm = sampler.perm.long()
    if was_current:
        index.made_from = _identity(sampler, CSC_ATTRIBUTES)
