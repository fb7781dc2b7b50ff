"""`sddmm`: a value on each edge, from the rows at its two ends."""

from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input
from edgefuse.ir.primitives import Gather
from edgefuse.ops.arguments import check_floats, check_one_device, check_rows, promoted, public_op, reads_only
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for

_SOURCE = Input("source", Domain.SOURCE)
_TARGET = Input("target", Domain.TARGET)
_MESSAGES = {
    "dot": FeatureSum(_SOURCE * _TARGET),
    "add": _SOURCE + _TARGET,
    "sub": _SOURCE - _TARGET,
    "mul": _SOURCE * _TARGET,
}


@graph_builder
def _combination(op: str) -> Expr:
    return Gather(_MESSAGES[op], op)


@public_op
@reads_only
def sddmm(graph: Graph, source: Tensor, target: Tensor, op: str = "dot") -> Tensor:
    """out[e] = op(source[s], target[t]) for each edge e = (s, t), in the order that the graph was given.

    `source` is [sources, width] or [sources, heads, width], and `target` likewise. `op` is "add", "sub" or
    "mul", which keep the width, or "dot", which sums the product over it and yields [edges] or [edges, heads].
    In plain torch the dot is `(source[s] * target[t]).sum(-1)`.
    """
    topology = topology_of(graph)
    if op not in _MESSAGES:
        raise ValueError(f"op is {op!r}; use one of {', '.join(_MESSAGES)}")
    check_floats(source, "source")
    check_floats(target, "target")
    check_rows(source, "source", topology.num_sources, "source nodes")
    check_rows(target, "target", topology.num_targets, "target nodes")
    check_one_device(source=source, target=target)
    if source.shape[1:] != target.shape[1:] or source.dim() > 3:
        raise ValueError(
            f"source has shape {list(source.shape)} and target {list(target.shape)}; "
            "both must be [nodes, width] or [nodes, heads, width], with the same heads and width"
        )
    vectors = source.dim() == 1
    tensors = (
        {"source": source[:, None], "target": target[:, None]}
        if vectors
        else {"source": source, "target": target}
    )
    out = executor_for(topology).run(_combination(op), topology, tensors, promoted(source, target))
    return out.squeeze(1) if vectors and op != "dot" else out
