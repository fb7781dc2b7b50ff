"""A plan's schedule and arena, as text."""

import itertools

from edgefuse.core.units import as_bytes, count_of, printable
from edgefuse.frozen.calls import Statistics
from edgefuse.frozen.driver import Base
from edgefuse.frozen.preparations import Preparation, RequestEdges
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.stages import StagePlan
from edgefuse.frozen.steps import PlanGraph, StepGraph, reads, row_count
from edgefuse.ir.expressions import Expr, Origin
from edgefuse.ir.primitives import Data, MatMul
from edgefuse.ir.program import EdgeKernel

_MAX_SHARES_SHOWN = 4


def title(step: Expr) -> str:
    op, module = step.origin or Origin("")
    return printable(f"{module}: {op}")


def name_of(graph: StepGraph, value: object) -> str:
    if isinstance(value, Statistics):
        return f"{name_of(graph, value.step)}'s softmax"
    if isinstance(value, tuple):  # a request's edges, and the name of one of their arrays
        return str(value[1])
    assert isinstance(value, Expr)
    if value in graph.results:
        return f"out{graph.results.index(value) + 1}" if len(graph.results) > 1 else "out"
    return printable(graph.name_of(value)) if value in graph.arguments else f"t{graph.steps.index(value) + 1}"


def _work(step: Expr) -> str:
    if isinstance(step, MatMul):
        sizes = f"{row_count(step.weight)} to {step.width}"
        return f"{sizes}, skipping zeros" if step.density < 1 else sizes
    if isinstance(step, EdgeKernel) and step.graph:
        shape = f"{step.heads} x {step.head_width}" if step.heads > 1 else step.head_width
        edges = "" if isinstance(step.graph, RequestEdges) else f", {step.graph.num_edges:,} edges"
        return f"width {shape}{edges}"
    return str(step.kind) if isinstance(step, Preparation) else f"width {step.width}"


def _cells(stages: StagePlan, step: Expr) -> list[str]:
    graph = stages.graph
    inputs = dict.fromkeys(
        name_of(graph, read.value) for read in reads(step) if not isinstance(read.value, Data)
    )
    is_in_cache = stages.locations[step].start.base is Base.SCRATCH
    place = "result" if step in graph.results else "in cache" if is_in_cache else "arena"
    return [f"{name_of(graph, step)} <- {', '.join(inputs)}", place, _work(step), title(step)]


def step_lines(stages: StagePlan) -> dict[Expr, str]:
    rows = {step: _cells(stages, step) for step in stages.graph.steps}
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    return {step: "  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for step, cells in rows.items()}


def describe(run: FullRun, graph: PlanGraph, offered: int) -> str:
    stages = run.stages
    threads = run.threads_of(offered)
    rows = step_lines(stages)
    outputs = ", ".join(str(list(shape)) for shape in graph.output_shapes)
    lines = [f"Plan from {list(graph.input_shape)} to {outputs}, on {count_of(threads, 'thread')}"]
    for at, groups in enumerate(stages.groups, 1):
        for group in groups.values():
            shares = [f"{end - start:,}" for start, end in itertools.pairwise(run.bounds(group, threads))]
            shown = " + ".join(
                [*shares[:_MAX_SHARES_SHOWN], "..."] if threads > _MAX_SHARES_SHOWN else shares
            )
            lines.append(f"Stage {at}: {shown} rows, in blocks of {min(group.block, group.rows)}")
            lines += [rows[step] for step in group.tiled + group.steps]
    values = as_bytes(sum(each.nbytes for each in stages.buffers.values()))
    scratch = as_bytes(stages.scratch_bytes)
    lines.append(
        f"Arena: {as_bytes(stages.arena_bytes)} for {values} of values, and {scratch} for each thread"
    )
    for value, buffer in sorted(stages.buffers.items(), key=lambda item: (item[1].first, item[1].offset)):
        life = f"stages {buffer.first + 1} to {buffer.last + 1}"
        lines.append(f"  {name_of(graph, value)} at {buffer.offset:,}: {as_bytes(buffer.nbytes)}, {life}")
    return "\n".join(lines)
