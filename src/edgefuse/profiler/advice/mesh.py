"""A mesh of workers, for a graph that does not fit one machine."""

from edgefuse.core import memory as resident
from edgefuse.core.units import as_bytes
from edgefuse.machine.bench import memory_of
from edgefuse.profiler.advice import memory
from edgefuse.profiler.advice.item import Advice, Evidence

_FULL = 0.85  # of the machine's memory, where no budget is given
_IMPORTS = 400e6  # torch, PyG and LLVM
_EDGE_BYTES = 24  # of a layout, which the workers of one part each hold
_ROW_COPIES = 2  # a far row and its gradient
_WORKERS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_BANDWIDTH = 25e9 / 8


def advise(evidence: Evidence, others: list[Advice]) -> list[Advice]:
    """It knows no partition, so it takes the worst: each edge's source is on a worker drawn at random."""
    step, budget = evidence.step, evidence.memory_budget or _FULL * memory_of(evidence.bench.device)
    tallies = step.tallies.items()
    kernels = [
        (site, tally)
        for site, tally in tallies
        if tally.example.kind == "sparse" and site.op.startswith("edgefuse ")
    ]
    if not kernels or any(tally.example.workers for _, tally in tallies):
        return []  # on stock PyG, the patch comes first
    peak = float(memory.held(step.lifetimes).max()) if step.lifetimes else resident.peak()
    if peak - max((item.bytes_saved for item in others), default=0) <= budget:
        return []
    nodes, edges, _ = max((tally.example.shape for _, tally in kernels), key=lambda shape: shape[1])
    moved = sum(tally.calls * tally.example.shape[2] * 4 for _, tally in kernels)
    widest = max(tally.example.shape[2] for _, tally in kernels)
    for workers in _WORKERS:
        fitting = []
        for slices in (count for count in (1, *_WORKERS) if count <= min(workers, widest)):
            parts = workers // slices
            far = nodes * (1 - 1 / parts) * (1 - (1 - 1 / parts) ** (edges / nodes))
            rows = (far + 2 * nodes / parts * (1 - 1 / slices)) / slices
            held = min(_IMPORTS, peak) + max(peak - _IMPORTS, 0) / workers + rows * widest * 4 * _ROW_COPIES
            held += edges * _EDGE_BYTES * (slices - 1) / workers
            if held <= budget:
                fitting.append(
                    (step.seconds / workers + rows * moved / _BANDWIDTH, held, f"{parts}x{slices}")
                )
        if fitting:
            seconds, held, mesh = min(fitting)
            finding = f"A step peaks at {as_bytes(peak)}, and one machine has {as_bytes(budget)} for it"
            change = (
                f"Run `edgefuse partition`, and train with `edgefuse.distributed` on {workers} machines like this: "
                f"a {mesh} mesh should need about {as_bytes(held)} on each. The time is for links of 25 Gbit/s"
            )
            return [
                Advice("mesh", finding, change, step.seconds - seconds, step.seconds / seconds, peak - held)
            ]
    return []
