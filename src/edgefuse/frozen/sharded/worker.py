"""`PlanShare`: what one worker holds of a plan, with its links to the others."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.core import launch
from edgefuse.core.trees import tensors_in
from edgefuse.frozen.features import checked_features
from edgefuse.frozen.results import unflatten
from edgefuse.frozen.sharded import graph as share_graph
from edgefuse.frozen.sharded.graph import ShareGraph
from edgefuse.frozen.sharded.runner import ShareRun, Transfer
from edgefuse.machine.collectives import listening_store, loopback

if TYPE_CHECKING:
    from edgefuse.frozen.latency import Benchmark
    from edgefuse.frozen.sharded.latency import Link, SplitEstimate

DEFAULT_TIMEOUT_SECONDS = 60.0
_START_SECONDS = 600  # that a worker waits for the others to load
_LINK_SAMPLES = 9
_LINK_FLOATS = 1 << 20


def _place() -> tuple[int, int]:
    """This worker's rank, and the number of workers."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return launch.current().rank, launch.current().workers


def _start_default_group() -> None:
    """On one machine, nothing listens beyond loopback."""
    here = launch.current()
    timeout = timedelta(seconds=_START_SECONDS)
    if here.is_one_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback())
    is_host = here.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if is_host and here.is_one_machine:
        store = listening_store(launch.LOOPBACK, here.master_port, timeout)
    else:
        store = dist.TCPStore(
            here.master_address, here.master_port, None, is_host, timeout, wait_for_workers=False
        )
    own = dist.PrefixStore(f"edgefuse plan {here.name}", store)
    dist.init_process_group("gloo", store=own, rank=here.rank, world_size=here.workers, timeout=timeout)


def started(build: Callable[[int, int], ShareGraph], timeout: float) -> PlanShare:
    """`build` takes this worker's rank and their number. If it fails on any worker, all raise."""
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a positive number of seconds, but is {timeout!r}")
    worker, workers = _place()
    if workers > 1 and not dist.is_initialized():
        _start_default_group()
    failed = torch.full((1,), worker + 1, device="cpu")
    try:
        graph = build(worker, workers)
        share_graph.check(graph)
        failed.zero_()
    finally:
        if workers > 1:
            dist.all_reduce(failed, dist.ReduceOp.MAX)
    if failed:
        raise ValueError(
            f"worker {int(failed) - 1} could not make its share of the plan; its own error says why"
        )
    return PlanShare(graph, timeout)


class PlanShare:
    """One worker's share of a plan. It comes from `Plan.shard` or `load_plan`.

    Every worker must make the same calls on it, in the same order. If one does not answer within the time-out, the
    others raise ConnectionError, and so does every later call.
    """

    def __init__(self, graph: ShareGraph, timeout: float) -> None:
        self._graph = graph
        self._run = ShareRun(graph)
        self._timeout = timedelta(seconds=timeout)
        self._lock = threading.RLock()
        self._failure = ""
        self._group = None
        if graph.workers > 1:
            with self._linked():
                self._group = dist.new_group(backend="gloo", timeout=self._timeout)
            digests = self._from_all(torch.tensor(list(graph.whole.encode().ljust(64)[:64]), device="cpu"))
            if (digests != digests[0]).any():
                raise ValueError(
                    "the workers hold shares of different plans; split it again, and give each its file"
                )

    @property
    def input_rows(self) -> Tensor:
        """The rows of `x` that this worker takes, in their order."""
        return torch.from_numpy(self._graph.input_rows.copy())

    @property
    def output_rows(self) -> Any:
        """The rows that it gives of the result, or of each result. Every worker has a result of one row."""
        return unflatten(
            self._graph.tree, [torch.from_numpy(each.copy()) for each in self._graph.output_rows]
        )

    def __call__(self, x: Tensor) -> Any:
        """`plan(whole_x)[output_rows]`, bit for bit, for `x = whole_x[input_rows]`."""
        x = checked_features(x, self._graph.input_shape, "pass x[share.input_rows]")
        with self._linked():
            return unflatten(self._graph.tree, self._run.run(x, self._start, self._wait))

    def gather(self, out: Any) -> Any:
        """The whole result on every worker, from what each one's call gave."""
        graph = self._graph
        parts = tensors_in(out)
        if [tuple(each.shape) for each in parts] != list(graph.output_shapes):
            raise ValueError(
                f"gather takes what a call of this share gave, which has shapes {graph.output_shapes}"
            )
        results = []
        for part, rows, count in zip(parts, graph.output_rows, graph.whole_rows, strict=True):
            results.append(part if count == 1 else part.new_empty(count, *part.shape[1:]))
            if count > 1:
                results[-1][self._joined(torch.from_numpy(rows))] = self._joined(part.contiguous())
        return unflatten(graph.tree, results)

    @contextlib.contextmanager
    def _linked(self) -> Iterator[None]:
        """After any interruption the workers are out of step, and rows may still be arriving."""
        with self._lock:
            if self._failure:
                raise ConnectionError(self._failure)
            try:
                yield
            except BaseException as error:
                self._failure = (
                    f"an earlier call was cut short by {type(error).__name__}; start all workers again"
                )
                if not isinstance(error, RuntimeError):
                    raise
                self._failure = (
                    f"worker {self._graph.worker} of {self._graph.workers} lost another, which has ended or did not "
                    f"answer within {self._timeout.total_seconds():g} s; start all workers again"
                )
                raise ConnectionError(self._failure) from error

    def _start(self, transfer: Transfer) -> Any:
        return dist.all_to_all_single(*transfer, group=self._group, async_op=True)

    def _wait(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait()

    def _from_all(self, values: Tensor) -> Tensor:
        if self._group is None:
            return values[None]
        parts = [torch.empty_like(values) for _ in range(self._graph.workers)]
        with self._linked():
            dist.all_gather(parts, values, group=self._group)
        return torch.stack(parts)

    def _joined(self, rows: Tensor) -> Tensor:
        """Every worker's rows, one after another."""
        counts = self._from_all(torch.tensor(len(rows), device="cpu")).tolist()
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        return torch.cat([part[:count] for part, count in zip(self._from_all(padded), counts, strict=True)])

    def _measured_link(self) -> Link:
        from edgefuse.frozen.sharded.latency import Link

        workers = self._graph.workers
        if workers == 1:
            return Link(0, math.inf, is_measured=True)

        def seconds(floats: int) -> float:
            counts = [floats * (at != self._graph.worker) for at in range(workers)]
            into, packed = torch.zeros(2, sum(counts), dtype=torch.float32, device="cpu")
            times = []
            for _ in range(_LINK_SAMPLES):
                started = time.perf_counter()
                with self._linked():
                    self._wait([self._start(Transfer(into, packed, counts, counts))])
                times.append(time.perf_counter() - started)
            return float(self._from_all(torch.tensor(statistics.median(times), device="cpu")).max())

        floats = _LINK_FLOATS // (workers - 1)
        empty = seconds(1)
        return Link(empty, 4 * floats * (workers - 1) / max(seconds(floats) - empty, empty), is_measured=True)

    def estimate(self) -> SplitEstimate:
        """The latency of a call, from each worker's own machine profile and from the links, which it measures.

        Run `edgefuse probe` on each machine first. Workers that measure one machine at once disturb each other.
        """
        from edgefuse.frozen.sharded import latency

        self._run.bind()
        loads, noisy = latency.loads_of(self._graph, self._run.full_run, self._run.threads)
        if self._group is not None:
            with self._linked():
                dist.barrier()  # on the default group, which waits as long as measuring a machine takes
        is_any_noisy = bool(self._from_all(torch.tensor(int(noisy), device="cpu")).any())
        tables = self._from_all(torch.from_numpy(loads)).numpy()
        return latency.simulated(tables, self._run.threads, self._measured_link(), is_any_noisy)

    def benchmark(self, x: Tensor, *, runs: int = 100) -> Benchmark:
        """Times this worker's calls one after another, and drops none."""
        from edgefuse.frozen import latency

        return latency.benchmark(lambda: self(x), runs, self._run.threads)

    def timeline(self, path: str | os.PathLike[str]) -> None:
        """Draws each worker's predicted work and transfers, as .png, .svg or .pdf. Worker 0 writes the file."""
        from edgefuse.frozen.sharded import picture

        estimate = self.estimate()
        if self._graph.worker == 0:
            picture.save(path, estimate)

    def __repr__(self) -> str:
        graph = self._graph
        halo = max(map(graph.halo_rows, graph.routes), default=0)
        return (
            f"Share {graph.worker} of {graph.workers} of a plan: {len(graph.input_rows):,} rows, a halo of {halo:,}, "
            f"and {len(graph.routes) * graph.chunks} exchanges a call"
        )
