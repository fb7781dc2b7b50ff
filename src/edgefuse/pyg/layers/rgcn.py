"""RGCNConv: each relation's aggregate times that relation's weight, summed over the relations."""

from typing import Any

import torch
import torch_geometric.backend
import torch_geometric.typing
from torch import Tensor
from torch_geometric.nn import RGCNConv

from edgefuse.graph.relations import Mean
from edgefuse.pyg.blocks import relational
from edgefuse.pyg.blocks.relational import Call
from edgefuse.pyg.blocks.typed_edges import check_without_autocast
from edgefuse.pyg.preconditions import Unsupported, only_reduction
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime import pooled
from edgefuse.runtime.matmul import is_bfloat16_autocast
from edgefuse.runtime.typed_matmul import edge_by_edge, relation_by_relation

# Stock's call leaves this attribute behind, and TorchScript compiles the layer only once it is there.
_LAST_CHOICE = "_use_segment_matmul_heuristic_output"


@fast_path(RGCNConv)
def rgcn(layer: Any, x: Any, edge_index: Any, edge_type: Any = None) -> Outcome:
    call = relational.checked_call(layer, x, edge_index, edge_type)
    reduce = only_reduction(layer, ("sum", "mean") if call.has_ids else ("sum", "mean", "max", "min"))
    if torch.get_default_dtype() != torch.float32:
        raise Unsupported("stock starts its sum in torch's default type, which is not float32")
    mean = Mean.OF_PAIR if reduce == "mean" else Mean.NONE
    method = f"one product by type, for {layer.num_relations} relations"
    if _takes_segments(call):
        return Outcome(_as_with_pyg_lib(call, reduce), f"{method}, normalised as with pyg-lib")
    if not torch.is_autocast_enabled("cpu"):
        return Outcome(_summed(call, reduce, mean), method)
    if not is_bfloat16_autocast():
        raise Unsupported("autocast to float16 may overflow where our products would not")
    # Stock's result is float32 under autocast too, so the products may have all of its digits.
    with torch.autocast("cpu", enabled=False):
        call = Call(layer, _widened(call.sources), _widened(call.targets), call.indices)
        return Outcome(_summed(call, reduce, mean), method)


def _widened(x: Tensor) -> Tensor:
    """Stock saves only casts of its features, so the program may change those in place."""
    return pooled.cast(x, torch.float32) if x.dtype == torch.bfloat16 else x.clone()


def _summed(call: Call, reduce: str, mean: Mean) -> Tensor:
    if call.has_ids:
        return relational.sum_of_embeddings(call, mean, call.sources)
    relations = call.relations(mean)
    if reduce in ("sum", "mean"):
        return relational.sum_of_features(call, relations, relation_by_relation)
    return relational.sum_of_extremes(call, relations, reduce)


def _takes_segments(call: Call) -> bool:
    """Whether stock would call pyg-lib's `segment_matmul`."""
    layer = call.layer
    if layer.num_blocks is not None:
        return False
    may_call = torch_geometric.typing.WITH_SEGMM and layer.num_bases is None and not call.has_ids
    choice = torch_geometric.backend.use_segment_matmul
    if choice is None and (may_call or vars(layer).get(_LAST_CHOICE) is None):
        choice = vars(layer)[_LAST_CHOICE] = _heuristic(layer, call.indices[2])
    return bool(may_call and choice)


def _heuristic(layer: Any, edge_type: Tensor) -> bool:
    if int(edge_type.min()) < 0 or int(edge_type.max()) >= layer.num_relations:
        raise Unsupported(f"a type is not in range({layer.num_relations})")
    return torch_geometric.backend.use_segment_matmul_heuristic(
        num_segments=layer.num_relations,
        max_segment_size=int(edge_type.bincount().max()),
        in_channels=layer.weight.size(1),
        out_channels=layer.weight.size(2),
    )


def _as_with_pyg_lib(call: Call, reduce: str) -> Tensor:
    """Stock then multiplies each edge's message, and aggregates those of all relations together."""
    check_without_autocast()
    if reduce not in ("sum", "mean"):
        raise Unsupported(f"with pyg-lib, it takes the {reduce} after its products")
    relations = call.relations(Mean.OF_TARGET if reduce == "mean" else Mean.NONE)
    if call.layer.is_sorted and not relations.is_sorted:
        raise Unsupported("is_sorted is set, but the types are not sorted")
    return relational.sum_of_features(call, relations, edge_by_edge)
