"""The load of each step of a plan on one thread: a count for each unit of work that the calibration prices."""

from collections import defaultdict

from edgefuse.frozen import counts
from edgefuse.frozen.calls import pass_count, schedule_of, task_of
from edgefuse.frozen.driver import Base
from edgefuse.frozen.recipe import INPUT, Step
from edgefuse.frozen.runner import Whole
from edgefuse.frozen.stages import Group
from edgefuse.ir.expressions import Domain
from edgefuse.machine import locality
from edgefuse.machine.roofs import Roofs

# The last three count the seconds that the probe's curves give for rows and bytes from beyond the nearest cache.
UNITS = (
    *counts.UNITS,
    "call",
    "waking",
    "barrier",
    "unforeseen row",
    "far row",
    "streamed",
    "streamed beside a product",
)
_FORESEEN_ROWS = 4096  # the lengths of so many rows fit a branch predictor

Load = dict[str, float]


def of_call(whole: Whole, threads: int) -> Load:
    return {"call": 1, "waking": threads > 1, "barrier": len(whole.staging.stages) * (threads > 1)}


def footprint(whole: Whole) -> int:
    staging, recipe = whole.staging, whole.staging.recipe
    ends = sum(
        4 * recipe.shapes[value][0] * recipe.shapes[value][1] for value in (INPUT, recipe.steps[-1].out)
    )
    indices = sum(4 * (graph.num_edges + graph.num_targets) for graph in recipe.graphs)
    return ends + indices + staging.arena_bytes + sum(array.nbytes for array in recipe.constants.values())


def of_step(whole: Whole, group: Group, step: Step, rows: range, roofs: Roofs) -> Load:
    recipe, cores = whole.staging.recipe, roofs.profile.identity["cores"]
    pointers = None if step.graph is None else recipe.graphs[step.graph].rows().pointers
    edges, load = (
        0 if pointers is None else int(pointers[rows.stop] - pointers[rows.start]),
        defaultdict[str, float](float),
    )
    for count, units in zip((len(rows), edges), counts.of_step(recipe, step), strict=True):
        for unit, each in units.items():
            load[unit] += count * each
    load["unforeseen row"] = load["sparse row"] * group.rows / (group.rows + cores * _FORESEEN_ROWS)

    def moved(value: int, width: int, count: float) -> float:
        return 4 * width * count * (whole.staging.homes[value].start.base is not Base.SCRATCH)

    touched = {Domain.TARGET: len(rows), Domain.EDGE: edges}
    read = 4 * edges + sum(
        moved(each.value, each.width, touched.get(way.domain, 0)) for each, way in step.reads()
    )
    written = moved(step.out, recipe.shapes[step.out][1], edges if step.keeps_edges else len(rows))
    # The curves are those of all cores at once.
    hidden = step.kind == "product" and step.density == 1
    load["streamed" + " beside a product" * hidden] = cores * roofs.streaming_seconds(
        read, written, footprint(whole)
    )
    if step.graph is not None:
        load["far row"] = cores * edges * _far_seconds(whole, step, roofs)
    return load


def _far_seconds(whole: Whole, step: Step, roofs: Roofs) -> float:
    """For one edge, beyond what rows from the nearest cache would take."""
    assert step.graph is not None
    recipe = whole.staging.recipe
    task, schedule, graph = task_of(recipe, step), schedule_of(recipe, step), recipe.graphs[step.graph]
    tables = sum(read.wide and read.domain is Domain.SOURCE for _, read in step.reads())
    passes = pass_count(task, schedule)
    row = 4 * step.heads * step.width / passes
    sizes = graph.memo.once(
        ("tables", schedule.tile), lambda: locality.tables(graph.layout(False, schedule.tile, False).columns)
    )
    sizes = [
        *sizes,
        (min(1, graph.num_sources / max(graph.num_edges, 1)), footprint(whole) / row / max(tables, 1)),
    ]
    near = roofs.row_seconds(row, 0)
    return (
        tables
        * passes
        * max(share * (roofs.row_seconds(row, rows * row * tables) - near) for share, rows in sizes)
    )
