"""Advice on a mesh of workers, for a graph that does not fit one machine."""

from edgefuse.core import memory as resident
from edgefuse.core.units import as_bytes
from edgefuse.machine import roofs
from edgefuse.machine.bench import memory_of
from edgefuse.profiler.advice import memory
from edgefuse.profiler.advice.evidence import Advice, Evidence
from edgefuse.profiler.recording.work import Kind

_USABLE_MEMORY_SHARE = 0.85  # applies where no budget is given
_LIBRARY_BYTES = 400e6  # torch, PyG and LLVM
_LAYOUT_BYTES_PER_EDGE = 24  # each worker of a graph part holds a copy
_ROW_COPIES = 2  # a halo row and its gradient
_WORKER_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_LINK_BYTES_PER_SECOND = 25e9 / 8


def advise(evidence: Evidence, others: list[Advice]) -> list[Advice]:
    """No partition is known yet, so this assumes the worst: each edge's source is on a worker drawn at random."""
    step = evidence.step
    budget = evidence.memory_budget or _USABLE_MEMORY_SHARE * memory_of(evidence.bench.device)
    kernels = [totals for totals in step.totals_by_site.values() if totals.example.kind is Kind.OUR_SPARSE]
    if not kernels or any(totals.example.workers for totals in step.totals_by_site.values()):
        return []  # on stock PyG, the patch comes first
    peak = float(memory.bytes_in_use(step.lifetimes).max()) if step.lifetimes else resident.peak()
    if peak - max((item.bytes_saved for item in others), default=0) <= budget:
        return []
    nodes, edges, _ = max((totals.example.shape for totals in kernels), key=lambda shape: shape[1])
    bytes_per_row = sum(totals.calls * totals.example.shape[2] * 4 for totals in kernels)
    widest = max(totals.example.shape[2] for totals in kernels)
    for workers in _WORKER_COUNTS:
        fitting = []
        for slices in (count for count in (1, *_WORKER_COUNTS) if count <= min(workers, widest)):
            parts = workers // slices
            halo = nodes * (1 - 1 / parts) * (1 - (1 - 1 / parts) ** (edges / nodes))
            rows = (halo + 2 * nodes / parts * (1 - 1 / slices)) / slices
            needed = (
                min(_LIBRARY_BYTES, peak)
                + max(peak - _LIBRARY_BYTES, 0) / workers
                + rows * widest * 4 * _ROW_COPIES
            )
            needed += edges * _LAYOUT_BYTES_PER_EDGE * (slices - 1) / workers
            if needed <= budget:
                exchange_seconds = roofs.link_seconds(rows * bytes_per_row, _LINK_BYTES_PER_SECOND)
                fitting.append((step.seconds / workers + exchange_seconds, needed, f"{parts}x{slices}"))
        if fitting:
            seconds, needed, mesh = min(fitting)
            finding = f"A step peaks at {as_bytes(peak)}, and one machine has {as_bytes(budget)} for it"
            change = (
                f"Run `edgefuse partition`, and train with `edgefuse.distributed` on {workers} machines like this: "
                f"a {mesh} mesh should need about {as_bytes(needed)} on each. The time is for links of 25 Gbit/s"
            )
            outcomes = evidence.outcomes_near(step.seconds - seconds)
            return [evidence.prediction("mesh", finding, change, outcomes, peak - needed, ())]
    return []
