"""From a step, and where its values lie, to calls of kernels."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from edgefuse.backends.cpu import products
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.kernels import Pass, walk_edges
from edgefuse.backends.cpu.lowering import is_arranged
from edgefuse.backends.cpu.runner import generalised, heads_in, needs_edge_ids
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.frozen import kernels
from edgefuse.frozen.driver import Base, Call, Word
from edgefuse.frozen.recipe import Recipe, Slice, Step
from edgefuse.graph import layouts
from edgefuse.graph.layouts import Tiles, address
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Task
from edgefuse.jit.compiler import compiled
from edgefuse.jit.target import host
from edgefuse.tuning.space import Space

_RUN, _NARROW_RUN = 256, 32  # these decide bits, so they belong to the format of a plan
_TILE_BYTES, _FEWEST_EDGES_A_TILE = (256 << 10, 8 << 20), 12


@dataclass(frozen=True)
class Home:
    """Where row 0 of a value lies, and the floats from one row to the next."""

    start: Word
    stride: int


Homes = Callable[[int], Home]


def statistics_of(step: Step) -> int:
    """A softmax writes its peaks and masses into a value of this number."""
    return -step.out


def task_of(recipe: Recipe, step: Step) -> Task:
    """Without heads, one number an edge is read from a copy in the layout's order, which only a constant can have."""
    assert step.program is not None
    changing = any(
        read.domain is Domain.EDGE and each.value not in recipe.constants for each, read in step.reads()
    )
    heads = (
        None
        if step.kind == "sparse"
        and step.heads == 1
        and not changing
        and step.program.wide
        and not step.program.score
        else step.heads
    )
    return Task(step.program, step.width, ("float32",) * len(step.inputs), "float32", heads)


def schedule_of(recipe: Recipe, step: Step, listed: bool = False) -> Schedule:
    """By rule, so that a plan's time can be told in advance. It changes no bits."""
    assert step.graph is not None
    task, graph = task_of(recipe, step), recipe.graphs[step.graph]
    space = Space.of(task, graph)
    ruled = replace(space.rule(), pack=0, stream=0)
    plain = replace(ruled, tile=0)
    if listed or space.local or task.program.score or task.program.sums_features or needs_edge_ids(task):
        return plain
    row_bytes = 4 * min(ruled.panel, step.heads * step.width)
    for cache_bytes in _TILE_BYTES:
        tile = min(1 << (cache_bytes // row_bytes).bit_length() - 1, 1 << 16)
        tiles = -(-graph.num_sources // tile)
        if tiles > 2 and graph.num_edges >= _FEWEST_EDGES_A_TILE * tiles * graph.num_targets:
            return replace(ruled, tile=tile, prefetch=ruled.prefetch * (cache_bytes == _TILE_BYTES[-1]))
    return plain


def pass_count(task: Task, schedule: Schedule) -> int:
    """Walks over the edges: one for each group of heads and panel of features."""
    return -(-task.head_count // heads_in(task, schedule.panel)) * -(-task.result_width // schedule.panel)


def run_length(width: int) -> int:
    """The products that are summed at a time."""
    return _RUN if width > 8 else _NARROW_RUN


def _at(home: Home, name: str, column: int = 0) -> dict[str, Word | int]:
    return {name: home.start.plus(4 * column), f"{name} stride": home.stride}


def _of(homes: Homes, name: str, each: Slice, more: int = 0) -> dict[str, Word | int]:
    return _at(homes(each.value), name, each.start + more)


def calls_of(recipe: Recipe, step: Step, homes: Homes, rows: Word | None = None) -> list[Call]:
    """With `rows`, for that list of them."""
    listed, common = rows is not None, _at(homes(step.out), "out") | {"list": rows or 0}
    if step.kind == "sparse":
        return _sparse(recipe, step, homes, rows)
    if step.kind == "product":
        return [_product(recipe, step, homes, common, listed)]
    if step.kind == "peak":
        return [
            Call(
                compiled(kernels.peak, listed, step.heads, step.width),
                common | _of(homes, "x0", step.inputs[0]),
            )
        ]
    if step.kind == "map":
        for each, read in step.reads():
            common |= _of(homes, f"input {read.name}", each) | {f"input {read.name} head stride": 0}
        return [
            Call(compiled(kernels.map_rows, listed, task_of(recipe, step)), common | {"out head stride": 0})
        ]
    runs, column = defaultdict(list), 0
    for each in step.inputs:
        runs[each.value].append((each.start, column, each.width))
        column += each.width
    return [
        Call(
            compiled(kernels.join, listed),
            common | _at(homes(value), "x0") | {"runs": address(table), "run count": len(table)},
            table,
        )
        for value, table in ((value, np.array(found, np.int64)) for value, found in runs.items())
    ]


def _product(recipe: Recipe, step: Step, homes: Homes, common: dict[str, Word | int], listed: bool) -> Call:
    *inputs, weight = step.inputs
    panels, depths = Panels.of(host(), weight.width, step.density < 1), tuple(each.width for each in inputs)
    matrix = torch.from_numpy(recipe.constants[weight.value])
    packed = products.packed(matrix[:-1].t(), matrix[-1], panels)
    if step.density < 1:
        kernel = compiled(kernels.skipping_product, listed, panels, depths[0])
    else:
        kernel = compiled(kernels.product, listed, panels, depths, run_length(weight.width))
    for at, each in enumerate(inputs):
        common = common | _of(homes, f"x{at}", each)
    return Call(kernel, common | {"packed": address(packed), "width": weight.width}, packed)


def _sparse(recipe: Recipe, step: Step, homes: Homes, listed: Word | None) -> list[Call]:
    assert step.graph is not None
    task, schedule, graph = (
        task_of(recipe, step),
        schedule_of(recipe, step, listed is not None),
        recipe.graphs[step.graph],
    )
    rows, layout = graph.rows(), graph.layout(False, schedule.tile, False)
    tiles, kept = layout.count if isinstance(layout, Tiles) else 1, [layout]
    arrays = {
        "pointers": layout.pointers,
        "columns": layout.columns,
        "ids": rows.ids,
        "whole rows": rows.pointers,
    }
    fixed: dict[str, Word | int] = {name: address(array) for name, array in arrays.items()}
    fixed |= {"list": listed or 0, "rows": rows.num_rows, "tiles": tiles, "tile size": schedule.tile}
    fixed |= {"tiles before": 0, "tiles after": tiles - 1}
    for each, read in step.reads():
        if is_arranged(task, read):
            values = np.ascontiguousarray(recipe.constants[each.value][:, each.start])
            values = (
                values
                if layout is rows and rows.ids is None
                else layouts.arranged(layout, address(values), 4)
            )
            fixed[f"input {read.name}"] = address(values)
            kept.append(values)  # type: ignore[arg-type]

    group, features = heads_in(task, schedule.panel), max(1, min(schedule.panel, task.result_width))
    calls = []
    for head in range(0, step.heads, group):
        for column in range(0, task.result_width, features):
            arguments: dict[str, Word | int] = {"column": column}
            for each, read in step.reads():
                arguments |= _of(homes, f"input {read.name}", each, head * (step.width if read.wide else 1))
                arguments[f"input {read.name} head stride"] = step.width
            for name in ("out", "partial"):
                arguments |= _at(homes(step.out), name, head * task.result_width + column) | {
                    f"{name} head stride": step.width
                }
            for at, home in enumerate(task.program.side_outputs):
                arguments |= _at(homes(statistics_of(step)), home.name, at * step.heads + head)
            shape = Pass(
                features=min(features, task.result_width - column),
                index=rows.pointers.dtype.name,
                tiled=bool(schedule.tile),
                pack=False,
                prefetch=schedule.prefetch,
                has_ids=needs_edge_ids(task) and rows.ids is not None,
                heads=min(group, step.heads - head),
                batch=schedule.batch,
                given="range" if listed is None else "list",
            )
            calls.append(Call(compiled(walk_edges, generalised(task), shape), arguments | fixed, kept))
    return calls


def constant_home(array: np.ndarray) -> Home:
    return Home(Word(Base.NONE, address(array)), array.shape[1])
