"""The load of each step of a plan on one thread: a count for each unit of work that the calibration prices."""

from collections import defaultdict

from edgefuse.frozen import counts
from edgefuse.frozen.calls import pass_count, schedule_of, task_of
from edgefuse.frozen.driver import Base
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.stages import Group
from edgefuse.frozen.steps import graph_of, keeps_edges, reads, row_count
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


def of_call(run: FullRun, threads: int) -> Load:
    return {"call": 1, "waking": 1, "barrier": len(run.stages.groups)} if threads > 1 else {"call": 1}


def _footprint_bytes(run: FullRun) -> int:
    graph = run.stages.graph
    values = sum(
        4 * row_count(value) * value.width for value in (graph.argument, graph.result, *graph.constants)
    )
    indices = sum(4 * (each.num_edges + each.num_targets) for each in graph.topologies)
    return values + indices + run.stages.arena_bytes


def of_step(run: FullRun, group: Group, step: Expr, rows: range, roofs: Roofs) -> Load:
    cores = roofs.profile.identity["cores"]
    edges = 0
    if graph := graph_of(step):
        pointers = graph.rows().pointers
        edges = int(pointers[rows.stop] - pointers[rows.start])
    load: Load = defaultdict(float)
    for count, units in zip((len(rows), edges), counts.of_step(step), strict=True):
        for unit, each in units.items():
            load[unit] += count * each
    load["unforeseen row"] = load["sparse row"] * group.rows / (group.rows + cores * _FORESEEN_ROWS)

    def moved_bytes(value: Expr, width: int, count: float) -> float:
        return 0 if run.stages.locations[value].start.base is Base.SCRATCH else 4 * width * count

    touched = {Domain.TARGET: len(rows), Domain.EDGE: edges}
    read = 4 * edges + sum(
        moved_bytes(each.value, each.width, touched.get(each.input.domain, 0)) for each in reads(step)
    )
    written = moved_bytes(step, step.width, edges if keeps_edges(step) else len(rows))
    unit = "streamed beside a product" if isinstance(step, MatMul) and step.density == 1 else "streamed"
    # The curves are those of all cores at once.
    load[unit] = cores * roofs.streaming_seconds(read, written, _footprint_bytes(run))
    if isinstance(step, EdgeKernel):
        load["uncached row"] = cores * edges * _gather_seconds(run, step, roofs)
    return load


def _gather_seconds(run: FullRun, step: EdgeKernel, roofs: Roofs) -> float:
    """For one edge, beyond what rows from the nearest cache would take."""
    graph = step.graph
    schedule = schedule_of(step)
    assert graph is not None
    tables = sum(each.wide and each.domain is Domain.SOURCE for each in step.program.inputs)
    passes = pass_count(task_of(step), schedule)
    row_bytes = 4 * step.heads * step.head_width / passes
    working_sets = graph.memo.once(
        ("tables", schedule.tile), lambda: locality.tables(graph.layout(False, schedule.tile, False).columns)
    )
    first_reads = min(1, graph.num_sources / max(graph.num_edges, 1))
    working_sets = [*working_sets, (first_reads, _footprint_bytes(run) / row_bytes / max(tables, 1))]
    cached = roofs.row_seconds(row_bytes, 0)
    delays = (
        share * (roofs.row_seconds(row_bytes, rows * row_bytes * tables) - cached)
        for share, rows in working_sets
    )
    return tables * passes * max(delays)
