"""The last check before a plan's generated code: every step reads and writes only inside its values."""

import math

from edgefuse.frozen.steps import PlanGraph, is_step, loop_rows, reads, row_count
from edgefuse.ir.expressions import Domain, Expr, walk
from edgefuse.ir.primitives import Columns, Concat, Data, FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, Fused

MAX_WIDTH = 1 << 20
SKIPPING_DEPTHS = range(
    64, (1 << 14) + 1
)  # of a product that skips zeros; it lists its features on the stack


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check(graph: PlanGraph) -> None:
    """Raises ValueError."""
    require(is_step(graph.result), "it has no steps")
    for expr in (graph.argument, *walk(graph.result)):
        require(row_count(expr) >= 1 and 1 <= expr.width <= MAX_WIDTH, "a value is empty or too wide")
        if isinstance(expr, Columns):
            require(0 <= expr.start <= expr.operand.width - expr.width, "it reads past a row")
    for at, step in enumerate(graph.steps):
        try:
            check_step(step)
        except ValueError as error:
            raise ValueError(f"step {at}: {error}") from None
    for shape, value in ((graph.input_shape, graph.argument), (graph.output_shape, graph.result)):
        fits = min(shape, default=1) >= 1 and math.prod(shape) == row_count(value) * value.width
        require(fits, f"{shape} is not its shape")


def check_step(step: Expr) -> None:
    rows = {Domain.TARGET: loop_rows(step), Domain.SHARED: 1}
    match step:
        case EdgeKernel(program, graph=graph) if graph is not None:
            rows |= {Domain.SOURCE: graph.num_sources, Domain.EDGE: graph.num_edges}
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
        require(row_count(read.value) == rows.get(read.input.domain), "an input has the wrong number of rows")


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
