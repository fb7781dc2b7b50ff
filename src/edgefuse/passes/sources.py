"""Computes once for each source what a plan's kernel would compute for it on every edge."""

from collections import Counter
from dataclasses import replace

from edgefuse.backends.cpu.lowering import split_packed
from edgefuse.ir.expressions import Const, Domain, Expr, FeatureSum, Input, Origin, Rows, walk
from edgefuse.ir.primitives import Argument, Columns, Repeat
from edgefuse.ir.program import EdgeKernel, RowKernel, interned
from edgefuse.passes.traversal import transform

_MIN_DEGREE_TO_PRECOMPUTE = 1.5
_MIN_DEGREE_TO_COPY = 4  # from which it pays to copy sources into rows that start on a cache line
_FLOATS_A_LINE = 16
_COPY = interned("map", Input("rows", Domain.TARGET))


def precompute_sources(root: Expr) -> Expr:
    return transform(root, _with_sources_precomputed)


def _with_sources_precomputed(kernel: Expr, uses: Counter[Expr]) -> Expr | None:
    if not (isinstance(kernel, EdgeKernel) and kernel.graph):
        return None
    degree = kernel.graph.num_edges / max(kernel.graph.num_sources, 1)
    if degree < _MIN_DEGREE_TO_PRECOMPUTE:
        return None
    program = kernel.program
    bindings = kernel.bindings
    module = kernel.origin.module if kernel.origin else ""
    if program.score is None:
        message, panels = split_packed(program.message)
        program = interned(program.name, message, program.domain, program.reduce, program.epilogue)
        for read, expr in panels.items():
            bindings[read] = _on_rows(expr, kernel)
            for value in walk(bindings[read], without=kernel.operands):
                if isinstance(value.domain, Rows):
                    value.origin = Origin("source scale", module)
    for read in program.inputs if degree >= _MIN_DEGREE_TO_COPY else ():
        if read.wide and read.domain is Domain.SOURCE and _straddles_lines(rows := bindings[read]):
            bindings[read] = RowKernel(_COPY, (rows,), rows.domain, 1, rows.width)
            bindings[read].origin = Origin("copy", module)
    result = replace(kernel, program=program, operands=tuple(bindings[read] for read in program.inputs))
    result.origin = kernel.origin
    return result


def _straddles_lines(rows: Expr) -> bool:
    is_odd = rows.width > 4 and rows.width % _FLOATS_A_LINE != 0
    return isinstance(rows, Columns) or (isinstance(rows, Argument) and is_odd)


def _on_rows(expr: Expr, kernel: EdgeKernel) -> Expr:
    """Part of the kernel's program, as a value of the graph around it."""
    if isinstance(expr, Input):
        return kernel.bindings[expr]
    if isinstance(expr, FeatureSum):
        return FeatureSum(_on_rows(expr.operand, kernel), kernel.heads)
    operands = []
    for operand in expr.operands:
        value = _on_rows(operand, kernel)
        width = kernel.heads * (kernel.head_width if expr.wide else 1)
        operands.append(value if isinstance(value, Const) or value.width == width else Repeat(value, width))
    return expr.with_operands(tuple(operands))
