"""What RGCNConv and FastRGCNConv share: their arguments, their three kinds of weight, and the sum over relations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.content import Owned
from edgefuse.graph.indices import as_array, checked_copy
from edgefuse.graph.relations import Mean, Relations, Sizes, TypedEdges
from edgefuse.graph.topology import Topology
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.pyg.blocks.edges import check_edge_index, for_layer
from edgefuse.pyg.blocks.projections import linear
from edgefuse.pyg.blocks.typed_edges import (
    NOT_FINITE,
    check_operands,
    is_index,
    product,
    refusing,
    remembered,
)
from edgefuse.pyg.preconditions import FeatureInfo, Unsupported
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.torch_state import has_finite_sum, holds_plain_values
from edgefuse.runtime.typed_matmul import EdgeTensors, Formula, relation_by_relation


@dataclass(frozen=True)
class Call:
    """The checked arguments of a call. The features at both ends are either matrices or vectors of node ids."""

    layer: Any
    sources: Tensor
    targets: Tensor
    indices: tuple[Tensor, Tensor, Tensor]  # each edge's source, target and type

    @property
    def has_ids(self) -> bool:
        return self.sources.dim() == 1

    def relations(self, mean: Mean) -> Relations:
        sizes = Sizes(len(self.sources), len(self.targets), self.layer.num_relations)
        return remembered(
            self.indices,
            (sizes, mean),
            lambda: Relations(TypedEdges(*map(as_array, self.indices)), sizes, mean),
        )


def checked_call(layer: Any, x: Any, edge_index: Any, edge_type: Any) -> Call:
    check_operands(layer.weight, layer.comp, layer.root, layer.bias)
    sources, targets = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
    if sources is None:
        sources = torch.arange(layer.in_channels_l, device="cpu")
        targets = targets if isinstance(x, tuple) else sources
    has_ids = is_index(sources, 1) and is_index(targets, 1) and layer.num_blocks is None
    if not ((has_ids and len(sources) > 0) or (_is_matrix(sources) and _is_matrix(targets))):
        raise Unsupported("x holds neither features nor node ids at both ends")
    _check_shapes(layer, None if has_ids else (sources.shape[1], targets.shape[1]))
    check_edge_index(edge_index)
    info = FeatureInfo(torch.Size([len(sources), 1]), len(targets), torch.float32, sources.device, True, bool)
    matrix = for_layer(layer, edge_index, None, info, None, weighted=False).matrix
    if not (holds_plain_values(matrix.rows) and matrix.rows.is_cpu):
        raise Unsupported("edge_index is sharded, or not on the CPU")
    if not (is_index(edge_type, 1) and len(edge_type) == len(matrix.rows) > 0):
        raise Unsupported("it has no edges, or edge_type is not an int64 vector with a type for each")
    if layer.decomposed_layers > 1 or layer.node_dim != 0:
        raise Unsupported("it passes its messages chunk by chunk, or along another dimension")
    return Call(layer, sources, targets, (matrix.columns, matrix.rows, edge_type))


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.is_floating_point() and x.numel() > 0


def _check_shapes(layer: Any, widths: tuple[int, int] | None) -> None:
    """The program may have put other parameters in the place of those that the layer made."""
    depth = layer.in_channels_l
    width = layer.out_channels
    if blocks := layer.num_blocks:
        fits = layer.weight.shape == (layer.num_relations, blocks, depth / blocks, width / blocks)
    else:
        fits = layer.weight.shape == (layer.num_bases or layer.num_relations, depth, width)
    if layer.num_bases is not None:
        fits = fits and layer.comp is not None and layer.comp.shape == (layer.num_relations, layer.num_bases)
    if layer.root is not None:
        fits = fits and layer.root.shape == (len(layer.root) if widths is None else widths[1], width)
    fits = fits and (layer.bias is None or layer.bias.shape == (width,))
    if not (fits and layer.weight.numel() and (widths is None or widths[0] == depth)):
        raise Unsupported("the shapes of its features and parameters do not match")


def _weights(layer: Any) -> Tensor:
    """[relations, blocks, depth, width]"""
    if layer.num_blocks is not None:
        return layer.weight
    if layer.num_bases is None:
        return layer.weight.unsqueeze(1)
    return (layer.comp @ layer.weight.flatten(1)).view(-1, 1, *layer.weight.shape[1:])


def _offset(call: Call) -> Tensor | None:
    """What the layer adds to its messages."""
    root = call.layer.root
    bias = call.layer.bias
    if root is None:
        return None if bias is None else bias.expand(len(call.targets), -1)
    if not call.has_ids:
        return linear(call.targets, root.t(), bias)
    if int(call.targets.min()) < 0 or int(call.targets.max()) >= len(root):
        raise Unsupported("a node id is negative or too large")
    return root.index_select(0, call.targets) if bias is None else root.index_select(0, call.targets) + bias


def sum_of_features(call: Call, relations: Relations, formula: Formula) -> Tensor:
    check_operands(call.sources, call.targets)
    return product(relations, call.sources, _weights(call.layer), formula, offset=_offset(call))


def sum_of_extremes(call: Call, relations: Relations, reduce: str) -> Tensor:
    """A max or min does not commute with the product, so that of each pair is stored first."""
    check_operands(call.sources, call.targets)
    pairs = relations.pairs
    rows = np.arange(len(pairs.targets))

    def edges_of_pairs() -> Relations:
        types = np.repeat(np.arange(pairs.sizes.relations), np.diff(pairs.starts))
        return Relations(TypedEdges(rows, pairs.targets, types), pairs.sizes._replace(sources=len(rows)))

    with refusing():
        into_pairs = relations.memo.once(
            "into pairs",
            lambda: Topology(
                pairs.sources, rows.repeat(np.diff(pairs.pointers)), len(call.sources), len(rows)
            ),
        )
        of_pairs = relations.memo.once("of pairs", edges_of_pairs)
    extremes = aggregate(Adjacency(into_pairs, ties=Ties.SHARE_WITH_ZERO), call.sources, reduce)
    return product(
        of_pairs, extremes, _weights(call.layer), relation_by_relation, offset=_offset(call), snapshot=False
    )


def sum_of_embeddings(call: Call, mean: Mean, ids: Tensor | None) -> Tensor:
    """Without features, a message is the row of its relation's weight that `ids` gives for its source.

    With bases, that row is `comp[relation] @ weight[:, id]`: a product whose types are the ids, and whose sources are
    the relations. No weight of relations by nodes is then made.
    """
    layer = call.layer
    sizes = Sizes(len(call.sources), len(call.targets), layer.num_relations)
    count = layer.in_channels_l

    def prepare() -> Adjacency | Relations:
        edges = Relations(TypedEdges(*map(as_array, call.indices)), sizes, mean).edges()
        rows = edges.sources if ids is None else as_array(ids)[edges.sources]
        rows = checked_copy(rows, count, "source", np.dtype(np.int64))
        if layer.num_bases is not None:
            by_id = edges._replace(sources=edges.types, types=rows)
            return Relations(by_id, Sizes(sizes.relations, sizes.targets, count))
        rows += edges.types.astype(np.int64) * count
        topology = Topology(rows, edges.targets, sizes.relations * count, sizes.targets)
        return _Table(topology, None if mean is Mean.NONE or edges.scales is None else Owned(edges.scales))

    if ids is not None and (int(ids.min()) < 0 or int(ids.max()) >= count):
        raise Unsupported("a node id is negative or too large")
    indices = call.indices if ids is None else (*call.indices, ids)
    prepared = remembered(indices, (sizes, mean, count, layer.num_bases is None), prepare)
    if isinstance(prepared, Adjacency):
        return aggregate(prepared, layer.weight.flatten(0, 1), "sum", _offset(call))
    if not has_finite_sum(layer.comp):
        raise Unsupported(NOT_FINITE)
    bases = layer.weight.transpose(0, 1).unsqueeze(1)
    return product(prepared, layer.comp, bases, _from_whole_table, offset=_offset(call), snapshot=False)


class _Table(Adjacency):
    """The edges from the rows of all relations' weights. The graph cache counts its topology too."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.topology.nbytes


def _from_whole_table(by_id: Relations, comp: Tensor, bases: Tensor) -> Tensor:
    edges = EdgeTensors.of(by_id)
    table = torch.einsum("rb,nbw->rnw", comp, bases.squeeze(1))
    messages = table[edges.sources, edges.types] * edges.scales
    return comp.new_zeros(by_id.sizes.targets, messages.shape[1]).index_add(0, edges.targets, messages)
