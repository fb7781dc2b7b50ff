"""The load of each step of a plan on one thread: a count for each unit of work that the calibration prices."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from edgefuse.frozen import counts
from edgefuse.frozen.calls import Locations, pass_count, schedule_of, task_of
from edgefuse.frozen.driver import Base
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.stages import Group, StagePlan
from edgefuse.frozen.steps import keeps_edges, reads, row_count
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import MatMul
from edgefuse.ir.program import EdgeKernel
from edgefuse.machine import locality
from edgefuse.machine.roofs import Roofs

# The last three count the seconds that the probe's curves give for rows and bytes from beyond the nearest cache.
UNITS = (
    *counts.UNITS,
    "call",
    "waking",
    "barrier",
    "unforeseen row",
    "uncached row",
    "streamed",
    "streamed beside a product",
)
_FORESEEN_ROWS = 4096  # the lengths of so many rows fit a branch predictor

Load = dict[str, float]


def of_call(stages: StagePlan, threads: int) -> Load:
    return {"call": 1, "waking": 1, "barrier": len(stages.groups)} if threads > 1 else {"call": 1}


class Share(NamedTuple):
    """What one thread has of a step."""

    rows: float
    edges: float
    all_rows: float
    footprint_bytes: float  # of the whole run
    # The shares of its edges whose sources lie among so many rows, from the nearest on.
    working_sets: Sequence[tuple[float, float]] = ()
    first_reads: float = 0  # the share that read a source for the first time


def _footprint_bytes(run: FullRun) -> int:
    graph = run.stages.graph
    values = sum(
        4 * row_count(each) * each.width for each in (*graph.arguments, *graph.results, *graph.constants)
    )
    indices = sum(4 * (each.num_edges + each.num_targets) for each in graph.topologies)
    return values + indices + run.stages.arena_bytes


def of_step(run: FullRun, group: Group, step: Expr, rows: range, roofs: Roofs) -> Load:
    share = Share(len(rows), 0, group.rows, _footprint_bytes(run))
    if isinstance(step, EdgeKernel) and (graph := step.graph):
        tile = schedule_of(step).tile
        pointers = graph.rows().pointers
        share = share._replace(
            edges=int(pointers[rows.stop] - pointers[rows.start]),
            working_sets=graph.memo.once(
                ("tables", tile), lambda: locality.tables(graph.layout(False, tile, False).columns)
            ),
            first_reads=min(1, graph.num_sources / max(graph.num_edges, 1)),
        )
    return of_share(step, run.stages.locations, share, roofs)


def of_share(step: Expr, locations: Locations, share: Share, roofs: Roofs) -> Load:
    cores = roofs.profile.identity["cores"]
    load: Load = defaultdict(float)
    for count, units in zip((share.rows, share.edges), counts.of_step(step), strict=True):
        for unit, each in units.items():
            load[unit] += count * each
    load["unforeseen row"] = load["sparse row"] * share.all_rows / (share.all_rows + cores * _FORESEEN_ROWS)

    def moved_bytes(value: Expr, width: int, count: float) -> float:
        return 0 if locations[value].start.base is Base.SCRATCH else 4 * width * count

    touched = {Domain.TARGET: share.rows, Domain.EDGE: share.edges}
    read = 4 * share.edges + sum(
        moved_bytes(each.value, each.width, touched.get(each.input.domain, 0)) for each in reads(step)
    )
    written = moved_bytes(step, step.width, share.edges if keeps_edges(step) else share.rows)
    unit = "streamed beside a product" if isinstance(step, MatMul) and step.density == 1 else "streamed"
    # The curves are those of all cores at once.
    load[unit] = cores * roofs.streaming_seconds(read, written, share.footprint_bytes)
    if isinstance(step, EdgeKernel):
        load["uncached row"] = cores * share.edges * _gather_seconds(step, share, roofs)
    return load


def _gather_seconds(step: EdgeKernel, share: Share, roofs: Roofs) -> float:
    """For one edge, beyond what rows from the nearest cache would take."""
    tables = sum(each.wide and each.domain is Domain.SOURCE for each in step.program.inputs)
    passes = pass_count(task_of(step), schedule_of(step))
    row_bytes = 4 * step.heads * step.head_width / passes
    working_sets = [
        *share.working_sets,
        (share.first_reads, share.footprint_bytes / row_bytes / max(tables, 1)),
    ]
    cached = roofs.row_seconds(row_bytes, 0)
    delays = (
        part * (roofs.row_seconds(row_bytes, rows * row_bytes * tables) - cached)
        for part, rows in working_sets
    )
    return tables * passes * max(delays)
