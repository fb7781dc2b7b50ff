"""Advice for patched layers that fell back to stock PyG, for a reason that the user can change."""

from collections import defaultdict

from edgefuse.core.decisions import Caller, Cause
from edgefuse.machine import workloads
from edgefuse.machine.workloads import proxy_graph
from edgefuse.profiler.advice.evidence import Advice, Evidence, proxy_product
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.steps import Site, Totals
from edgefuse.profiler.recording.work import Kind

_SUM_LAYERS = ("GCNConv", "SAGEConv", "GINConv", "GraphConv")
_ATTENTION_LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")
_EDGE_KINDS = (Kind.GATHER, Kind.SCATTER, Kind.TORCH_SPARSE)
_EPILOGUE_OPS = ("new_zeros", "zeros", "div", "add", "add_")  # which a fast path fuses into its kernel
_PATCHED_LAYER_COST_IN_CALLS = 300  # its Python, forward or backward, counted in trivial torch ops
_GAP_BETWEEN_OPS_IN_CALLS = 5
_MIN_EDGE_FEATURES = 1_500_000  # summed over all edges; a smaller graph runs stock
_INDEX_BYTES_PER_EDGE = 16
_MAX_PROXY_WIDTH = 1024

_REMEDIES = {
    Cause.HOOKS: "Remove the hooks: call .remove() on the handles that register_*_hook returned",
    Cause.EXPLAINER: "Turn the explainer off for training: torch_geometric.explain.algorithm.utils.clear_masks(model)",
    Cause.BACKEND_SETTING: "Unset EDGEFUSE_BACKEND",
    Cause.COMPILE_FAILURE: "Reinstall llvmlite; `edgefuse info` shows why kernels do not compile",
    Cause.SPARSE_MATRIX: "Pass a plain edge_index",
}
Ops = list[tuple[Site, Totals]]


def advise(evidence: Evidence) -> list[Advice]:
    if not evidence.bench.has_kernels:
        return []
    layers: dict[Scope, Ops] = defaultdict(list)
    for site, totals in evidence.step.totals_by_site.items():
        if layer := next((scope for scope in site.scope.ancestry() if scope.is_message_passing), None):
            layers[layer].append((site, totals))
    found = []
    for layer, ops in layers.items():
        ran_our_kernels = any(totals.example.kind is Kind.OUR_SPARSE for _, totals in ops)
        if layer.caller is None or (ran_our_kernels and not layer.caller.materialised):
            continue
        if diagnosis := _diagnosis(layer.caller):
            finding, change = diagnosis
            saved = _saving(evidence, layer, ops)
            found += evidence.advice("fallback", f"{layer.name} {finding}", change, saved, layer.name)
    return found


def _diagnosis(caller: Caller) -> tuple[str, str] | None:
    """What happened most often and what to change, if the user can change it."""
    for op, _ in caller.materialised.most_common(1):
        return (
            f"materialised an edge tensor: {op}",
            "Apply that op to the nodes before propagate, or use one that fuses",
        )
    for reason, _ in caller.fallbacks.most_common(1):
        if cause := caller.causes.get(reason):
            return f"fell back: {reason}", _REMEDIES[cause]
    return None


def _saving(evidence: Evidence, layer: Scope, ops: Ops) -> float:
    """The time of the stock ops that patching would replace, less that of what it would run instead."""
    edge_ops = [
        (site, totals) for site, totals in ops if totals.example.kind in _EDGE_KINDS and totals.example.shape
    ]
    if not edge_ops:
        return 0
    nodes, edges, width = max(
        (totals.example.shape for _, totals in edge_ops), key=lambda shape: shape[1] * shape[2]
    )
    if edges * (width + 64) < _MIN_EDGE_FEATURES or edges <= nodes:
        return 0

    def reductions(phase: str) -> float:
        return sum(
            totals.calls
            for site, totals in edge_ops
            if site.phase == phase
            and totals.example.kind is not Kind.GATHER
            and totals.example.shape[2] == width
        )

    forward = max(reductions("forward"), 1)
    backward = reductions("backward")
    layer_calls = 2 * forward if any(site.phase == "backward" for site, _ in ops) else forward
    passes = forward + backward
    if layer.kind in _SUM_LAYERS and isinstance(layer.inputs, int) and isinstance(layer.outputs, int):
        width = min(layer.inputs, layer.outputs)
        passes = layer_calls if layer.outputs < layer.inputs else passes
    proxy_nodes, degree = proxy_graph(nodes, edges, width)
    if layer.kind in _ATTENTION_LAYERS:
        passes = forward
        case = workloads.graph_attention(
            evidence.bench, proxy_nodes, degree, layer.heads, width // layer.heads, bool(backward)
        )
    else:
        case = workloads.sparse_sum(evidence.bench, proxy_nodes, degree, min(width, _MAX_PROXY_WIDTH))
    scale = edges / (proxy_nodes * degree) * max(width / _MAX_PROXY_WIDTH, 1)
    kernels = passes * scale * (evidence.seconds(case) or 0)
    content_checks = evidence.roofs.uncached_read_seconds(forward * _INDEX_BYTES_PER_EDGE * edges)
    python = layer_calls * _PATCHED_LAYER_COST_IN_CALLS * evidence.roofs.call_seconds
    return _replaced_seconds(evidence, layer, ops, nodes, edges) - kernels - content_checks - python


def _replaced_seconds(evidence: Evidence, layer: Scope, ops: Ops, nodes: int, edges: int) -> float:
    """Patching removes a layer's ops on edges. A fast path also fuses its epilogue and runs its products on ours."""
    step = evidence.step
    gap = _GAP_BETWEEN_OPS_IN_CALLS * evidence.roofs.call_seconds
    # Between ops, most of the time goes to handing large tensors back to the system.
    between_ops = step.seconds - sum(each.seconds + each.calls * gap for each in step.totals_by_site.values())
    freeing_per_byte = max(between_ops, 0) / sum(each.written for each in step.totals_by_site.values())
    has_fast_path = layer.kind in _SUM_LAYERS + _ATTENTION_LAYERS
    saved = 0.0
    for site, totals in ops:
        work = totals.example
        has_edge_rows = work.rows > max(nodes, edges - nodes - 1)
        if work.kind in _EDGE_KINDS or has_edge_rows or site.op == "nonzero":
            saved += totals.seconds + totals.written * freeing_per_byte
        elif has_fast_path and work.kind is Kind.PRODUCT and work.shape and evidence.matters(totals):
            shape = proxy_product(*sorted(work.shape, reverse=True))
            case = workloads.projection(evidence.bench, *shape, work.density)
            saved += totals.seconds - totals.flops / case.work * (evidence.seconds(case) or 0)
        elif has_fast_path and site.op in _EPILOGUE_OPS:
            saved += totals.seconds
    return saved
