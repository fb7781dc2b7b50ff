"""Cuts a graph into kernels. Every executor runs the result, in which no elementwise op stands alone."""

import functools
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace

from edgefuse.ir.derivatives import needs_total
from edgefuse.ir.expressions import Apply, Expr, FeatureSum, Input, Round, Rows, Total, rewrite, walk
from edgefuse.ir.primitives import Gather, Reduce, Repeat
from edgefuse.ir.program import EdgeKernel, Fused, RowKernel, interned
from edgefuse.passes.regions import Region, merged_origin
from edgefuse.passes.traversal import transform

_MAX_TREE_SIZE = 120
_MAX_EPILOGUE_TREE_SIZE = 30
_ELEMENTWISE = (Apply, Round, FeatureSum)


def fuse(root: Expr, differentiated: Set[Expr] = frozenset()) -> Expr:
    """`differentiated` holds the inputs whose gradients will be wanted."""
    return transform(_cut(root), functools.partial(_into_epilogue, differentiated))


def _cut(root: Expr) -> Expr:
    order = walk(root)
    stored = _stored(order)
    regions: dict[Expr, tuple[Region, Fused]] = {}
    needed = {root}
    for expr in reversed(order):
        if expr in needed and isinstance(expr, (*_ELEMENTWISE, Gather, Reduce)):
            region = Region(expr, stored)
            regions[expr] = region, region.kernel()
            needed.update(regions[expr][1].operands)
        elif expr in needed:
            needed.update(expr.operands)

    results: dict[Expr, Expr] = {}
    for expr in filter(needed.__contains__, order):
        step = expr
        if expr in regions:
            region, step = regions[expr]
            step.origin = region.origin()
        step = step.with_operands(tuple(results[operand] for operand in step.operands))
        results[expr] = step if step.width == expr.width else _repeated(step, expr.width)
    return results[root]


def _repeated(scalars: Expr, width: int) -> Expr:
    repeated = Repeat(scalars, width)
    repeated.origin = scalars.origin
    return repeated


def _stored(order: list[Expr]) -> set[Expr]:
    """The elementwise values of a plan that get a kernel of their own, where they could be computed at each use.

    Those are the ones that several kernels use, or that would make an expression too large. A value on edges is
    always computed again, since storing it is what fusion is there to avoid.
    """
    stored: set[Expr] = set()
    kernels: defaultdict[Expr, set[Expr]] = defaultdict(set)  # the roots of those that use each value
    for expr in reversed(order):
        users = kernels[expr]
        if isinstance(expr, _ELEMENTWISE) and not _can_join(expr, users):
            stored.add(expr)
        is_inside = users and expr not in stored and isinstance(expr, (*_ELEMENTWISE, Repeat))
        for operand in expr.operands:
            kernels[operand] |= users if is_inside else {expr}

    sizes: dict[Expr, int] = {}

    def size(expr: Expr) -> int:
        return 1 + sum(1 if operand in stored else sizes[operand] for operand in expr.operands)

    for expr in order:
        is_computed = isinstance(expr, (*_ELEMENTWISE, Repeat))
        if is_computed and isinstance(expr.domain, Rows) and size(expr) > _MAX_TREE_SIZE:
            stored.update(
                operand.operand if isinstance(operand, Repeat) else operand for operand in expr.operands
            )
        sizes[expr] = size(expr) if is_computed else 1
    return stored


def _can_join(expr: Expr, kernels: set[Expr]) -> bool:
    if not isinstance(expr.domain, Rows):
        return True
    return len(kernels) == 1 and all(isinstance(k, _ELEMENTWISE) and k.domain == expr.domain for k in kernels)


def _into_epilogue(differentiated: Set[Expr], expr: Expr, uses: Counter[Expr]) -> Expr | None:
    """Moves elementwise work on a sum into the sum's kernel, where the total is still in registers."""
    if not isinstance(expr, RowKernel) or expr.program.sums_features:
        return None
    for read, producer in expr.bindings.items():
        if isinstance(producer, EdgeKernel) and uses[producer] == 1 and read.wide and _fits(producer, expr):
            merged = _merged(producer, expr, read)
            if merged is not None and not _backward_needs_total(merged, differentiated):
                return merged
    return None


def _fits(producer: EdgeKernel, rows: RowKernel) -> bool:
    is_alike = (producer.domain, producer.heads, producer.head_width) == (
        rows.domain,
        rows.heads,
        rows.head_width,
    )
    return is_alike and producer.program.is_plain_sum and producer.program.wide


def _merged(producer: EdgeKernel, rows: RowKernel, total: Input) -> EdgeKernel | None:
    program = producer.program
    bindings = producer.bindings
    changes: dict[Expr, Expr] = {total: program.epilogue or Total()}
    for read, operand in rows.bindings.items():
        if read is not total:
            renamed = read
            while (
                any(each.name == renamed.name for each in bindings) and bindings.get(renamed) is not operand
            ):
                renamed = replace(renamed, name=f"{renamed.name}'")
            changes[read] = renamed
            bindings[renamed] = operand
    epilogue = rewrite(rows.program.message, changes.get)
    if epilogue.tree_size > _MAX_EPILOGUE_TREE_SIZE:
        return None
    program = interned(program.name, program.message, program.domain, "sum", epilogue)
    merged = replace(producer, program=program, operands=tuple(bindings[read] for read in program.inputs))
    merged.origin = merged_origin(producer, rows)
    return merged


def _backward_needs_total(kernel: EdgeKernel, differentiated: Set[Expr]) -> bool:
    if not differentiated:
        return False
    wanted = (
        read for read, operand in kernel.bindings.items() if not differentiated.isdisjoint(walk(operand))
    )
    return needs_total(kernel.program, tuple(wanted))
