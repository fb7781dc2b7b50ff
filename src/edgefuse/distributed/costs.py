"""What a step would take on each mesh: its traffic is counted, and its time and memory are scaled from a real step."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from edgefuse.core.units import as_bytes, as_time, count_of
from edgefuse.distributed.comm.group import summed_bytes
from edgefuse.distributed.geometry import Geometry, Survey, slice_counts
from edgefuse.distributed.tensor.programs import Traffic, Use, cut_for
from edgefuse.ir.expressions import Domain
from edgefuse.machine import probe, stored, workloads

LAYOUT_BYTES = 24  # an edge: its source and number, both ways, and one tuned copy
_LEAST_DENSE = 0.1  # of a step's computing
_COPIES = 3  # of a row that travels: packing, the socket, and unpacking
_COPY_RATE = 4e9  # bytes a second


@dataclass(frozen=True)
class Measured:
    """One step on the mesh in use. Each figure is the largest of any worker."""

    workers: int
    slices: int
    compute_seconds: float
    fixed_bytes: float  # resident before the job
    peak_bytes: float
    gradient_bytes: int
    gathered_bytes: float  # sent by layers with no fast path
    other_bytes: float
    other_rounds: int


@dataclass(frozen=True)
class Candidate:
    mesh: str  # graph parts x feature slices
    seconds: float  # of a step
    network_seconds: float  # of those
    memory_bytes: float  # of the fullest worker
    sent_bytes: float  # by all workers together, in each step


@dataclass(frozen=True)
class Prediction:
    """Worked out from a model, and not measured. The fastest candidate comes first."""

    workers: int
    bandwidth: float  # bytes a second, out of one worker
    latency: float
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        links = f" on links of {self.bandwidth * 8 / 1e9:.3g} Gbit/s and {as_time(self.latency)}" * (
            self.workers > 1
        )
        rows = [("mesh", "step", "of it network", "memory a worker", "sent in all")]
        rows += [
            (
                c.mesh,
                as_time(c.seconds),
                as_time(c.network_seconds),
                as_bytes(c.memory_bytes),
                as_bytes(round(c.sent_bytes)),
            )
            for c in self.candidates
        ]
        table = [
            "  ".join(cell.rjust(max(len(r[at]) for r in rows)) for at, cell in enumerate(row))
            for row in rows
        ]
        return "\n  ".join(
            [f"Predicted for {count_of(self.workers, 'worker')}{links}, not measured:", *table]
        )


def parse_bandwidth(bandwidth: object) -> float:
    """Bytes a second, from text such as "25Gbit/s" or "1.2GB/s". A bare number could mean either."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kKMGT]?)(bit/s|b/s|bps|bit|B/s)\s*", str(bandwidth))
    if not match or not float(match[1]):
        raise ValueError(f'bandwidth must be text such as "25Gbit/s" or "500MB/s", but is {bandwidth!r}')
    return float(match[1]) * 1000 ** " KMGT".index(match[2].upper() or " ") / (1 if match[3] == "B/s" else 8)


def _slice_bytes(item: Traffic, use: Use, shape: Geometry) -> np.ndarray:
    """For each worker, of one row."""
    cuts, row = cut_for(use.task, shape.slices), torch.empty((1, *item.row_shape), device="meta")
    each = [(cuts(item.row_shape).of(row, rank) if cuts else row).numel() for rank in range(shape.slices)]
    return np.tile(each, len(shape.sent) // shape.slices) * item.item_bytes


def _trips(use: Use, shape: Geometry) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """For each worker: bytes of far rows, bytes within its part, and bytes that it holds. And the rounds."""
    far, pooled, held, rounds = *(np.zeros(len(shape.sent)) for _ in range(3)), 0
    result = Traffic(
        Domain.TARGET,
        use.task.row_shape(use.task.program.wide),
        getattr(torch, use.task.result).itemsize,
        1 + use.has_backward,
    )
    for item in (*use.traffic, result) if shape.slices > 1 else use.unsliced:
        own = _slice_bytes(item, use, shape)
        whole = own[: shape.slices].sum()
        if item.domain is Domain.SOURCE:
            far += shape.sent.sum(1) * whole * (item.trips > 0) + shape.far * own * (item.trips > 1)
            held += shape.far * own * max(item.trips, 1) + shape.sent.sum(1) * whole * (item.trips > 0)
            rounds += item.trips
        if shape.slices > 1:
            rows, part = shape.rows[item.domain], shape.of_part(item.domain)
            ways = [rows * (whole - own), (part - rows) * own]
            pooled += sum((ways[::-1] if item is result else ways)[: item.trips])
            held += 2 * part * own
            rounds += item.trips
    return far, pooled, held, rounds


def kernel_prices() -> Callable[[Use, Geometry], float]:
    """Seconds for a program's kernels, by the probe's figures for a graph like the largest part."""
    bench = probe.bench_for(torch.device("cpu"))
    profile = stored.load(stored.identity(bench))

    def price(use: Use, shape: Geometry) -> float:
        task, edges = use.task, int(shape.of_part(Domain.EDGE).max())
        by_heads = task.head_count >= shape.slices
        heads = math.ceil(task.head_count / shape.slices) if by_heads else task.head_count
        width = workloads.power_near(task.width if by_heads else task.width / shape.slices)
        columns = int((shape.of_part(Domain.SOURCE) + shape.far).max())
        nodes, degree = workloads.proxy_graph(max(columns, 256), edges, heads * width)
        if task.program.score is None:
            case, passes = workloads.sparse_sum(bench, nodes, degree, heads * width), 1 + use.has_backward
        else:
            case, passes = workloads.graph_attention(bench, nodes, degree, heads, width, use.has_backward), 1
        (figure,) = probe.figures_for(profile, bench, case, seconds=0.1)
        return passes * edges / (nodes * degree) * figure.seconds if figure else 0.0

    return price


def predict(
    uses: Sequence[Use],
    surveys: dict[Any, Survey],
    measured: Measured,
    workers: int,
    bandwidth: float,
    latency: float,
) -> Prediction:
    price = kernel_prices()
    geometry = functools.cache(lambda name, count, slices: surveys[name].geometry(count, slices))

    def parts(count: int, slices: int) -> dict[str, Any]:
        total: dict[str, Any] = dict.fromkeys(
            ("kernels", "copying", "sent", "held", "rounds", "far rows"), 0.0
        )
        total["transfers"], layouts = [], {}
        for use in uses:
            shape = geometry(
                use.graph.name, count, slices if use.can_slice and cut_for(use.task, slices) else 1
            )
            (far, pooled, held, rounds), kernels = _trips(use, shape), price(use, shape)
            hides = use.can_slice and use.task.program.score is None and use.task.program.reduce == "sum"
            total["transfers"].append((far.max(), pooled.max(), kernels * shape.near_share * hides))
            layouts[use.graph.name, shape.slices] = shape.of_part(Domain.EDGE).max() * LAYOUT_BYTES
            added = (
                kernels,
                (far + pooled).max() * _COPIES / _COPY_RATE,
                (far + pooled).sum(),
                held.max(),
                rounds,
            )
            for name, value in zip(("kernels", "copying", "sent", "held", "rounds"), added, strict=True):
                total[name] += value
        total["held"] += sum(layouts.values())
        total["far rows"] = sum(geometry(name, count, 1).far.mean() for name in surveys)
        return total

    now, spread = parts(measured.workers, measured.slices), measured.workers / workers
    scale = min(1, (1 - _LEAST_DENSE) * measured.compute_seconds / max(now["kernels"] + now["copying"], 1e-9))
    dense = measured.compute_seconds - scale * (now["kernels"] + now["copying"])
    own_bytes = max(measured.peak_bytes - measured.fixed_bytes - now["held"], 0)
    candidates = []
    for slices in slice_counts(workers):
        if slices > 1 and not any(use.can_slice and cut_for(use.task, slices) for use in uses):
            continue
        then = parts(workers, slices)
        rest = summed_bytes(measured.gradient_bytes, workers) + measured.other_bytes * (workers - 1) / max(
            measured.workers - 1, 1
        )
        rest += measured.gathered_bytes * (then["far rows"] / now["far rows"] if now["far rows"] else 1)
        network = sum(
            max(far / bandwidth - scale * hidden, 0) + pooled / bandwidth
            for far, pooled, hidden in then["transfers"]
        )
        network += rest / bandwidth + (then["rounds"] + measured.other_rounds) * latency * (workers > 1)
        seconds = dense * spread + scale * (then["kernels"] + then["copying"]) + network
        memory = measured.fixed_bytes + own_bytes * spread + then["held"]
        figures = map(float, (seconds, network, memory, then["sent"] + rest * workers))
        candidates.append(Candidate(f"{workers // slices}x{slices}", *figures))
    return Prediction(workers, bandwidth, latency, tuple(sorted(candidates, key=lambda each: each.seconds)))
