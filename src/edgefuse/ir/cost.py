"""The cost model: what a kernel must compute and move, whichever back end runs it.

The profiler, the choice of a mesh and a plan's estimate all count with it. `machine/roofs.py` turns counts into times.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.ir.elementwise import OPS, expansion
from edgefuse.ir.expressions import Apply, Domain, Expr, FeatureSum, walk
from edgefuse.ir.primitives import Data, FeatureMax, Mask, MatMul, Outer, RowTotal, Scatter
from edgefuse.ir.program import BITS, Task

_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16, BITS: 1}
_SOFTMAX_FLOPS_A_SCORE = 3  # its difference from the peak, the exp and the sum
_SCALAR_SHARE = 0.5  # of a vector instruction's time, for an op on a scalar


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes: int  # each tensor and index once: the traffic with a perfect cache
    written: int  # of those bytes


def cost(task: Task, sources: int, targets: int, edges: int, index_bytes: int = 4) -> Cost:
    program = task.program
    rows: dict[object, int] = {Domain.SOURCE: sources, Domain.TARGET: targets, Domain.EDGE: edges}
    rows[Domain.SHARED] = 1
    results = sum(task.width if message.wide else 1 for message in program.messages)
    flops = 0
    for expr in walk(*program.on_edges):
        is_once_a_node = expr.domain is not Domain.SHARED and expr not in program.on_edges
        flops += _flops(task.width, expr) * (min(edges, rows[expr.domain]) if is_once_a_node else edges)
    if program.domain is not Domain.EDGE:
        flops += edges * results
    if program.score is not None:
        flops += edges * (task.width + _SOFTMAX_FLOPS_A_SCORE)
    if program.epilogue is not None:
        flops += rows[program.domain] * sum(_flops(task.width, expr) for expr in walk(program.epilogue))

    written = rows[program.domain] * results * _BITS[task.result] // 8
    moved = written
    for each, dtype in zip(program.inputs, task.dtypes, strict=True):
        touched = rows[each.domain] if each.domain is program.domain else min(rows[each.domain], edges)
        moved += touched * (task.width if each.wide else 1) * _BITS[dtype] // 8
    nodes = sources if program.domain is Domain.SOURCE else targets
    heads = task.head_count
    return Cost(flops * heads, moved * heads + (edges + nodes + 1) * index_bytes, written * heads)


def stage_cost(count: int, nodes: Sequence[Expr], written: int) -> Cost:
    """For a stage that computes these values on `count` rows, and whose results take `written` bytes."""
    flops = 0
    mask_bytes = 0
    indices: set[object] = set()
    tables: dict[object, Data] = {}  # by address and shape, since a table may be read through several indices
    reads: Counter[object] = Counter()
    weights = {node.weight for node in nodes if isinstance(node, MatMul)}
    for node in nodes:
        match leaf := node.materialised or node:
            case Data(values, _, index):
                address = (values.data_ptr(), values.shape)
                tables[address] = leaf
                reads[address] += len(values) if node in weights else count
                indices |= {index} - {None}
            case Mask():
                mask_bytes += count * leaf.width // 8
            case MatMul((left,), right) | Outer(operands=(left, right)):
                flops += matmul_flops(count, left.width, right.width)
            case Apply() | FeatureSum() | FeatureMax():
                rows = 1 if node.domain is Domain.SHARED else count
                flops += rows * max(operand.width for operand in node.operands)
            case RowTotal():
                flops += count * sum(operand.width for operand in node.operands)
                indices |= set(leaf.indices) if isinstance(leaf, Scatter) else set()
            case _ if not node.operands and node.domain in (Domain.SOURCE, Domain.TARGET):
                indices.add(
                    node.domain
                )  # an argument of a stage graph, which is read at that end of the edges
    read = sum(_table_bytes(tables[address], rows) for address, rows in reads.items())
    return Cost(flops, read + mask_bytes + 4 * count * len(indices) + written, written)


def _table_bytes(table: Data, rows_read: int) -> int:
    """A row or a column that is broadcast is stored once."""
    values = table.values
    rows = min(rows_read, len(values)) if values.stride(0) else 1
    return int(rows * (table.width if values.stride(1) else 1) * values.itemsize)


def matmul_flops(rows: int, depth: int, width: int) -> int:
    """A multiply-add counts as two."""
    return 2 * rows * depth * width


def _flops(width: int, expr: Expr) -> int:
    if isinstance(expr, FeatureSum):
        return width
    return (width if expr.wide else 1) if isinstance(expr, Apply) else 0


def instructions(expr: Expr) -> int:
    """The CPU's instructions for one vector of this value, given its operands. A load counts as one."""
    if not isinstance(expr, Apply):
        return 1
    formula = expansion(expr)
    if formula is None:
        return OPS[expr.op].instructions
    return sum(map(instructions, walk(formula, without=expr.operands)))


def row_instructions(vectors: int, *roots: Expr | None) -> float:
    """The CPU's instructions for one row of these values, which is so many vectors wide."""
    return sum(
        instructions(expr) * (vectors if expr.wide or isinstance(expr, FeatureSum) else _SCALAR_SHARE)
        for expr in walk(*filter(None, roots))
    )


def dot_products(*roots: Expr) -> int:
    return sum(isinstance(expr, FeatureSum) for expr in walk(*roots))
