"""Sampled jobs on one and two workers of one thread, beside a plain patched loop: time, memory and checks."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

import edgefuse
from benchmarks import graphs, results
from benchmarks.sharding import results_of_workers, timed_checks
from edgefuse.core import subprocesses
from edgefuse.distributed import shard
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.replica import Replica
from edgefuse.distributed.sampled.checks import PartChecks
from edgefuse.distributed.sampled.gradients import GradientVector

_WARM_UP_STEPS = 2
_CHECKS = {
    PartChecks: ["check_worker", "check_part"],
    GradientVector: ["largest_gradient"],
    ProcessGroup: ["_vote", "_commit"],
    Replica: ["is_finite"],
}


def work(job: dict[str, Any], _: Callable[..., None]) -> dict[str, Any]:
    edgefuse.patch()
    imported = psutil.Process().memory_full_info().pss
    data = Data(**vars(graphs.labelled(job["graph"])))
    loader = NeighborLoader(data, job["fan_out"], batch_size=job["batch_size"], shuffle=True)
    torch.manual_seed(0)
    sizes = (data.num_features, job["hidden"], len(job["fan_out"]), int(data.y.max()) + 1)
    model = GraphSAGE(*sizes, dropout=0.5, norm=job["norm"])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)

    def loss(batch: Any) -> torch.Tensor:
        seeds = slice(batch.batch_size)
        return functional.cross_entropy(model(batch.x, batch.edge_index)[seeds], batch.y[seeds])

    def plain_step(_: object) -> float:
        optimiser.zero_grad()
        value = loss(next(batches))
        value.backward()
        optimiser.step()
        return value.item()

    batches = iter(loader)
    sharded = shard(loader, model, optimiser, parts=job["parts"], timeout=60) if job["workers"] else None
    checks = timed_checks(_CHECKS)
    seconds = []
    losses = []
    for at in range(_WARM_UP_STEPS + job["steps"]):
        turn = Path(job["turns"], str(at * job["contenders"] + job["place"]))
        while not turn.exists():
            time.sleep(0.02)
        if sharded:
            earlier = len(checks)
            sharded.keep_best(float("nan"))  # so that both workers start the step together
            del checks[0 if at == _WARM_UP_STEPS else earlier :]
        started = time.perf_counter()
        losses.append((sharded.step if sharded else plain_step)(loss))
        seconds.append(time.perf_counter() - started)
        turn.with_name(str(int(turn.name) + 1)).touch()
    timed = seconds[_WARM_UP_STEPS:]
    while not Path(job["turns"], str(len(seconds) * job["contenders"])).exists():
        time.sleep(0.02)
    return {
        "seconds": statistics.median(timed),
        "watching": sum(checks) / sum(timed),
        "bytes": psutil.Process().memory_full_info().pss - imported,
        "losses": losses,
    }


def _run(job: dict[str, Any]) -> dict[str, Any]:
    """With no workers it is the plain loop."""
    found = results_of_workers("benchmarks.sampled_jobs", job, job["workers"] or 1)
    slowest = max(found, key=lambda each: each["seconds"])
    return slowest | {"bytes": sum(each["bytes"] for each in found)}


def main() -> None:
    parser = results.parser(__doc__, ["products-like"])
    parser.add_argument("--fan-out", type=int, nargs="+", default=[15, 10, 5])
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--norm", help="such as batch_norm")
    parser.add_argument("--parts", type=int)
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    results.print_heading(
        "Graph",
        "Plain s",
        "1 worker s",
        "2 workers s",
        "2 over 1",
        "Same losses",
        "MB, 1 / 2 workers",
        "Watching",
    )
    cases = []
    for name in options.graphs:
        graphs.labelled(name)
        with tempfile.TemporaryDirectory() as turns, ThreadPoolExecutor() as pool:
            os.environ["EDGEFUSE_DATA_DIR"] = turns
            Path(turns, "0").touch()  # all three run at once, and take one step each in turn
            job = vars(options) | {"json": None, "graph": name, "turns": turns, "contenders": 3}
            _, one, two = runs = list(pool.map(_run, [job | {"workers": n, "place": n} for n in range(3)]))
        cases.append({"graph": name, "runs": runs})
        results.print_row(
            name,
            *(f"{each['seconds']:.3f}" for each in runs),
            f"{one['seconds'] / two['seconds']:.2f}x",
            "bit for bit" if one["losses"] == two["losses"] else "no",
            f"{one['bytes'] / 1e6:,.0f} / {two['bytes'] / 1e6:,.0f}",
            f"{two['watching']:.1%}",
        )
    results.save(options.json, cases)


if __name__ == "__main__":
    subprocesses.serve(work) if sys.argv[1:2] and sys.argv[1].startswith("{") else main()
