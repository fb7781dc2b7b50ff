"""HGTConv: attention over the edges of all relations, whose keys and values each relation projects in its own way.

Stock projects every node of a type for every relation that starts there. Here only the nodes that have an edge of
that relation are, so the work grows with the edges.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn import HGTConv

from edgefuse.graph.relations import Relations, Sizes, TypedEdges
from edgefuse.graph.topology import Topology
from edgefuse.ops.attention import attend, for_each_head
from edgefuse.pyg.blocks import typed_edges, typed_modules
from edgefuse.pyg.blocks.projections import applied, linear
from edgefuse.pyg.blocks.typed_edges import NOT_FINITE, Span
from edgefuse.pyg.preconditions import Unsupported, only_reduction
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime.executors import executor_for, is_finite


@dataclass(frozen=True)
class _Prepared:
    """There is a key and a value for each pair of a relation and a source."""

    into_pairs: Relations  # from the nodes
    from_pairs: Topology  # to the nodes

    @classmethod
    def of(cls, edges: TypedEdges, nodes: int, relations: int) -> "_Prepared":
        backwards = edges._replace(sources=edges.targets, targets=edges.sources)
        pairs = Relations(backwards, Sizes(nodes, nodes, relations)).pairs
        rows = np.arange(len(pairs.targets))
        types = np.arange(relations).repeat(np.diff(pairs.starts))
        into_pairs = Relations(TypedEdges(pairs.targets, rows, types), Sizes(nodes, len(rows), relations))
        return cls(
            into_pairs, Topology(rows.repeat(np.diff(pairs.pointers)), pairs.sources, len(rows), nodes)
        )

    @property
    def nbytes(self) -> int:
        return self.into_pairs.nbytes + self.from_pairs.nbytes


@fast_path(HGTConv)
def hgt(layer: Any, x_dict: Any, edge_index_dict: Any) -> Outcome:
    if type(x_dict) is not dict or type(edge_index_dict) is not dict:
        raise Unsupported("its features and edges are not in dictionaries")
    _check_layer(layer)
    inputs = typed_modules.linears_by_key(layer.kqv_lin, list(x_dict))
    outputs = typed_modules.linears_by_key(
        layer.out_lin, [key for key in inputs if key in layer.dst_node_types]
    )
    for key, lin in inputs.items():
        _check_type(layer, key, lin, x_dict[key])
    spans = dict(zip(inputs, typed_edges.spans_of([len(x_dict[key]) for key in inputs]), strict=True))
    prepared = _prepared(layer, spans, edge_index_dict)
    key_weights = _weights(layer, layer.k_rel, edge_index_dict) * _priors(layer, edge_index_dict)
    value_weights = _weights(layer, layer.v_rel, edge_index_dict)

    projected = [_keys_queries_values(lin, x_dict[key]) for key, lin in inputs.items()]
    keys, queries, values = map(torch.cat, zip(*projected, strict=True))
    # Stock also multiplies the rows that no edge reads, and applies the priors last.
    if not all(map(is_finite, (keys, values, key_weights, layer.k_rel.weight, layer.v_rel.weight))):
        raise Unsupported(NOT_FINITE)
    rows = {
        "query": queries,
        "key": typed_edges.row_product(prepared.into_pairs, keys, key_weights),
        "value": typed_edges.row_product(prepared.into_pairs, values, value_weights),
    }
    width = layer.out_channels // layer.heads
    tensors = {name: each.view(-1, layer.heads, width) for name, each in rows.items()}
    tensors["scale"] = for_each_head(1 / math.sqrt(width), tensors["query"])
    attended = attend("whole", prepared.from_pairs, tensors, torch.float32, snapshot=False).flatten(1)

    parts = dict(zip(spans, attended.split([span.size for span in spans.values()]), strict=True))
    results = {
        key: _updated(layer, key, outputs[key], parts[key], x_dict[key]) for key in parts if key in outputs
    }
    return Outcome(results, f"products by type and fused attention, {layer.heads} x {width}")


def _check_type(layer: Any, key: Any, lin: Any, x: Any) -> None:
    if x is None:
        raise Unsupported(f"{key} has no features")
    typed_edges.check_operands(x, lin.weight, lin.bias)
    fits = x.dim() == 2 and lin.weight.shape == (3 * layer.out_channels, x.shape[1])
    if not (fits and key in layer.node_types and layer.skip[key].shape == (1,)):
        raise Unsupported("the shapes of its features and parameters do not match")


def _check_layer(layer: Any) -> None:
    typed_edges.check_without_autocast()
    typed_modules.check_stock(layer, HGTConv)
    only_reduction(layer, ("sum",))
    width = layer.out_channels // layer.heads
    for module in (layer.k_rel, layer.v_rel):
        typed_modules.check_by_row(module, layer.heads * len(layer.edge_types), width)
        if module.bias is not None or module.out_channels != width:
            raise Unsupported("its projections by relation are not those that it made")
        typed_edges.check_operands(module.weight)
    if layer.flow != "source_to_target" or layer.decomposed_layers > 1:
        raise Unsupported("it passes its messages backwards, or chunk by chunk")
    if not all(key in layer.out_lin.lins for key in layer.dst_node_types):
        raise Unsupported("a type of target has no projection")


def _prepared(layer: Any, spans: dict[Any, Span], edge_index_dict: dict[Any, Any]) -> _Prepared:
    for kind, edge_index in edge_index_dict.items():
        if not (kind in layer.edge_types_map and kind[0] in spans and kind[-1] in spans):
            raise Unsupported(f"it lacks the weights or the features for {kind}")
        if not (typed_edges.is_index(edge_index, 2) and len(edge_index) == 2):
            raise Unsupported("its fast path takes a plain int64 edge_index for each relation")
    numbers = [layer.edge_types_map[kind] for kind in edge_index_dict]
    if numbers != sorted(numbers):
        raise Unsupported("stock mixes up the weights of relations that are not in the order of its metadata")
    if not any(map(Tensor.numel, edge_index_dict.values())):
        raise Unsupported("it has no edges")
    nodes = sum(span.size for span in spans.values())
    ends = tuple((spans[kind[0]], spans[kind[-1]]) for kind in edge_index_dict)
    return typed_edges.joined(
        list(edge_index_dict.values()),
        ends,
        ("HGT", nodes),
        lambda edges: _Prepared.of(edges, nodes, len(ends)),
    )


def _keys_queries_values(lin: Any, x: Tensor) -> Sequence[Tensor]:
    biases = [None] * 3 if lin.bias is None else lin.bias.chunk(3)
    projections = [([weight], bias) for weight, bias in zip(lin.weight.chunk(3), biases, strict=True)]
    return executor_for(x).project([x], projections)


def _priors(layer: Any, edge_index_dict: dict[Any, Any]) -> Tensor:
    """[relations, heads, 1, 1]"""
    priors = [layer.p_rel["__".join(kind)] for kind in edge_index_dict]
    typed_edges.check_operands(*priors)
    if any(each.shape != (1, layer.heads) for each in priors):
        raise Unsupported("p_rel does not have a number for each head")
    return torch.cat(priors)[:, :, None, None]


def _weights(layer: Any, module: Any, edge_index_dict: dict[Any, Any]) -> Tensor:
    """[relations, heads, width, width], for the relations that were given."""
    weights = module.weight.unflatten(0, (layer.heads, -1)).transpose(0, 1)
    if len(edge_index_dict) == len(weights):
        return weights
    return torch.stack([weights[layer.edge_types_map[kind]] for kind in edge_index_dict])


def _updated(layer: Any, key: Any, lin: Any, attended: Tensor, x: Tensor) -> Tensor:
    """alpha * lin(gelu(attended)) + (1 - alpha) * x, with alpha in the weights, which saves passes over the rows."""
    hidden = torch.nn.functional.gelu(attended)
    if len(lin.weight) != x.shape[1]:
        return applied(lin, hidden)
    alpha = layer.skip[key].sigmoid()
    return linear(hidden, alpha * lin.weight, None if lin.bias is None else alpha * lin.bias).addcmul(
        1 - alpha, x
    )
