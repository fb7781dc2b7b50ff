"""From a step, and where its values lie, to calls of kernels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from edgefuse.backends.cpu import dense, products, sparse_input
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.kernels import Pass, walk_edges
from edgefuse.backends.cpu.lowering import is_arranged
from edgefuse.backends.cpu.runner import generalised, heads_in, needs_edge_ids
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.frozen import kernels
from edgefuse.frozen.driver import Call, Word
from edgefuse.frozen.preparations import RequestEdges
from edgefuse.frozen.steps import Read, graph_of, reads
from edgefuse.graph import layouts
from edgefuse.graph.layouts import Tiles, address
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import Data, FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, Fused, Task
from edgefuse.jit.compiler import compiled
from edgefuse.jit.target import host
from edgefuse.passes.weights import weight_and_bias
from edgefuse.tuning.space import Space

_FLOAT_BYTES = 4
_NEAR_CACHE_BYTES = 256 << 10
_FAR_CACHE_BYTES = 8 << 20
_MAX_TILE_SOURCES = 1 << 16
_MIN_ROW_EDGES_A_TILE = 12

Arguments = dict[str, Word | int]


@dataclass(frozen=True)
class Location:
    """Where row 0 of a value lies, and the floats from one row to the next."""

    start: Word
    stride: int

    def arguments(self, name: str, column: int = 0) -> Arguments:
        return {name: self.start.plus(_FLOAT_BYTES * column), f"{name} stride": self.stride}


@dataclass(frozen=True)
class Statistics:
    """The buffer in which a softmax step keeps its peaks and masses."""

    step: Expr


Locations = Mapping[Hashable, Location]  # of each value, and of each `Statistics`


def _is_readable_without_heads(step: Fused, read: Read) -> bool:
    """Scalars of nodes must lie end to end. Those of edges are copied in the layout's order: constants only."""
    if read.input.domain is Domain.EDGE:
        return isinstance(read.value, Data) and not isinstance(graph_of(step), RequestEdges)
    return read.input.wide or read.input.domain is Domain.SHARED or read.value.width == 1


def task_of(step: Fused) -> Task:
    """A task without heads is a little faster, but only where all scalars lie as its kernel expects them."""
    program = step.program
    is_plain = isinstance(step, EdgeKernel) and step.heads == 1 and program.wide and program.score is None
    heads = (
        None
        if is_plain and all(_is_readable_without_heads(step, each) for each in reads(step))
        else step.heads
    )
    return Task(program, step.head_width, ("float32",) * len(step.operands), "float32", heads)


def schedule_of(step: EdgeKernel, listed: bool = False) -> Schedule:
    """By rule, so that a plan's time can be told in advance. It changes no bits."""
    task = task_of(step)
    graph = step.graph
    assert graph is not None
    if isinstance(graph, RequestEdges):
        space = Space(
            task, graph.num_targets, graph.num_sources, graph.num_edges, local=False, is_renumbered=True
        )
        return replace(space.rule(), stream=0)
    space = Space.of(task, graph)
    ruled = replace(space.rule(), pack=0, stream=0)
    can_tile = not (
        task.program.score or task.program.sums_features or needs_edge_ids(task) or space.is_renumbered
    )
    row_bytes = _FLOAT_BYTES * min(ruled.panel, step.heads * step.head_width)
    for cache_bytes in (
        (_NEAR_CACHE_BYTES, _FAR_CACHE_BYTES) if can_tile and not (listed or space.local) else ()
    ):
        tile = min(1 << (cache_bytes // row_bytes).bit_length() - 1, _MAX_TILE_SOURCES)
        tiles = -(-graph.num_sources // tile)
        if tiles > 2 and graph.num_edges >= _MIN_ROW_EDGES_A_TILE * tiles * graph.num_targets:
            return replace(
                ruled, tile=tile, prefetch=ruled.prefetch if cache_bytes == _FAR_CACHE_BYTES else 0
            )
    return replace(ruled, tile=0)


def pass_count(task: Task, schedule: Schedule) -> int:
    """Walks over the edges: one for each group of heads and panel of features."""
    return -(-task.head_count // heads_in(task, schedule.panel)) * -(-task.result_width // schedule.panel)


def _arguments_of(locations: Locations, name: str, read: Read, offset: int = 0) -> Arguments:
    return locations[read.value].arguments(name, read.start + offset)


def calls_of(step: Expr, locations: Locations, rows: Word | None = None) -> list[Call]:
    """With `rows`, for that list of them."""
    if isinstance(step, EdgeKernel):
        return _edge_calls(step, locations, rows)
    listed = rows is not None
    arguments = locations[step].arguments("out") | {"list": rows or 0}
    if isinstance(step, Fused):
        for read in reads(step):
            arguments |= _arguments_of(locations, f"input {read.input.name}", read)
            arguments[f"input {read.input.name} head stride"] = 0
        return [Call(compiled(kernels.map_rows, listed, task_of(step)), arguments | {"out head stride": 0})]
    if not isinstance(step, MatMul | FeatureMax):
        return _concat_calls(step, locations, arguments, listed)
    for read in reads(step):
        arguments |= _arguments_of(locations, read.input.name, read)
    if isinstance(step, MatMul):
        return [_product_call(step, arguments, listed)]
    return [
        Call(compiled(kernels.feature_max, listed, step.heads, step.operand.width // step.heads), arguments)
    ]


def _concat_calls(step: Expr, locations: Locations, arguments: Arguments, listed: bool) -> list[Call]:
    """One for each value that it copies from."""
    runs = defaultdict(list)
    column = 0
    for read in reads(step):
        runs[read.value].append((read.start, column, read.width))
        column += read.width
    calls = []
    for value, found in runs.items():
        table = np.array(found, np.int64)
        own = locations[value].arguments("x0") | {"runs": address(table), "run count": len(table)}
        calls.append(Call(compiled(kernels.concatenate, listed), arguments | own, table))
    return calls


def _product_call(step: MatMul, arguments: Arguments, listed: bool) -> Call:
    panels = Panels.of(host(), step.width, step.density < 1)
    weight, bias = map(torch.from_numpy, weight_and_bias(step))
    packed = products.packed(weight.t(), bias[0], panels)
    depths = tuple(each.width for each in step.inputs)
    if step.density < 1:
        kernel = compiled(sparse_input.multiply_rows, listed, panels, depths[0])
    else:
        kernel = compiled(dense.multiply_rows, listed, panels, depths, dense.run_length(step.width))
    return Call(kernel, arguments | {"packed": address(packed), "width": step.width}, packed)


class _Edges(NamedTuple):
    """Where an edge kernel finds its layout."""

    arguments: Arguments
    index_dtype: str
    has_ids: bool
    keep_alive: object = None


def _held_edges(step: EdgeKernel, task: Task, schedule: Schedule) -> _Edges:
    assert step.graph is not None
    rows = step.graph.rows()
    layout = step.graph.layout(False, schedule.tile, False)
    tiles = layout.count if isinstance(layout, Tiles) else 1
    arrays = {
        "pointers": layout.pointers,
        "columns": layout.columns,
        "ids": rows.ids,
        "whole rows": rows.pointers,
    }
    for read in reads(step):
        if is_arranged(task, read.input) and isinstance(read.value, Data):
            values = np.ascontiguousarray(read.value.values[:, read.start])
            is_in_order = layout is rows and rows.ids is None
            arrays[f"input {read.input.name}"] = (
                values if is_in_order else layouts.arranged(layout, address(values), _FLOAT_BYTES)
            )
    arguments: Arguments = {name: address(array) for name, array in arrays.items()}
    arguments |= {"rows": rows.num_rows, "tiles": tiles, "tiles after": tiles - 1}
    return _Edges(arguments, rows.pointers.dtype.name, rows.ids is not None, (layout, arrays))


def _request_edges(edges: RequestEdges, locations: Locations) -> _Edges:
    arguments: Arguments = {name: locations[edges, name].start for name in ("pointers", "columns", "ids")}
    arguments |= {"whole rows": arguments["pointers"], "rows": 0, "tiles": 1, "tiles after": 0}
    return _Edges(arguments, "int32", has_ids=True)


def _edge_calls(step: EdgeKernel, locations: Locations, listed: Word | None) -> list[Call]:
    task = task_of(step)
    schedule = schedule_of(step, listed is not None)
    graph = step.graph
    edges = (
        _request_edges(graph, locations)
        if isinstance(graph, RequestEdges)
        else _held_edges(step, task, schedule)
    )
    fixed = edges.arguments | {"list": listed or 0, "tile size": schedule.tile, "tiles before": 0}

    group = heads_in(task, schedule.panel)
    features = max(1, min(schedule.panel, task.result_width))
    calls = []
    for head in range(0, step.heads, group):
        for column in range(0, task.result_width, features):
            shape = Pass(
                features=min(features, task.result_width - column),
                index=edges.index_dtype,
                tiled=bool(schedule.tile),
                pack=False,
                prefetch=schedule.prefetch,
                has_ids=needs_edge_ids(task) and edges.has_ids,
                heads=min(group, step.heads - head),
                batch=schedule.batch,
                given="range" if listed is None else "list",
            )
            arguments = _pass_arguments(step, locations, head, column) | fixed
            calls.append(Call(compiled(walk_edges, generalised(task), shape), arguments, edges.keep_alive))
    return calls


def _pass_arguments(step: EdgeKernel, locations: Locations, head: int, column: int) -> Arguments:
    """Where the pass that starts at this head and column finds its tensors."""
    arguments: Arguments = {"column": column}
    for read in reads(step):
        name = f"input {read.input.name}"
        arguments |= _arguments_of(locations, name, read, head * (read.width // step.heads))
        arguments[f"{name} head stride"] = step.head_width
    for name in ("out", "partial"):
        arguments |= locations[step].arguments(name, head * (step.width // step.heads) + column)
        arguments[f"{name} head stride"] = step.head_width
    for at, output in enumerate(step.program.side_outputs):
        arguments |= locations[Statistics(step)].arguments(output.name, at * step.heads + head)
    return arguments
