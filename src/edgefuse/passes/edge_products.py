"""Computes a Linear on a few edge features inside the kernel that reads it, so that a plan does not store its rows."""

from collections import Counter
from dataclasses import replace

from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import Columns, MatMul
from edgefuse.ir.program import EdgeKernel
from edgefuse.passes.regions import merged_origin
from edgefuse.passes.traversal import transform
from edgefuse.passes.weights import constant, weight_and_bias

_MAX_DEPTH = 6


def unroll_edge_products(root: Expr) -> Expr:
    return transform(root, _unrolled)


def _unrolled(kernel: Expr, uses: Counter[Expr]) -> Expr | None:
    if not (isinstance(kernel, EdgeKernel) and kernel.heads == 1):
        return None
    bindings = kernel.bindings
    for read, product in kernel.bindings.items():
        if not (
            read.domain is Domain.EDGE and read.wide and isinstance(product, MatMul) and uses[product] == 1
        ):
            continue
        columns = [Columns(each, at, 1) for each in product.inputs for at in range(each.width)]
        if len(columns) > _MAX_DEPTH:
            continue
        weight, bias = weight_and_bias(product)
        total: Expr = Input(f"{read.name} bias", Domain.SHARED)
        bindings[total] = constant(bias)  # type: ignore[index]
        for at, column in enumerate(columns):
            feature = Input(f"{read.name} {at}", Domain.EDGE, wide=False)
            row = Input(f"{read.name} weight {at}", Domain.SHARED)
            bindings |= {feature: column, row: constant(weight[at : at + 1])}
            total += feature * row
        program = kernel.program.with_inputs({read: total})
        unrolled = replace(kernel, program=program, operands=tuple(bindings[each] for each in program.inputs))
        unrolled.origin = merged_origin(kernel, product)
        return unrolled
    return None
