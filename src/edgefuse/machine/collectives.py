"""The collectives family, with sizes and bandwidths as nccl-tests defines them.

The size is that of the largest buffer. Algorithm bandwidth is size over time, and bus bandwidth scales it to the
traffic on one link, so that it can be compared between numbers of workers.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.machine.figures import Figure, Key, synchronise

NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "point_to_point")
SIZES = (1 << 10, 16 << 10, 256 << 10, 4 << 20, 16 << 20)
TIMEOUT = timedelta(minutes=10)
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 100


def bus_factor(name: str, workers: int) -> float:
    return 1.0 if name == "point_to_point" else (workers - 1) / workers * (2 if name == "all_reduce" else 1)


def _values(rank: int, count: int, device: torch.device) -> Tensor:
    """Small whole numbers, so that every sum is exact; they differ by worker and by position."""
    return ((torch.arange(count, device=device) * 7 + rank * 13) % 251).float()


def _exchange(name: str, part: int, device: torch.device) -> tuple[Callable[[], object], Tensor, Tensor]:
    """A call, the tensor that it fills, and what that must hold after the first."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    whole, mine = workers * part, slice(rank * part, (rank + 1) * part)
    x = _values(rank, part if name == "all_gather" else whole, device)
    out = x if name == "all_reduce" else x.new_zeros(part if name == "reduce_scatter" else whole)

    def round_the_ring() -> None:
        ends = [
            dist.P2POp(dist.isend, x, (rank + 1) % workers),
            dist.P2POp(dist.irecv, out, (rank - 1) % workers),
        ]
        for work in dist.batch_isend_irecv(ends):
            work.wait()

    def total() -> Tensor:
        return sum((_values(other, whole, device) for other in range(1, workers)), _values(0, whole, device))

    ways: dict[str, tuple[Callable[[], object], Callable[[], Tensor]]] = {
        "all_reduce": (lambda: dist.all_reduce(x), total),
        "all_gather": (
            lambda: dist.all_gather_into_tensor(out, x),
            lambda: torch.cat([_values(other, part, device) for other in range(workers)]),
        ),
        "reduce_scatter": (lambda: dist.reduce_scatter_tensor(out, x), lambda: total()[mine]),
        "all_to_all": (
            lambda: dist.all_to_all_single(out, x),
            lambda: torch.cat([_values(other, whole, device)[mine] for other in range(workers)]),
        ),
        "point_to_point": (round_the_ring, lambda: _values((rank - 1) % workers, whole, device)),
    }
    return ways[name][0], out, ways[name][1]()


def _largest(numbers: Sequence[float], device: torch.device) -> list[float]:
    shared = torch.tensor(numbers, dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def measure(sizes: Sequence[int], seconds: float, device: torch.device) -> list[Figure]:
    """On every worker of the default group. A sample is the time of the slowest."""
    workers, sizes, figures = dist.get_world_size(), sizes or SIZES, []
    for name, size in ((name, size) for name in NAMES for size in sizes):
        part = max(1, size // 4 // workers)
        call, out, expected = _exchange(name, part, device)

        def timed(call: Callable[[], object] = call) -> float:
            started = time.perf_counter()
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # newer names are not in 2.8
                call()
            synchronise(device)
            return time.perf_counter() - started

        timed()
        wrong, first = _largest([float(not torch.equal(out, expected)), timed()], device)
        if wrong:
            raise RuntimeError(f"{name} of {size} bytes gave a wrong result on at least one worker")
        out.zero_()
        wanted = math.ceil(seconds / len(NAMES) / len(sizes) / first)
        times = [timed() for _ in range(min(max(wanted, _FEWEST_SAMPLES), _MOST_SAMPLES))]
        key = Key("collectives", name, "float32", 4 * part * workers, workers=workers)
        figures.append(Figure.of(key, "GB/s", key.bytes, _largest(times, device), bus_factor(name, workers)))
    return figures


def backend_for(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def loopback() -> str:
    addresses = psutil.net_if_addrs().items()
    return next(
        (name for name, found in addresses if any(each.address == "127.0.0.1" for each in found)), "lo"
    )


def measure_locally(
    workers: int, sizes: Sequence[int], seconds: float, device: torch.device, on_wait: Callable[[], None]
) -> list[Figure]:
    """On new processes, over loopback. Each takes a device of its own if there are enough, or else the CPU."""
    kind = device.type if torch.get_device_module(device).device_count() >= workers else "cpu"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "errors").open("w+") as errors:
        job = json.dumps(
            {"folder": folder, "workers": workers, "sizes": sizes, "seconds": seconds, "kind": kind}
        )
        command = [sys.executable, "-P", "-m", __name__, job]
        running = [
            subprocess.Popen([*command, str(rank)], env=environment, stdout=errors, stderr=errors)
            for rank in range(workers)
        ]
        try:
            while None in (codes := [process.poll() for process in running]) and not any(codes):
                on_wait()
                time.sleep(0.2)
        finally:
            for process in running:
                process.kill()
                process.wait()
        if any(codes):
            last = Path(errors.name).read_text().strip().splitlines()[-1:] or [f"exit codes {codes}"]
            raise RuntimeError(f"a worker failed: {last[0]}")
        return [Figure.from_dict("collectives", each) for each in json.loads(Path(folder, "out").read_text())]


def _work(rank: int, folder: str, workers: int, sizes: list[int], seconds: float, kind: str) -> None:
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.get_device_module(device).set_device(rank)
    store = dist.FileStore(os.path.join(folder, "store"), workers)
    dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=workers, timeout=TIMEOUT)
    figures = measure(sizes, seconds, device)
    if rank == 0:
        Path(folder, "out").write_text(json.dumps([figure.to_dict() for figure in figures]))
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(workers)], TIMEOUT)
    os._exit(0)  # destroying a gloo group can deadlock with its threads, as it does in torch 2.5


if __name__ == "__main__":
    _work(int(sys.argv[2]), **json.loads(sys.argv[1]))
