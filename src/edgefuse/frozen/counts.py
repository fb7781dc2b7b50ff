"""What a plan's step does for each row and each edge, in units whose price the calibration measures.

The arithmetic of a kernel is counted by `ir/cost.py`. This adds the loops around it, which depend on the schedule.
"""

from typing import NamedTuple

from edgefuse.backends.cpu.dense import Panels, run_length
from edgefuse.frozen.calls import pass_count, schedule_of, task_of
from edgefuse.frozen.steps import graph_of, loop_rows
from edgefuse.ir.cost import dot_products, row_instructions
from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, RowKernel
from edgefuse.jit.target import host

# Rough cycles for each. They share out the rows, which must not wait for a calibration.
UNITS = {
    "multiply-add": 0.55,  # of a vector, as all of these are
    "narrow multiply-add": 0.8,
    "product result": 3.0,
    "scan": 1.6,
    "feature found": 5.0,
    "picked multiply-add": 1.0,
    "map row": 3.0,
    "map operation": 0.7,
    "sparse row": 20.0,
    "sparse result": 2.0,
    "edge": 1.5,
    "edge operation": 0.7,
    "softmax row": 50.0,
    "softmax edge": 4.0,
    "softmax operation": 0.7,
    "dot product": 3.0,
}


class Counts(NamedTuple):
    a_row: dict[str, float]
    an_edge: dict[str, float]


class Cycles(NamedTuple):
    a_row: float
    an_edge: float
    total: float


def _vectors(width: int) -> int:
    return -(-width // (host().vector_bytes // 4))


def of_step(step: Expr) -> Counts:
    if isinstance(step, EdgeKernel):
        return _of_edge_kernel(step)
    if isinstance(step, MatMul):
        return Counts(_of_product(step), {})
    if isinstance(step, RowKernel):
        vectors = _vectors(step.head_width)
        message = step.program.message
        operations = row_instructions(vectors, message) + vectors
        a_head = {"map row": 1, "map operation": operations, "dot product": 2 * dot_products(message)}
        return Counts({unit: count * step.heads for unit, count in a_head.items()}, {})
    copies = sum(each.width / 4 + each.width % 8 for each in step.operands)
    if isinstance(step, FeatureMax):
        return Counts({"map row": step.heads, "map operation": copies + 8 * step.heads}, {})
    return Counts({"map row": len(step.operands), "map operation": copies}, {})


def _of_product(step: MatMul) -> dict[str, float]:
    depth = sum(each.width for each in step.inputs)
    vectors = _vectors(step.width)
    if step.density == 1:
        return {
            "multiply-add" if vectors > 1 else "narrow multiply-add": depth * vectors,
            "product result": vectors * -(-depth // run_length(step.width)),
        }
    panels = Panels.of(host(), step.width, True)
    passes = 1 + (step.width - panels.last) // (panels.whole or 1)
    found = depth * step.density
    return {
        "scan": depth / panels.lanes,
        "feature found": found,
        "picked multiply-add": found * max(vectors, 4 * passes),
        "product result": vectors,
        "sparse row": passes,
    }


def _of_edge_kernel(step: EdgeKernel) -> Counts:
    assert step.graph is not None
    program = step.program
    schedule = schedule_of(step)
    vectors = _vectors(step.head_width) * step.heads
    passes = pass_count(task_of(step), schedule)
    tiles = -(-step.graph.num_sources // schedule.tile) if schedule.tile else 1
    a_row: dict[str, float] = {"sparse row": passes * tiles, "sparse result": vectors * tiles}
    a_row["map operation"] = row_instructions(_vectors(step.head_width), program.epilogue) * step.heads
    an_edge: dict[str, float] = {"edge": passes, "dot product": dot_products(*program.on_edges) * step.heads}
    operations = row_instructions(vectors, *program.on_edges) + (
        0 if program.reduce == "sum" else 2 * vectors
    )
    if program.score is None:
        an_edge["edge operation"] = operations
    else:
        a_row["softmax row"] = passes + vectors / 8
        # Each step of the sum waits for the last, while the scores of several edges overlap.
        in_score = row_instructions(vectors, program.score)
        an_edge["edge operation"] = in_score
        an_edge |= {"softmax edge": passes + step.heads / 2, "softmax operation": operations - in_score}
    return Counts(a_row, an_edge)


def cycles(step: Expr) -> Cycles:
    a_row, an_edge = (sum(UNITS[unit] * count for unit, count in each.items()) for each in of_step(step))
    graph = graph_of(step)
    return Cycles(a_row, an_edge, a_row * loop_rows(step) + an_edge * (graph.num_edges if graph else 0))
