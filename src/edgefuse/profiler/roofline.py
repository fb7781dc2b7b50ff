"""Sets each op of a step against the machine's roofs, for `findings`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgefuse.machine import locality
from edgefuse.machine.roofs import Roofs
from edgefuse.profiler.recording.steps import Site, Step, Totals
from edgefuse.profiler.recording.work import Gather, Kind

BOUNDS = ("compute", "memory", "network", "overhead", "loading")
# What an op costs before it does any work, counted in trivial torch ops.
_TORCH_OVERHEAD_IN_CALLS = 3
_OUR_OVERHEAD_IN_CALLS = 20
_Tables = dict[object, list[tuple[float, float]]]  # the result of `locality.tables` for each array of ids


@dataclass(frozen=True)
class Op:
    """Times and counts are for one step."""

    name: str
    module: str
    op: str
    phase: str  # forward, backward, recomputed, optimiser, loading or evaluation
    calls: float
    seconds: float
    share: float
    flops: float
    bytes: float
    bound: str
    roof: str  # compute, memory, gather or network: the one that gives the least time
    least_seconds: float | None  # None where no roof applies
    of_roof: float | None  # the least time over the real one
    working_set: float
    dtype: str


@dataclass(frozen=True)
class _Limit:
    seconds: float | None
    roof: str
    working_set: float
    bound: str


def _limit(site: Site, totals: Totals, roofs: Roofs, tables: _Tables) -> _Limit:
    work = totals.example
    working_set = totals.working_set / totals.calls
    if work.kind is Kind.LOADING:
        return _Limit(None, "memory", 0, "loading")
    if work.kind is Kind.COLLECTIVE:
        least = roofs.network_seconds(work.collective, totals.read, work.workers, work.link_rate)
        return _Limit(least or None, "network", working_set, "network")
    options = [
        (roofs.compute_seconds(totals.flops, site.dtype), "compute", working_set),
        (roofs.streaming_seconds(totals.read, totals.written, working_set), "memory", working_set),
    ]
    if work.gather is not None:
        seconds, table = _gather_seconds(work.gather, roofs, tables)
        options.append((seconds * totals.working_set / work.working_set, "gather", table))
    seconds, roof, working_set = max(options)
    calls = totals.calls * (_OUR_OVERHEAD_IN_CALLS if work.is_ours else _TORCH_OVERHEAD_IN_CALLS)
    overhead = calls * roofs.call_seconds
    bound = "compute" if roof == "compute" else "memory"
    is_undercounted = seconds > 0 and work.is_guess and totals.seconds >= 10 * overhead
    if work.kind is Kind.RANDOM and totals.seconds > 10 * overhead:
        bound = "compute"  # a generator's arithmetic, on one thread, which no FLOP count shows
    elif seconds < overhead and not is_undercounted:
        bound = "overhead"
    return _Limit(seconds or None, roof, working_set, bound)


def _gather_seconds(gather: Gather, roofs: Roofs, tables: _Tables) -> tuple[float, float]:
    ids: np.ndarray = gather.ids.detach().numpy() if isinstance(gather.ids, Tensor) else gather.ids
    key = (ids.ctypes.data, ids.shape, ids.strides)
    if key not in tables:
        tables[key] = locality.tables(ids)
    reads = len(ids) * gather.passes * gather.tables
    row = gather.row_bytes
    sizes = ((share, rows * row * gather.tables) for share, rows in tables[key])
    return max((share * reads * roofs.row_seconds(row, size), size) for share, size in sizes)


def ops_of(step: Step, roofs: Mapping[str, Roofs]) -> list[Op]:
    """Slowest first."""
    tables: _Tables = {}
    rows = defaultdict(list)
    for site, totals in step.totals_by_site.items():
        limit = _limit(site, totals, roofs[site.device], tables)
        rows[site.scope.name, site.op, site.phase].append((site, totals, limit))
    ops = []
    for (module, op, phase), parts in rows.items():
        site, _, main = max(parts, key=lambda part: part[1].seconds)
        summed = [totals for _, totals, _ in parts]
        seconds = sum(t.seconds for t in summed)
        least = sum(limit.seconds or 0 for *_, limit in parts)
        ops.append(
            Op(
                name=f"{module}: {op}" + ("" if phase in ("forward", "optimiser") else f" ({phase})"),
                module=module,
                op=op,
                phase=phase,
                calls=sum(t.calls for t in summed),
                seconds=seconds,
                share=seconds / step.seconds,
                flops=sum(t.flops for t in summed),
                bytes=sum(t.read + t.written for t in summed),
                bound=main.bound,
                roof=main.roof,
                least_seconds=least or None,
                of_roof=least / max(seconds, sum(t.in_flight for t in summed)) or None,
                working_set=main.working_set,
                dtype=site.dtype,
            )
        )
    return sorted(ops, key=lambda op: -op.seconds)
