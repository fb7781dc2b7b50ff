"""The probe's collectives family, with sizes and bandwidths as nccl-tests defines them.

The size is that of the largest buffer. Algorithm bandwidth is size over time, and bus bandwidth scales it to the
traffic on one link, so that it can be compared between numbers of workers.
"""

import functools
import itertools
import math
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.core import compat, launch, subprocesses
from edgefuse.machine.figures import Figure, Key, repeated, seconds_of

NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "point_to_point")
SIZES = (1 << 10, 16 << 10, 256 << 10, 4 << 20, 16 << 20)
TIMEOUT = timedelta(minutes=10)
_MIN_SAMPLES = 3
_MAX_SAMPLES = 100


def bus_factor(name: str, workers: int) -> float:
    return 1.0 if name == "point_to_point" else (workers - 1) / workers * (2 if name == "all_reduce" else 1)


def _values(rank: int, count: int, device: torch.device) -> Tensor:
    """Small whole numbers, so that every sum is exact; they differ by worker and by position."""
    return ((torch.arange(count, device=device) * 7 + rank * 13) % 251).float()


def _exchange(name: str, part: int, device: torch.device) -> tuple[Callable[[], object], Tensor, Tensor]:
    """A call, the tensor that it fills, and what that must hold after the first."""
    rank = dist.get_rank()
    workers = dist.get_world_size()
    whole = workers * part
    mine = slice(rank * part, (rank + 1) * part)
    x = _values(rank, part if name == "all_gather" else whole, device)
    out = x if name == "all_reduce" else x.new_zeros(part if name == "reduce_scatter" else whole)

    def send_round_ring() -> None:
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
        "point_to_point": (send_round_ring, lambda: _values((rank - 1) % workers, whole, device)),
    }
    return ways[name][0], out, ways[name][1]()


def _max_over_workers(numbers: Sequence[float], device: torch.device) -> list[float]:
    shared = torch.tensor(numbers, dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def measure(sizes: Sequence[int], seconds: float, device: torch.device) -> list[Figure]:
    """Every worker of the default group must call this. A sample is the time of the slowest."""
    workers = dist.get_world_size()
    sizes = sizes or SIZES
    figures = []
    for name, size in itertools.product(NAMES, sizes):
        part = max(1, size // 4 // workers)
        call, out, expected = _exchange(name, part, device)
        timed = functools.partial(seconds_of, repeated(call), 1, device)
        # The names that replace these collectives are not in torch 2.8.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            timed()
            wrong, first = _max_over_workers([float(not torch.equal(out, expected)), timed()], device)
            if wrong:
                raise RuntimeError(f"{name} of {size} bytes gave a wrong result on at least one worker")
            out.zero_()
            wanted = math.ceil(seconds / len(NAMES) / len(sizes) / first)
            times = [timed() for _ in range(min(max(wanted, _MIN_SAMPLES), _MAX_SAMPLES))]
        key = Key("collectives", name, "float32", 4 * part * workers, workers=workers)
        figures.append(
            Figure.of(key, "GB/s", key.bytes, _max_over_workers(times, device), bus_factor(name, workers))
        )
    return figures


def backend_for(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def loopback() -> str:
    addresses = psutil.net_if_addrs().items()
    return next(
        (name for name, found in addresses if any(each.address == "127.0.0.1" for each in found)), "lo"
    )


def listening_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Left to itself, a store would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, port), family=family) as server:
        return dist.TCPStore(
            address,
            server.getsockname()[1],
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,  # so that the script can still call init_process_group
            master_listen_fd=server.detach(),
            **compat.store_options_for_own_socket(),
        )


def measure_locally(
    workers: int, sizes: Sequence[int], seconds: float, device: torch.device, on_wait: Callable[[], None]
) -> list[Figure]:
    """Measures on new processes, over loopback. Each takes a device of its own if there are enough, or else the CPU."""
    device_type = device.type if torch.get_device_module(device).device_count() >= workers else "cpu"
    job = {"sizes": sizes, "seconds": seconds, "device_type": device_type}
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocesses.local_workers(__name__, job, workers, env, log, on_wait) as events:
            for event in events:
                if event.result:  # every worker has the same figures
                    return [Figure.from_dict("collectives", each) for each in event.result]
                if event.failure:
                    break
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2]
    raise RuntimeError(f"a worker failed: {event.error or last_line or event.failure}")


def _work(job: dict[str, Any], _: object) -> list[dict[str, Any]]:
    worker = launch.current()
    device = (
        torch.device("cpu") if job["device_type"] == "cpu" else torch.device(job["device_type"], worker.rank)
    )
    if device.type != "cpu":
        torch.get_device_module(device).set_device(worker.rank)
    store = dist.TCPStore(worker.master_address, worker.master_port, timeout=TIMEOUT)
    dist.init_process_group(
        backend_for(device), store=store, rank=worker.rank, world_size=worker.workers, timeout=TIMEOUT
    )
    figures = measure(job["sizes"], job["seconds"], device)
    store.set(f"done {worker.rank}", "")
    store.wait([f"done {other}" for other in range(worker.workers)], TIMEOUT)
    return [figure.to_dict() for figure in figures]


if __name__ == "__main__":
    subprocesses.serve(_work)
    os._exit(0)  # destroying a gloo group can deadlock with its threads, as it does in torch 2.5
