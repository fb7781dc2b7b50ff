"""The last check before a plan's generated code: every step reads and writes only inside its values."""

import math
from collections.abc import Callable
from typing import Any

from edgefuse.frozen.preparations import Kind, Preparation, RequestEdges
from edgefuse.frozen.results import numbers_in
from edgefuse.frozen.steps import PlanGraph, StepGraph, is_step, loop_rows, reads, row_count
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import Argument, Columns, Concat, Data, FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, Fused

MAX_WIDTH = 1 << 20
_MAX_SIZE = 1 << 48
SKIPPING_DEPTHS = range(
    64, (1 << 14) + 1
)  # of a product that skips zeros; it lists its features on the stack


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def sizes_in(values: Any) -> tuple[Any, ...]:
    require(
        all(type(each) is int and 0 <= each < _MAX_SIZE for each in values),
        f"{str(values)[:60]} are not sizes",
    )
    return tuple(values)


def check(graph: PlanGraph) -> None:
    """Raises ValueError."""
    check_graph(graph)
    require(
        not any(isinstance(step, Preparation) for step in graph.steps), "only a dynamic plan prepares edges"
    )
    _check_shape(graph.input_shape, graph.arguments[0])


def check_graph(graph: StepGraph) -> None:
    results = graph.results
    require(results and all(map(is_step, results)), "it has no steps")
    require(
        len(set(results)) == len(results) == len(graph.output_shapes),
        "its results have no places of their own",
    )
    numbers = numbers_in(graph.tree)
    is_numbered = numbers == list(range(len(results))) and all(type(each) is int for each in numbers)
    require(is_numbered, "it returns other results than it has")
    for expr in (*graph.arguments, *graph.values):
        require(row_count(expr) >= 1 and 1 <= expr.width <= MAX_WIDTH, "a value is empty or too wide")
        if isinstance(expr, Columns):
            require(0 <= expr.start <= expr.operand.width - expr.width, "it reads past a row")
    for at, step in enumerate(graph.steps):
        try:
            check_step(step, graph.halo_rows)
        except ValueError as error:
            raise ValueError(f"step {at}: {error}") from None
    for shape, result in zip(graph.output_shapes, results, strict=True):
        _check_shape(shape, result)


def _check_shape(shape: tuple[int, ...], value: Expr) -> None:
    fits = min(shape, default=1) >= 1 and math.prod(shape) == row_count(value) * value.width
    require(fits, f"{shape} is not its shape")


def _check_preparation(step: Preparation) -> None:
    given = [(row_count(each), each.width) for each in step.operands]
    own = (row_count(step), step.width)
    edges = step.edges
    fits = {
        Kind.INTEGERS: given == [own] and isinstance(step.operands[0], Argument),
        Kind.EDGE_LIST: given == [own] and isinstance(step.operands[0], Argument),
        Kind.RANGE: not given and step.width == 1,
        Kind.COUNT: not given and own == (1, 1),
        Kind.SUM: not given and own == (1, 1),
        Kind.EXTENT: len(given) == 1 and own == (1, 1),
        Kind.SAME_EXTENT: len(given) == len(step.terms) == 1 and own == (1, 1),
        Kind.LAST: len(given) == len(step.terms) == 1 and own == (1, 1),
        Kind.NONZERO: [width for _, width in given] == [1] and own == (step.defines, 1),
        Kind.LAYOUT: edges is not None
        and given == [(edges.num_edges, 1)] * (edges.has_sources + edges.has_targets),
    }
    defines = step.kind in (Kind.SUM, Kind.EXTENT, Kind.NONZERO)
    is_complete = defines == (step.defines is not None) and (step.kind is Kind.LAYOUT) == (edges is not None)
    require(fits[step.kind] and is_complete, "its inputs do not fit its kind")
    if edges is not None:
        require(edges.has_sources or edges.num_sources == edges.num_edges, "its sources are not its edges")
        require(edges.has_targets or edges.num_targets == edges.num_edges, "its targets are not its edges")


def check_step(step: Expr, halo_rows: Callable[[Expr], int]) -> None:
    if isinstance(step, Preparation):
        _check_preparation(step)
        return
    rows = {Domain.TARGET: loop_rows(step), Domain.SHARED: 1}
    match step:
        case EdgeKernel(program, graph=graph) if graph is not None:
            rows |= {Domain.SOURCE: graph.num_sources, Domain.EDGE: graph.num_edges}
            if isinstance(graph, RequestEdges) and graph.adds_loops:
                has_edge_rows = Domain.EDGE in (program.domain, *(each.domain for each in program.inputs))
                require(not has_edge_rows, "it has values on edges whose number it does not know")
            _check_kernel(step)
            require(row_count(step) == rows[program.domain], "its result has the wrong number of rows")
        case Fused(program):
            is_map = program.is_plain_sum and program.epilogue is None and not isinstance(step, EdgeKernel)
            require(is_map, "a map cannot reduce")
            _check_kernel(step)
        case MatMul():
            _check_product(step)
        case FeatureMax(operand, heads):
            require(operand.width % heads == 0, "its input does not split into its heads")
        case _:
            require(isinstance(step, Concat), "it is of no known kind")
    for read in reads(step):
        held = row_count(read.value) + (halo_rows(read.value) if read.input.domain is Domain.SOURCE else 0)
        require(held == rows.get(read.input.domain), "an input has the wrong number of rows")


def _check_kernel(step: Fused) -> None:
    program = step.program
    require(
        program.domain is not Domain.SOURCE and not program.also, "its program is not one that a plan runs"
    )
    require(step.heads >= 1 and 1 <= step.head_width <= MAX_WIDTH, "a size is out of range")
    for read in reads(step):
        width = step.heads * (step.head_width if read.input.wide else 1)
        require(read.width == width, "an input has the wrong width")


def _check_product(step: MatMul) -> None:
    depth = sum(each.width for each in step.inputs)
    require(
        isinstance(step.weight, Data) and row_count(step.weight) == depth, "its inputs do not fit its weight"
    )
    can_skip = len(step.inputs) == 1 and depth in SKIPPING_DEPTHS and 0 <= step.density < 1
    require(step.density == 1 or can_skip, "it cannot skip the zeros of its inputs")
