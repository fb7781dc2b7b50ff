"""The cost of a step on each mesh, for `Planner`.

Traffic is counted from the graph's geometry. Kernels get their FLOPs and bytes from `ir/cost.py`, and their time from
the machine's roofs. The rest of a step's time and memory is scaled from a measured step.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from edgefuse.distributed.comm.communicator import all_reduce_bytes
from edgefuse.distributed.comm.speed import LinkSpeed
from edgefuse.distributed.geometry import Geometry, GraphSample, slice_counts
from edgefuse.distributed.prediction import Candidate, Prediction
from edgefuse.distributed.tensor.programs import KernelCall, Traffic, splitter_for
from edgefuse.ir.cost import cost
from edgefuse.ir.expressions import Domain
from edgefuse.machine import bandwidth, compute, gathers, probe, stored
from edgefuse.machine.roofs import FAMILIES, Roofs

_LAYOUT_BYTES_PER_EDGE = 24  # its source and number in both directions, and one tuned copy
_MIN_DENSE_SHARE = 0.1  # of a step's compute time
_COPIES_PER_SENT_ROW = 3  # packing, the socket, and unpacking
_QUICK_PROBE_BYTES = (1 << 18, 1 << 26)  # one working set that fits in cache, and one that does not


@dataclass(frozen=True)
class MeasuredStep:
    """One step on the mesh in use. Each figure is the largest of any worker."""

    calls: list[KernelCall]
    workers: int
    slices: int
    compute_seconds: float
    fixed_bytes: float  # resident before the job
    peak_bytes: float
    gradient_bytes: int
    gathered_bytes: float  # sent by layers with no fast path
    other_bytes: float
    other_rounds: int


class _Transfer(NamedTuple):
    halo_bytes: float
    pooled_bytes: float  # within a graph part
    overlap_seconds: float  # of the kernel that runs while the halo travels


@dataclass
class _SparseCost:
    """The aggregations of one step on one mesh. All but `sent_bytes` are for the busiest worker."""

    seconds: float = 0.0  # of kernels, and of copying the rows that travel
    sent_bytes: float = 0.0
    held_bytes: float = 0.0
    rounds: int = 0
    halo_rows: float = 0.0
    transfers: list[_Transfer] = field(default_factory=list)


def _roofs() -> Roofs:
    """A job cannot wait for a whole probe, so without a stored one it measures only what the roofs need."""
    bench = replace(probe.bench_for(torch.device("cpu")), largest=max(_QUICK_PROBE_BYTES))
    profile = stored.load(stored.identity(bench))
    if not set(FAMILIES) <= profile.measured.keys():
        cases = [*bandwidth.cases(bench, _QUICK_PROBE_BYTES), *gathers.cases(bench, _QUICK_PROBE_BYTES, ())]
        cases.append(compute.matmul(bench, "float32", (512, 512, 512)))
        probe.figures_for(profile, bench, *cases, seconds=0.1)
    return Roofs(profile)


def _kernel_seconds(call: KernelCall, mesh: Geometry, roofs: Roofs) -> float:
    """For one slice of the largest part. Backward is one more pass over the edges, or two for attention."""
    task = call.task
    if task.head_count >= mesh.slices:
        task = replace(task, heads=math.ceil(task.head_count / mesh.slices))
    else:
        task = replace(task, width=math.ceil(task.width / mesh.slices))
    sources = int((mesh.part_rows(Domain.SOURCE) + mesh.halo_rows).max())
    targets, edges = (int(mesh.part_rows(domain).max()) for domain in (Domain.TARGET, Domain.EDGE))
    counts = cost(task, sources, targets, edges)
    row_bytes = task.head_count * task.width * getattr(torch, task.arithmetic).itemsize
    seconds = max(
        counts.flops / roofs.flops(task.arithmetic),
        roofs.streaming_seconds(counts.bytes - counts.written, counts.written, counts.bytes),
        edges * roofs.row_seconds(row_bytes, sources * row_bytes),
    )
    backward_passes = 1 if task.program.score is None else 2
    return seconds * (1 + backward_passes) if call.has_backward else seconds


def _slice_bytes(item: Traffic, call: KernelCall, mesh: Geometry) -> np.ndarray:
    """For each worker, the bytes of its slice of one row."""
    splitter = splitter_for(call.task, mesh.slices)
    row = torch.empty((1, *item.row_shape), device="meta")
    slices = [splitter(item.row_shape).of(row, rank) if splitter else row for rank in range(mesh.slices)]
    return np.tile([each.numel() for each in slices], len(mesh.sent) // mesh.slices) * item.item_bytes


def _add_call(total: _SparseCost, call: KernelCall, mesh: Geometry, roofs: Roofs) -> None:
    program = call.task.program
    halo, pooled, held = np.zeros((3, len(mesh.sent)))  # bytes, for each worker
    item_bytes = getattr(torch, call.task.result).itemsize
    result = Traffic(Domain.TARGET, call.task.row_shape(program.wide), item_bytes, 1 + call.has_backward)
    for item in (*call.traffic, result) if mesh.slices > 1 else call.unsliced_traffic:
        own = _slice_bytes(item, call, mesh)
        whole = own[: mesh.slices].sum()
        if item.domain is Domain.SOURCE:
            forward_and_back = [mesh.sent.sum(1) * whole, mesh.halo_rows * own]
            halo += sum(forward_and_back[: item.trips])
            held += mesh.halo_rows * own + sum(forward_and_back[: item.trips])
            total.rounds += item.trips
        if mesh.slices > 1:
            rows = mesh.rows[item.domain]
            part_rows = mesh.part_rows(item.domain)
            forward_and_back = [rows * (whole - own), (part_rows - rows) * own]
            pooled += sum((forward_and_back[::-1] if item is result else forward_and_back)[: item.trips])
            held += 2 * part_rows * own
            total.rounds += item.trips
    kernel_seconds = _kernel_seconds(call, mesh, roofs)
    overlaps = call.can_slice and program.score is None and program.reduce == "sum"
    overlap_seconds = kernel_seconds * mesh.local_edge_share if overlaps else 0.0
    copied = (halo + pooled).max()
    copy_seconds = _COPIES_PER_SENT_ROW * roofs.streaming_seconds(copied, copied, 2 * copied)
    total.seconds += kernel_seconds + copy_seconds
    total.sent_bytes += (halo + pooled).sum()
    total.held_bytes += held.max()
    total.transfers.append(_Transfer(halo.max(), pooled.max(), overlap_seconds))


def _can_slice(call: KernelCall, slices: int) -> bool:
    return call.can_slice and splitter_for(call.task, slices) is not None


def predict(step: MeasuredStep, samples: dict[Any, GraphSample], workers: int, link: LinkSpeed) -> Prediction:
    """`samples` has one for each graph, by its name."""
    roofs = _roofs()
    geometry: Callable[..., Geometry] = functools.cache(lambda name, *mesh: samples[name].geometry(*mesh))

    def sparse_cost(count: int, slices: int) -> _SparseCost:
        total = _SparseCost(halo_rows=sum(geometry(name, count, 1).halo_rows.mean() for name in samples))
        layout_edges = {}
        for call in step.calls:
            mesh = geometry(call.graph.name, count, slices if _can_slice(call, slices) else 1)
            _add_call(total, call, mesh, roofs)
            layout_edges[call.graph.name, mesh.slices] = mesh.part_rows(Domain.EDGE).max()
        total.held_bytes += sum(layout_edges.values()) * _LAYOUT_BYTES_PER_EDGE
        return total

    now = sparse_cost(step.workers, step.slices)
    scale = min(1, (1 - _MIN_DENSE_SHARE) * step.compute_seconds / max(now.seconds, 1e-9))
    rows_ratio = step.workers / workers
    dense_seconds = (step.compute_seconds - scale * now.seconds) * rows_ratio
    dense_bytes = max(step.peak_bytes - step.fixed_bytes - now.held_bytes, 0) * rows_ratio

    def candidate(slices: int) -> Candidate:
        then = sparse_cost(workers, slices)
        other_bytes = all_reduce_bytes(step.gradient_bytes, workers)
        other_bytes += step.other_bytes * (workers - 1) / max(step.workers - 1, 1)
        other_bytes += step.gathered_bytes * (then.halo_rows / now.halo_rows if now.halo_rows else 1)
        network = (other_bytes + sum(each.pooled_bytes for each in then.transfers)) / link.bandwidth
        for transfer in then.transfers:
            network += max(transfer.halo_bytes / link.bandwidth - scale * transfer.overlap_seconds, 0)
        if workers > 1:
            network += (then.rounds + step.other_rounds) * link.latency
        return Candidate(
            mesh=f"{workers // slices}x{slices}",
            seconds=float(dense_seconds + scale * then.seconds + network),
            network_seconds=float(network),
            memory_bytes=float(step.fixed_bytes + dense_bytes + then.held_bytes),
            sent_bytes=float(then.sent_bytes + other_bytes * workers),
        )

    usable = [n for n in slice_counts(workers) if n == 1 or any(_can_slice(call, n) for call in step.calls)]
    candidates = sorted(map(candidate, usable), key=lambda each: each.seconds)
    return Prediction(workers, link.bandwidth, float(link.latency), tuple(candidates))
