"""Message-passing layers that ran stock: because nothing was patched, or because they fell back."""

from collections import defaultdict

from edgefuse.machine import workloads
from edgefuse.machine.workloads import like_graph
from edgefuse.profiler.advice.item import Advice, Evidence, like_product
from edgefuse.profiler.recording.places import Place
from edgefuse.profiler.recording.steps import Site, Tally

_SUMS, _ATTENTIONS = (
    ("GCNConv", "SAGEConv", "GINConv", "GraphConv"),
    ("GATConv", "GATv2Conv", "TransformerConv"),
)
_SPARSE = ("gather", "scatter", "torch sparse")
_CALLS_A_LAYER = 300  # trivial torch ops that take as long as a patched layer's Python, forward or backward
_CALLS_BETWEEN_OPS = 5
_FEWEST_FEATURES = 1_500_000  # on all edges; a smaller graph runs stock

# What the user can do about a reason for falling back, by a part of its text.
_REMEDIES = {
    "message-passing hooks": "Remove the hooks: call .remove() on the handles that register_*_hook returned",
    "an explainer": "Turn the explainer off for training: torch_geometric.explain.algorithm.utils.clear_masks(model)",
    "EDGEFUSE_BACKEND": "Unset EDGEFUSE_BACKEND",
    "compiling failed": "Reinstall llvmlite; `edgefuse info` shows why kernels do not compile",
    "sparse matrix": "Pass a plain edge_index",
}
Ops = list[tuple[Site, Tally]]


def advise(evidence: Evidence) -> list[Advice]:
    if not evidence.bench.has_kernels:
        return []
    layers: dict[Place, Ops] = defaultdict(list)
    for site, tally in evidence.step.tallies.items():
        if layer := next((place for place in site.place.lineage() if place.passes_messages), None):
            layers[layer].append((site, tally))
    found, unpatched = [], {}
    for layer, ops in layers.items():
        if any(tally.example.kind == "sparse" for _, tally in ops) and not (
            layer.caller and layer.caller.real_tensors
        ):
            continue
        if layer.caller is None:
            unpatched[layer.name] = _saving(evidence, layer, ops)
        elif cause := _cause(layer):
            finding = f"{layer.name} {cause[0]}"
            found += evidence.advice("fallback", finding, cause[1], _saving(evidence, layer, ops), layer.name)
    if names := [name for name, saved in unpatched.items() if saved > 0]:
        saved = sum(unpatched[name] for name in names) + _dropout_saving(evidence)
        change = "Add `import edgefuse; edgefuse.patch()` to the script, or start it with `edgefuse run`"
        found += evidence.advice("patch", f"{', '.join(names)} ran on stock PyG", change, saved, *names)
    return found


def _cause(layer: Place) -> tuple[str, str] | None:
    """What happened, and the change."""
    assert layer.caller is not None
    if layer.caller.real_tensors:
        cause = layer.caller.real_tensors.most_common(1)[0][0]
        return (
            f"made an edge tensor real: {cause}",
            "Apply that op to the nodes before propagate, or use one that fuses",
        )
    for reason, _ in layer.caller.fallbacks.most_common(1):
        remedy = next((remedy for part, remedy in _REMEDIES.items() if part in reason), None)
        return (f"fell back: {reason}", remedy) if remedy else None
    return None


def _saving(evidence: Evidence, layer: Place, ops: Ops) -> float:
    """Its ops on edges go, our kernels come, and a fast path's products run on ours."""
    sparse = [(site, tally) for site, tally in ops if tally.example.kind in _SPARSE and tally.example.shape]
    if not sparse:
        return 0
    nodes, edges, width = max(
        (tally.example.shape for _, tally in sparse), key=lambda shape: shape[1] * shape[2]
    )
    if edges * (width + 64) < _FEWEST_FEATURES or edges <= nodes:
        return 0
    # Between ops, most of the time goes to handing large tensors back to the system.
    tallies, call = evidence.step.tallies.values(), evidence.profile.named("compute", "call")[0].seconds
    between = evidence.step.seconds - sum(t.seconds + t.calls * _CALLS_BETWEEN_OPS * call for t in tallies)
    freeing = max(between, 0) / sum(tally.written for tally in tallies)
    saved, fast = 0.0, layer.kind in _SUMS + _ATTENTIONS
    for site, tally in ops:
        work = tally.example
        if work.kind in _SPARSE or work.rows > max(nodes, edges - nodes - 1) or site.op == "nonzero":
            saved += tally.seconds + tally.written * freeing
        elif fast and work.kind == "product" and work.shape and tally.seconds > evidence.step.seconds / 1000:
            rows, *sides = sorted(work.shape, reverse=True)
            case = workloads.projection(evidence.bench, *like_product(rows, *sides), work.density)
            saved += tally.seconds - tally.flops / case.work * (evidence.seconds(case) or 0)
        elif fast and site.op in (
            "new_zeros",
            "zeros",
            "div",
            "add",
            "add_",
        ):  # which join the kernel's store
            saved += tally.seconds

    def reductions(phase: str) -> float:
        wide = (
            t
            for s, t in sparse
            if s.phase == phase and t.example.kind != "gather" and t.example.shape[2] == width
        )
        return sum(tally.calls for tally in wide)

    forward, backward = max(reductions("forward"), 1), reductions("backward")
    bench, calls = evidence.bench, forward * (1 + any(site.phase == "backward" for site, _ in ops))
    if layer.kind in _ATTENTIONS:
        graph = like_graph(nodes, edges, width)
        case = workloads.graph_attention(bench, *graph, layer.heads, width // layer.heads, bool(backward))
        passes = forward
    else:
        passes = forward + backward
        if layer.kind in _SUMS and isinstance(layer.inputs, int) and isinstance(layer.outputs, int):
            width, passes = (
                min(layer.inputs, layer.outputs),
                calls if layer.outputs < layer.inputs else passes,
            )
        graph = like_graph(nodes, edges, width)
        case = workloads.sparse_sum(bench, *graph, min(width, 1024))
    kernels = passes * edges / (graph[0] * graph[1]) * (evidence.seconds(case) or 0) * max(width / 1024, 1)
    check = (
        forward
        * 16
        * edges
        / (1e9 * min(figure.median for figure in evidence.profile.named("memory", "read")))
    )
    return saved - kernels - check - calls * _CALLS_A_LAYER * call


def _dropout_saving(evidence: Evidence) -> float:
    """Stock also divides the mask, and multiplies by it."""
    draws = [
        tally
        for site, tally in evidence.step.tallies.items()
        if site.op == "bernoulli_" and tally.example.rows > 512
    ]
    if not draws:
        return 0
    case = workloads.masking(evidence.bench, 1 << 20)
    seconds = evidence.seconds(case)
    return 0 if seconds is None else sum(t.seconds - t.written / 4 / (1 << 20) * seconds / 2 for t in draws)
