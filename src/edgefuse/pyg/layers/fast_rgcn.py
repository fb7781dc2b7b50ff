"""FastRGCNConv: RGCNConv's sum, which stock computes with a copy of the weight for each edge."""

from typing import Any

from torch_geometric.nn import FastRGCNConv

from edgefuse.graph.relations import Mean
from edgefuse.pyg.blocks import relational
from edgefuse.pyg.blocks.typed_edges import check_without_autocast
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime.typed_matmul import edge_by_edge


@fast_path(FastRGCNConv)
def fast_rgcn(layer: Any, x: Any, edge_index: Any, edge_type: Any = None) -> Outcome:
    call = relational.checked_call(layer, x, edge_index, edge_type)
    check_without_autocast()
    if layer.aggr not in ("add", "sum", "mean") or layer.flow != "source_to_target":
        raise Unsupported("its fast path sums or averages, from the sources to the targets")
    mean = Mean.OF_PAIR if layer.aggr == "mean" else Mean.NONE  # by relation, with or without pyg-lib
    if call.has_ids:  # stock reads the row of each source's position, whatever its id
        out = relational.sum_of_embeddings(call, mean, None)
    else:
        out = relational.sum_of_features(call, call.relations(mean), edge_by_edge)
    return Outcome(out, f"one product by type, for {layer.num_relations} relations")
