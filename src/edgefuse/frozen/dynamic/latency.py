"""The predicted latency of a dynamic plan's request, from its numbers of nodes, edges and graphs."""

from collections.abc import Mapping

from edgefuse.frozen import latency, loads
from edgefuse.frozen.dynamic.graph import DynamicGraph, Role
from edgefuse.frozen.dynamic.runner import DynamicRun
from edgefuse.frozen.dynamic.stages import RowCounts
from edgefuse.frozen.preparations import Preparation, RequestEdges
from edgefuse.frozen.stages import Group
from edgefuse.frozen.steps import graph_of, loop_rows, row_count
from edgefuse.ir.expressions import Expr
from edgefuse.machine.roofs import Roofs

# The Python around a request, in calls of a fixed plan.
_CALLS_A_TENSOR = 0.3
_CALLS_A_STAGE = 0.02
# A preparation's work on each entry, in the units of a row kernel.
_ROWS_TO_SORT_AN_EDGE = 4
_ROWS_AN_ENTRY = 0.7


def rows_for(graph: DynamicGraph, counts: Mapping[Role, int | None]) -> RowCounts:
    """Several node or edge types share the total as in the sample. A count that is None grows with the nodes."""
    in_sample = dict.fromkeys(Role, 0)
    for size in graph.given_sizes:
        in_sample[graph.typical[size].role] += graph.typical[size].rows
    nodes = counts[Role.NODES]
    growth = 1 if nodes is None else nodes / (in_sample[Role.NODES] or nodes or 1)

    def rows_of(size: int) -> int:
        role, rows = graph.typical[size]
        count = counts[role]
        return round(rows * growth if count is None else count * rows / (in_sample[role] or rows))

    return graph.most_rows(rows_of)


def _of_preparation(step: Preparation, rows: RowCounts) -> loads.Load:
    if edges := step.edges:
        return {"map row": _ROWS_TO_SORT_AN_EDGE * rows[edges.num_edges] + rows[edges.num_targets]}
    entries = max(rows[row_count(each)] * each.width for each in (step, *step.operands))
    return {"map row": _ROWS_AN_ENTRY * entries}


def estimate(run: DynamicRun, rows: RowCounts) -> latency.Estimate:
    graph = run.graph
    stages = run.stages
    threads = run.threads_for([rows[size] for size in graph.given_sizes])
    held = (*graph.arguments, *graph.constants)
    given = sum(4 * rows.get(row_count(each), row_count(each)) * each.width for each in held)
    footprint = given + stages.arena_for(rows).nbytes

    def shares(group: Group, step: Expr, roofs: Roofs) -> list[loads.Load]:
        if isinstance(step, Preparation):
            return [_of_preparation(step, rows), *[{}] * (threads - 1)]
        count = rows[loop_rows(step)]
        share = loads.Share(count / threads, 0, count, footprint)
        if isinstance(edges := graph_of(step), RequestEdges):
            walked = rows[edges.num_edges] + edges.adds_loops * count
            first_reads = min(1, rows[edges.num_sources] / max(walked, 1))
            share = share._replace(edges=walked / threads, first_reads=first_reads)
        return [loads.of_share(step, stages.locations, share, roofs)] * threads

    of_call = loads.of_call(stages, threads)
    of_call["call"] += _CALLS_A_TENSOR * (len(graph.inputs) + len(graph.results)) + _CALLS_A_STAGE * len(
        stages.groups
    )
    return latency.priced(stages, threads, shares, of_call)
