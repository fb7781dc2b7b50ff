"""Sharded training: scaling, memory, the cut, and how well the cost model predicts. Each worker has one thread."""

import os
import statistics
import subprocess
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

import edgefuse
from benchmarks import graphs, models, results
from edgefuse.cli.script import worker_environment
from edgefuse.core import memory, subprocesses
from edgefuse.distributed import partition, shard
from edgefuse.distributed.comm import messages
from edgefuse.distributed.health.auditor import Auditor
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.replica import Replica

_WARM_UP, _TIMED = 2, 7
# All that a job does only for its health; the vote's own round too.
_CHECKS = {
    Auditor: ["_check"],
    ProcessGroup: ["_vote", "_commit"],
    Replica: ["is_finite"],
    messages: ["digest_of"],
}


def timed_checks(owners: dict[Any, list[str]]) -> list[float]:
    """A list that gets the CPU time of each later call of these functions, which are given by their owners."""
    spent = list[float]()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            try:
                return function(*arguments)
            finally:
                spent.append(time.thread_time() - started)

        return call

    for owner, name in ((owner, name) for owner, names in owners.items() for name in names):
        setattr(owner, name, timed(getattr(owner, name)))
    return spent


def work(job: dict[str, Any], _: Callable[..., None]) -> dict[str, Any]:
    """With no folder, it is the plain patched program."""
    imported = psutil.Process().memory_info().rss
    data = None
    torch.manual_seed(0)
    model = models.build(job["model"], torch.empty(0, job["features"]), job["hidden"], job["classes"], False)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    def loss(data: Any) -> torch.Tensor:
        return functional.cross_entropy(model(data.x, data.edge_index), data.y)

    def plain_step(_: object) -> None:
        optimiser.zero_grad()
        loss(data).backward()
        optimiser.step()

    if job["folder"]:
        sharded = shard(job["folder"], model, optimiser, mesh=job["mesh"])
    else:
        data = graphs.labelled(job["graph"])
        edgefuse.patch()
        memory.restart_peak()
    checks = timed_checks(_CHECKS)
    seconds, watching = [], []
    predicted = None
    for at in range(_WARM_UP + job["tuning"] + _TIMED):
        if at == _WARM_UP + job["tuning"] and job["predict"]:
            predicted = next(vars(each) for each in sharded.predict().candidates if each.mesh == sharded.mesh)
        turn = Path(job["turns"], str(at * job["contenders"] + job["place"]))
        while not turn.exists():
            time.sleep(0.02)
        if job["folder"]:
            sharded.evaluate(lambda _: None)
        checks.clear()
        started = time.perf_counter()
        (sharded.step if job["folder"] else plain_step)(loss)
        seconds.append(time.perf_counter() - started)
        watching.append(sum(checks))
        turn.with_name(str(int(turn.name) + 1)).touch()
    facts = {"seconds": statistics.median(seconds[-_TIMED:]), "peak": memory.peak() - imported}
    facts["watching"] = statistics.fmean(watching[-_TIMED:]) / facts["seconds"]
    return facts | {"predicted": predicted, "sent": sharded.traffic if job["folder"] else {}}


def results_of_workers(module: str, job: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Of so many local workers of one thread. Raises RuntimeError if one fails."""
    found = []
    with subprocesses.local_workers(module, job, count, worker_environment(count, 1)) as events:
        for event in events:
            if event.failure:
                raise RuntimeError(event.failure)
            found += [event.result] if event.result else []
    return found


def run(job: dict[str, Any], mesh: str | None, **changes: Any) -> dict[str, Any]:
    parts, slices = map(int, (mesh or "1x1").split("x"))
    job = job | {"mesh": mesh, "predict": False} | ({} if mesh else {"folder": None}) | changes
    found = results_of_workers("benchmarks.sharding", job, parts * slices)
    return found[0] | {name: max(each[name] for each in found) for name in ("seconds", "peak")}


def in_turns(job: dict[str, Any], *meshes: str | None, **changes: Any) -> list[dict[str, Any]]:
    """All run at once, and take one step each in turn."""
    with tempfile.TemporaryDirectory() as turns, ThreadPoolExecutor() as pool:
        Path(turns, "0").touch()
        job = job | {"turns": turns, "contenders": len(meshes)}
        runs = [pool.submit(run, job, mesh, place=at, **changes) for at, mesh in enumerate(meshes)]
        return [each.result() for each in runs]


def main() -> None:
    parser = results.parser(__doc__, ("proteins-like", "reddit-like"))
    parser.add_argument("--model", default="gcn")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--tuning", type=int, default=0, help="steps for the tuner; by default it is off")
    parser.add_argument(
        "--throttle", metavar="RATE", help="predict on a loopback throttled so, such as 400mbit (root)"
    )
    parser.add_argument(
        "--inside", action="store_true", help="set by --throttle, in its own network namespace"
    )
    options = parser.parse_args()
    cases = []
    if options.throttle and not options.inside:
        command = [sys.executable, "-m", "benchmarks.sharding", *sys.argv[1:], "--inside"]
        sys.exit(subprocess.run(["unshare", "--net", *command]).returncode)
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "EDGEFUSE_TUNE": str(int(options.tuning > 0))}
    if options.throttle:
        if list(psutil.net_if_addrs()) != ["lo"]:
            parser.error("--inside needs a network namespace with nothing but loopback")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(
            f"tc qdisc add dev lo root tbf rate {options.throttle} burst 256kb latency 200ms".split(),
            check=True,
        )
        results.print_heading(
            "Graph", "Mesh", "Predicted s", "Measured s", "Ratio", "Predicted MB", "Sent MB"
        )
    else:
        results.print_heading(
            "Graph",
            "Cut in two",
            "Plain s",
            "1x1 s",
            "2x1 s",
            "Speed-up",
            "Peak MB, plain / 4x1",
            "Share",
            "Watching",
        )
    for name in options.graphs:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["EDGEFUSE_CACHE_DIR"] = os.environ["EDGEFUSE_DATA_DIR"] = folder
            data = Data(**vars(graphs.labelled(name)))
            pieces = str(Path(folder, "pieces"))
            job = {
                "graph": name,
                "folder": pieces,
                "features": data.num_features,
                "classes": int(data.y.max()) + 1,
            }
            job |= {key: getattr(options, key) for key in ("model", "hidden", "tuning")}
            cut = partition(data, pieces, metis=False).cut[2]
            del data
            for mesh in ("2x1", "1x2") if options.throttle else ():
                cases.append(case := in_turns(job, mesh, predict=True)[0])
                times = (case["predicted"]["seconds"], case["seconds"])
                sizes = (
                    f"{size / 1e6:.3f}"
                    for size in (case["predicted"]["sent_bytes"], sum(case["sent"].values()))
                )
                results.print_row(
                    name, mesh, *(f"{each:.3f}" for each in times), f"{times[0] / times[1]:.2f}", *sizes
                )
            if not options.throttle:
                plain, one, two, four = runs = in_turns(job, None, "1x1", "2x1") + in_turns(job, "4x1")
                cases.append({"graph": name, "runs": runs})
                times = (f"{each['seconds']:.3f}" for each in (plain, one, two))
                gain = min(plain["seconds"], one["seconds"]) / two["seconds"]
                share = f"{four['peak'] / plain['peak']:.0%}"
                results.print_row(
                    name,
                    f"{cut:.1%}",
                    *times,
                    f"{gain:.2f}x",
                    results.peaks(plain, four),
                    share,
                    f"{two['watching']:.1%}",
                )
    results.save(options.json, cases)


if __name__ == "__main__":
    subprocesses.serve(work) if sys.argv[1:2] and sys.argv[1].startswith("{") else main()
