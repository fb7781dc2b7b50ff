"""Frozen plans: latency against stock, torch.compile, the patch and ONNX Runtime; and the estimate's error."""

import contextlib
import functools
import importlib.util
import io
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE

import edgefuse
from benchmarks import graphs, models, results
from edgefuse.graph.generators import Labelled, communities

_ROUNDS = 6
_SECONDS_PER_TURN = 0.15
_ESTIMATED_MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "gcn 4 x 40": lambda features, classes: GCN(features, 40, 4, classes, norm="batch_norm"),
    "sage 3 x 56": lambda features, classes: GraphSAGE(features, 56, 3, classes),
    "gat 2 x 6 x 12": lambda features, classes: GAT(features, 72, 2, classes, heads=6, act="elu"),
    "gin 2 x 80": lambda features, classes: GIN(features, 80, 2, classes, jk="cat"),
    "gatv2 2 x 4 x 8": lambda features, classes: GAT(features, 32, 2, classes, v2=True, heads=4),
}


def _load(name: str) -> Labelled:
    return communities(200, 1600, 0.7, 32, 4) if name == "200 nodes" else graphs.labelled(name)


def in_turns(calls: dict[str, tuple[Callable[[], object], Any]]) -> dict[str, dict[str, float]]:
    """Times each call in its context, in turns. Only a turn's first call, which refills the caches, is dropped."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, (call, context)) in itertools.product(range(_ROUNDS), calls.items()):
        with context():
            call()
            end = time.perf_counter() + _SECONDS_PER_TURN
            while (started := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - started)
    return {
        name: {"seconds": np.median(taken), "p99": np.percentile(taken, 99)} for name, taken in times.items()
    }


def onnx_runner(
    model: nn.Module, inputs: tuple[Tensor, ...], is_dynamic: bool = False
) -> Callable[..., Tensor] | None:
    """The second input is the edges. It is None if ONNX Runtime is missing, or the export fails."""
    if not importlib.util.find_spec("onnxruntime"):
        return None
    import onnxruntime

    file = io.BytesIO()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the next turn
    names = [f"input {at}" for at in range(len(inputs))]
    axes = {name: {int(at == 1): f"rows of {name}"} for at, name in enumerate(names) if is_dynamic}
    try:
        torch.onnx.export(
            model, inputs, file, input_names=names, dynamic_axes=axes, opset_version=18, dynamo=False
        )
        session = onnxruntime.InferenceSession(file.getvalue(), options)
    except Exception:  # each stage of the export has exceptions of its own
        return None
    return lambda *given: torch.from_numpy(
        session.run(None, dict(zip(names, map(Tensor.numpy, given), strict=True)))[0]
    )


def _latency(names: list[str]) -> list[dict[str, Any]]:
    peers = ("stock", "torch.compile", "ONNX Runtime", "patched")
    cases = []
    results.print_heading("Graph", "Model", *peers, "plan", "One node")
    for name, kind in itertools.product(names, ("gcn", "sage", "gat")):
        data = _load(name)
        model = models.build(kind, data.x, 64, int(data.y.max()) + 1, cached=False).eval()
        plan = edgefuse.freeze(model, data.x, data.edge_index)
        inputs = (data.x, data.edge_index)
        unpatched = contextlib.nullcontext
        torch.compiler.reset()
        calls: dict[str, Any] = {
            "stock": (functools.partial(model, *inputs), unpatched),
            "torch.compile": (functools.partial(torch.compile(model), *inputs), unpatched),
            "ONNX Runtime": (
                (onnx := onnx_runner(model, inputs)) and functools.partial(onnx, *inputs),
                unpatched,
            ),
            "patched": (functools.partial(model, *inputs), edgefuse.patch),
            "plan": (functools.partial(plan, data.x), unpatched),
        }
        expected = model(*inputs)
        calls = {who: each for who, each in calls.items() if each[0]}
        for who, (call, context) in calls.items():
            with context():
                outputs = [call() for _ in range(80 if who == "patched" else 2)]
            torch.testing.assert_close(
                outputs[-1], expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())
            )
        nodes = itertools.cycle(torch.randperm(len(data.y)).view(-1, 1))
        runs = in_turns(
            calls | {"one node": (lambda p=plan, x=data.x, n=nodes: p(x, nodes=next(n)), unpatched)}
        )
        cells = {
            who: f"{run['seconds'] * 1e3:.3g} ({run['p99'] / run['seconds']:.1f})"
            for who, run in runs.items()
        }
        results.print_row(name, kind, *(cells.get(who, "") for who in (*peers, "plan", "one node")))
        cases.append({"graph": name, "model": kind, "runs": runs})
    print()
    for peer in peers:
        results.summarise(f"Speed-up over {peer}", results.speed_ups(cases, peer, "plan"))
    return cases


def _estimates() -> list[dict[str, Any]]:
    calls = {}
    cases = []
    for name, kind in itertools.product(
        ("200 nodes", "Cora", "CiteSeer", "PubMed", "Computers", "Tolokers"), _ESTIMATED_MODELS
    ):
        data = _load(name)
        plan = edgefuse.freeze(
            _ESTIMATED_MODELS[kind](data.x.shape[1], int(data.y.max()) + 1).eval(), data.x, data.edge_index
        )
        calls[f"{name} | {kind}"] = (functools.partial(plan, data.x), contextlib.nullcontext)
    estimates = {case: call.func.estimate() for case, (call, _) in calls.items()}
    results.print_heading("Graph", "Model", "Predicted ms", "Measured ms", "Error")
    for case, run in in_turns(calls).items():
        estimate = estimates[case]
        seconds = run["seconds"]
        error = estimate.seconds / seconds - 1
        inside = bool(estimate.low <= seconds <= estimate.high)
        results.print_row(case, f"{estimate.seconds * 1e3:.3g}", f"{seconds * 1e3:.3g}", f"{error:+.0%}")
        cases.append({"case": case, "error": error, "inside": inside})
    close = sum(abs(case["error"]) <= 0.2 for case in cases)
    inside = sum(case["inside"] for case in cases)
    print(f"\nOf {len(cases)}, {close} are within 20%, and {inside} inside the predicted range")
    if estimate.noisy:
        print("The machine was busy during the calibration")
    return cases


def main() -> None:
    parser = results.parser(__doc__, ("Cora", "PubMed", "Tolokers", "200 nodes"))
    parser.add_argument("--estimates", action="store_true", help="check the estimate on other models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with torch.no_grad():
        results.save(options.json, _estimates() if options.estimates else _latency(options.graphs))


if __name__ == "__main__":
    main()
