"""Passes on the constant weights of a plan's products. They change rounding, so each follows a fixed rule."""

from collections import Counter
from dataclasses import replace

import numpy as np

from edgefuse.ir.expressions import Apply, Const, Expr, Rows, walk
from edgefuse.ir.primitives import Columns, Concat, Data, MatMul, Repeat
from edgefuse.passes.regions import merged_origin
from edgefuse.passes.traversal import transform


def constant(matrix: np.ndarray) -> Data:
    """A float32 copy, as a value of a plan."""
    return Data(np.array(matrix, np.float32, order="C"), Rows(len(matrix)))


def constant_values(expr: Expr | None) -> np.ndarray | None:
    """The [rows, width] elements of a value that only rearranges constants."""
    match expr:
        case Const(number):
            return np.full((1, 1), number, np.float32)
        case Data(values):
            return values
        case Columns(operand, start, width) if (whole := constant_values(operand)) is not None:
            return whole[:, start : start + width]
        case Repeat(operand, width) if (whole := constant_values(operand)) is not None:
            return whole.repeat(width // operand.width, 1)
        case Concat(operands):
            parts = [part for part in map(constant_values, operands) if part is not None]
            return np.hstack(parts) if len(parts) == len(operands) else None
    return None


def weight_and_bias(product: MatMul) -> tuple[np.ndarray, np.ndarray]:
    """[depth, width] and [1, width]."""
    weight = constant_values(product.weight)
    bias = constant_values(product.bias)
    assert weight is not None
    return weight, np.zeros((1, product.width), np.float32) if bias is None else bias


def fold_into_weights(root: Expr) -> Expr:
    """Folds a bias, a scale for each feature, or a second product into the product before it."""
    return transform(root, _folded)


def _folded(expr: Expr, uses: Counter[Expr]) -> Expr | None:
    def is_foldable(product: MatMul) -> bool:
        return uses[product] == 1 and product.domain == expr.domain

    if not (isinstance(expr, Apply) and expr.op in ("add", "mul")):
        return None
    for product, other in (expr.operands, expr.operands[::-1]):
        if not (isinstance(product, MatMul) and is_foldable(product)):
            continue
        if isinstance(other, MatMul):
            folded = _sum_of_products(product, other) if expr.op == "add" and is_foldable(other) else None
        else:
            folded = _with_row(product, expr.op, constant_values(other))
        if folded is not None:
            folded.origin = merged_origin(product, other, expr)
            return folded
    return None


def _sum_of_products(first: MatMul, second: MatMul) -> MatMul | None:
    if first.density < 1 or second.density < 1:
        return None
    weights, biases = zip(weight_and_bias(first), weight_and_bias(second), strict=True)
    return MatMul(first.inputs + second.inputs, constant(np.vstack(weights)), constant(biases[0] + biases[1]))


def _with_row(product: MatMul, op: str, row: np.ndarray | None) -> MatMul | None:
    if row is None or len(row) != 1:
        return None
    weight, bias = weight_and_bias(product)
    with np.errstate(all="ignore"):
        weight, bias = (weight * row, bias * row) if op == "mul" else (weight, bias + row)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return None
    return replace(product, weight=constant(weight), bias=constant(bias))


def merge_sparse_products(root: Expr) -> Expr:
    """Makes the products that skip the zeros of a plan's argument one product, so that it is scanned once."""
    siblings = [
        expr for expr in walk(root) if isinstance(expr, MatMul) and expr.density < 1 and expr is not root
    ]
    if len(siblings) < 2:
        return root
    weights, biases = zip(*map(weight_and_bias, siblings), strict=True)
    merged = replace(siblings[0], weight=constant(np.hstack(weights)), bias=constant(np.hstack(biases)))
    merged.origin = siblings[0].origin
    parts: dict[Expr, Expr] = {}
    start = 0
    for product in siblings:
        parts[product] = Columns(merged, start, product.width)
        start += product.width
    return transform(root, lambda expr, uses: parts.get(expr))
