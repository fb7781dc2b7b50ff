"""What a task must compute and move, whichever back end runs it."""

from dataclasses import dataclass

from edgefuse.ir.expressions import Apply, Domain, Expr, FeatureSum, domains, walk
from edgefuse.ir.program import BITS, Task

_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16, BITS: 1}


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes: int  # each tensor and index once: the traffic with a perfect cache
    written: int  # of those


def cost(task: Task, sources: int, targets: int, edges: int, index_bytes: int = 4) -> Cost:
    program = task.program
    rows = {Domain.SOURCE: sources, Domain.TARGET: targets, Domain.EDGE: edges, Domain.SHARED: 1}
    written = sum(task.width if message.wide else 1 for message in program.messages)
    flops = 0
    for node in {node for root in program.on_edges for node in walk(root)}:
        ends = domains(node) - {Domain.SHARED}
        once_a_node = len(ends) == 1 and node not in program.on_edges
        flops += _operations(task.width, node) * (min(edges, rows[ends.pop()]) if once_a_node else edges)
    if program.domain is not Domain.EDGE:
        flops += edges * written
    if program.score is not None:
        flops += edges * (task.width + 3)  # the product with the weight; its difference, exp and sum
    if program.epilogue is not None:
        flops += rows[program.domain] * sum(_operations(task.width, node) for node in walk(program.epilogue))

    moved = stored = rows[program.domain] * written * _BITS[task.result] // 8
    for read, dtype in zip(program.inputs, task.dtypes, strict=True):
        touched = rows[read.domain] if read.domain is program.domain else min(rows[read.domain], edges)
        moved += touched * (task.width if read.wide else 1) * _BITS[dtype] // 8
    nodes = sources if program.domain is Domain.SOURCE else targets
    heads = task.head_count
    return Cost(flops * heads, moved * heads + (edges + nodes + 1) * index_bytes, stored * heads)


def _operations(width: int, node: Expr) -> int:
    return (width if node.wide or isinstance(node, FeatureSum) else 1) * isinstance(node, Apply | FeatureSum)
