"""Sets each op of a step against the machine's roofs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgefuse.machine import locality
from edgefuse.machine.roofs import Roofs
from edgefuse.profiler.recording.steps import Site, Step, Tally
from edgefuse.profiler.recording.work import Gather

BOUNDS = ("compute", "memory", "network", "overhead")
# Calls of a trivial op that one of torch's, or one of ours with its Python, is worth before it does any work.
_CALLS_OF_TORCH, _CALLS_OF_OURS = 3, 20


@dataclass(frozen=True)
class Op:
    """Times and counts are for one step."""

    name: str
    module: str
    op: str
    phase: str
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


class _Limits:
    def __init__(self, roofs: Mapping[str, Roofs]) -> None:
        self._roofs, self._tables = roofs, dict[object, list[tuple[float, float]]]()

    def of(self, site: Site, tally: Tally) -> _Limit:
        roofs, work, held = self._roofs[site.device], tally.example, tally.held / tally.calls
        if work.link_rate:
            return _Limit(tally.read / work.link_rate or None, "network", held, "network")
        if work.workers:
            return _Limit(
                roofs.network_seconds(work.kind, tally.read, work.workers) or None, "network", held, "network"
            )
        options = [
            (tally.flops / roofs.flops(site.dtype), "compute", held),
            (roofs.streaming_seconds(tally.read, tally.written, held), "memory", held),
        ]
        if work.gather is not None:
            seconds, table = self._gathering(work.gather, roofs)
            options.append((seconds * tally.held / work.held, "gather", table))
        seconds, roof, working_set = max(options)
        calls = tally.calls * (_CALLS_OF_OURS if site.op.startswith("edgefuse ") else _CALLS_OF_TORCH)
        bound = "compute" if roof == "compute" else "memory"
        if work.kind == "random" and tally.seconds > 10 * calls * roofs.call_seconds:
            bound = "compute"  # a generator's arithmetic, on one thread, which no FLOP count shows
        elif seconds < calls * roofs.call_seconds and (
            not (seconds and work.is_guess) or tally.seconds < 10 * calls * roofs.call_seconds
        ):
            bound = "overhead"
        return _Limit(seconds or None, roof, working_set, bound)

    def _gathering(self, gather: Gather, roofs: Roofs) -> tuple[float, float]:
        ids: np.ndarray = gather.ids.detach().numpy() if isinstance(gather.ids, Tensor) else gather.ids
        key = (ids.ctypes.data, ids.shape, ids.strides)
        if key not in self._tables:
            self._tables[key] = locality.tables(ids)
        reads, row = len(ids) * gather.passes * gather.tables, gather.row_bytes
        sizes = ((share, rows * row * gather.tables) for share, rows in self._tables[key])
        return max((share * reads * roofs.row_seconds(row, size), size) for share, size in sizes)


def ops_of(step: Step, roofs: Mapping[str, Roofs]) -> list[Op]:
    """Slowest first."""
    limits, rows = _Limits(roofs), defaultdict(list)
    for site, tally in step.tallies.items():
        rows[site.place.name, site.op, site.phase].append((site, tally, limits.of(site, tally)))
    ops = []
    for (module, op, phase), parts in rows.items():
        site, _, main = max(parts, key=lambda part: part[1].seconds)
        tallies = [tally for _, tally, _ in parts]
        seconds, least = sum(t.seconds for t in tallies), sum(limit.seconds or 0 for *_, limit in parts)
        ops.append(
            Op(
                name=f"{module}: {op}" + ("" if phase == "forward" else f" ({phase})"),
                module=module,
                op=op,
                phase=phase,
                calls=sum(t.calls for t in tallies),
                seconds=seconds,
                share=seconds / step.seconds,
                flops=sum(t.flops for t in tallies),
                bytes=sum(t.read + t.written for t in tallies),
                bound=main.bound,
                roof=main.roof,
                least_seconds=least or None,
                of_roof=least / max(seconds, sum(t.in_flight for t in tallies)) or None,
                working_set=main.working_set,
                dtype=site.dtype,
            )
        )
    return sorted(ops, key=lambda op: -op.seconds)


def seconds_by_bound(ops: list[Op], unattributed: float) -> dict[str, float]:
    seconds = {bound: sum(op.seconds for op in ops if op.bound == bound) for bound in BOUNDS}
    return seconds | {"overhead": seconds["overhead"] + unattributed}
