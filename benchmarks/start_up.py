"""How long many workers on one machine take to start a job, and how many sockets and threads each then holds.

They are forked after the imports, so the times leave those out.
"""

import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from typing import Any

import psutil
import torch
from torch.nn import functional
from torch_geometric.data import Data

from benchmarks import models, results
from edgefuse.core import compat
from edgefuse.distributed import shard
from edgefuse.graph.generators import communities

_STEPS = 10
_CONTEXT = multiprocessing.get_context("forkserver")


def _train(environment: dict[str, str], barrier: Any, found: Any) -> None:
    os.environ |= environment
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = Data(**vars(communities(6000, 300_000, 0.6, 32, 16)))
    model = models.build("gcn", data.x, 32, 16, False)
    events: list[dict[str, Any]] = []
    options: dict[str, Any] = {"mesh": f"{environment['WORLD_SIZE']}x1", "on_event": events.append}
    barrier.wait()
    started = time.perf_counter()
    with shard(data, model, torch.optim.Adam(model.parameters(), lr=0.01), **options) as job:
        facts = {"start": time.perf_counter() - started}
        seconds = []
        for _ in job.steps(_STEPS):
            started = time.perf_counter()
            facts["loss"] = job.step(
                lambda data: functional.cross_entropy(model(data.x, data.edge_index), data.y)
            )
            seconds.append(time.perf_counter() - started)
        facts["step"] = statistics.median(seconds)
        facts["sockets"] = len(compat.own_tcp_connections())
        facts["threads"] = psutil.Process().num_threads()
        facts["faults"] = sum(each["kind"] == "fault" for each in events)
        barrier.wait()
    found.put(facts)


def run(count: int) -> list[dict[str, float]]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    barrier = _CONTEXT.Barrier(count)
    found = _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "EDGEFUSE_TUNE": "0"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"EDGEFUSE_CACHE_DIR": folder, "EDGEFUSE_DATA_DIR": folder}
        workers = [
            _CONTEXT.Process(target=_train, args=(shared | {"RANK": str(rank)}, barrier, found), daemon=True)
            for rank in range(count)
        ]
        for worker in workers:
            worker.start()
        facts = [found.get(timeout=300) for _ in workers]
        for worker in workers:
            worker.join()
    return facts


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--workers", nargs="*", type=int, default=[4, 8, 16])
    options = parser.parse_args()
    _CONTEXT.set_forkserver_preload(
        ["benchmarks.models", "edgefuse.distributed", "edgefuse.pyg.installation"]
    )
    results.print_heading("Workers", "Start s", "Step s", "Sockets, most / all", "Threads", "Loss", "Faults")
    cases = []
    for count in options.workers:
        facts = run(count)
        cases.append({"workers": count, "facts": facts})
        most = {name: max(each[name] for each in facts) for name in facts[0]}
        sockets = f"{most['sockets']} / {sum(each['sockets'] for each in facts)}"
        times = (f"{most['start']:.1f}", f"{most['step']:.3f}")
        rest = (str(most["threads"]), f"{most['loss']:.6f}", str(most["faults"]))
        results.print_row(str(count), *times, sockets, *rest)
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
