"""Pushes a choice of columns down to the leaves, which is how every view and broadcast of a lazy tensor is taken."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.ir.expressions import ZERO, Apply, Const, Domain, Expr, FeatureSum, Origin, Round, if_less, walk
from edgefuse.ir.primitives import Columns, Concat, Data, FeatureMax, Mask, MatMul, Repeat, Shuffle, concat
from edgefuse.passes.column_patterns import pattern_of

MAX_TREE_SIZE = 400  # of one edge kernel. Past that, compiling and recomputing cost more than storing
MAX_UNROLLED_PRODUCT = 4  # rows or columns of a matrix, up to which a product with it is written out
_MIN_WIDTH_FOR_STAGE = 16  # fewer columns cost little to copy
_MAX_PERMUTES = 1024  # of one shuffle, whose code is unrolled
_MIN_READS_TO_SHUFFLE_LEAVES = 64  # of each of their rows. Torch takes so much longer over a row than a stage


def take(expr: Expr, columns: np.ndarray) -> Expr:
    """The given columns of `expr`, in that order."""
    expr = expr.materialised or expr
    width = len(columns)
    pattern = pattern_of(columns)
    span = pattern.span
    if span and width == expr.width:
        return expr
    if pattern.repeats > 1:
        return Repeat(take(expr, columns[:: pattern.repeats]), width)
    match expr:
        case Data(values, domain, index):
            return Data(values[:, span] if span else _columns_of(values, columns), domain, index)
        case Mask(words, positions):
            return Mask(words, positions[columns])
        case Apply() | Round() if expr.tree_size <= MAX_TREE_SIZE:
            taken = (each if isinstance(each, Const) else take(each, columns) for each in expr.operands)
            return expr.with_operands(tuple(taken))
        case MatMul((operand,), Data(matrix)):
            return times(operand, matrix[:, span] if span else _columns_of(matrix, columns), expr.origin)
        case Concat(parts) if span:
            return _slice_of_parts(parts, span.start, span.stop)
        case Concat():
            return _take_from_parts(expr, columns)
        case Repeat(operand):
            return take(operand, columns // (expr.width // operand.width))
        case FeatureSum(operand, heads) | FeatureMax(operand, heads):
            run = operand.width // heads
            summands = (columns[:, None] * run + np.arange(run)).ravel()
            return replace(expr, operand=take(operand, summands), heads=width)
        case Columns(operand, start):
            return _slices(operand, columns + start)
        case Shuffle(operand, order) if span and pattern_of(chosen := np.array(order[span])).span:
            return take(operand, chosen)
    return _slices(expr, columns)


def take_in_stage(expr: Expr, columns: np.ndarray, rows: int) -> Expr | None:
    """As `take`, for a value with so many rows. It is None if storing the value first would cost less.

    Long runs become slices, which copy nothing. A finer shuffle, such as of every other column, is a step of its own.
    """
    expr = expr.materialised or expr
    pattern = pattern_of(columns)
    if isinstance(expr, Shuffle) and pattern.span != slice(0, expr.width):
        return take_in_stage(expr.operand, np.array(expr.columns)[columns], rows)
    if pattern.span:
        return take(expr, columns)
    if pattern.repeats > 1:
        distinct = take_in_stage(expr, columns[:: pattern.repeats], rows)
        return distinct and Repeat(distinct, len(columns))
    if pattern.is_fine:
        leaf_rows = _rows_of_leaves(expr) if _is_easy_to_take(expr) else math.inf
        shuffled = shuffle(expr, columns) if leaf_rows * _MIN_READS_TO_SHUFFLE_LEAVES > rows else None
        return shuffled or (take(expr, columns) if leaf_rows < rows else None)
    runs = _runs(columns)
    slices = {(run[0], len(run)): run for run in runs}
    taken = {key: take(expr, run) for key, run in slices.items()}
    return concat(taken[run[0], len(run)] for run in runs)


def needs_stage(expr: Expr, columns: np.ndarray, rows: int) -> bool:
    """Whether `take` would copy more rows for these columns than the value has. A stage copies none."""
    distinct = columns[:: pattern_of(columns).repeats]
    is_fine = len(distinct) >= _MIN_WIDTH_FOR_STAGE and pattern_of(distinct).is_fine
    return is_fine and _rows_of_leaves(expr) >= rows


def shuffle(expr: Expr, columns: np.ndarray) -> Shuffle | None:
    """These columns by a step of a stage, or None if its kernel would take too long to compile."""
    pattern = pattern_of(columns)
    return Shuffle(expr, pattern.columns) if pattern.permutes <= _MAX_PERMUTES else None


def _rows_of_leaves(expr: Expr) -> int:
    return sum(len(leaf.values) for each in walk(expr) if isinstance(leaf := each.materialised or each, Data))


def _is_easy_to_take(expr: Expr) -> bool:
    """Whether it has no part that `take` shuffles slowly."""
    return all(
        isinstance(node, Apply | Const | Data | MatMul | Repeat | Round)
        or (isinstance(node, Concat) and sum(not is_zero(part) for part in node.operands) == 1)
        for node in (each.materialised or each for each in walk(expr))
    )


def _runs(columns: np.ndarray) -> list[np.ndarray]:
    return np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)


def _slices(expr: Expr, columns: np.ndarray) -> Expr:
    """For a value that is computed whole, and then read in parts. Only a stage can do that."""
    return concat(Columns(expr, int(run[0]), len(run)) for run in _runs(columns))


def column(expr: Expr, index: int, width: int = 1) -> Expr:
    """One column, broadcast to `width`."""
    if expr.width == 1:  # as `take` would find, in several times as long
        scalar = expr.materialised or expr
        return scalar if width == 1 else Repeat(scalar, width)
    return take(expr, np.full(width, index))


def times(expr: Expr, matrix: Tensor, origin: Origin | None) -> Expr:
    """`expr @ matrix`: a few dot products, which fuse, or else a product that is made only if it must be."""
    if matrix.shape[1] <= MAX_UNROLLED_PRODUCT:
        return concat(FeatureSum(expr * Data(each[None].contiguous(), Domain.SHARED)) for each in matrix.t())
    product = MatMul((expr,), Data(matrix, Domain.SHARED))
    product.origin = origin
    return product


def is_zero(expr: Expr) -> bool:
    return expr is ZERO or (isinstance(expr, Repeat) and expr.operands == (ZERO,))


def sum_by_parts(one: Expr, other: Expr) -> Expr | None:
    """For two concatenations that are padded with zeros, as the gradients of slices are. It is one concatenation."""
    wholes = [each for each in (one, other) if isinstance(each, Concat) and each.operands]
    if len(wholes) < 2 or not any(map(is_zero, one.operands + other.operands)):
        return None
    ends = np.unique(np.concatenate([np.cumsum([part.width for part in each.operands]) for each in wholes]))
    runs = np.split(np.arange(one.width), ends[:-1])
    pairs = ((take(one, run), take(other, run)) for run in runs)
    return concat(
        left if is_zero(right) else right if is_zero(left) else left + right for left, right in pairs
    )


def _columns_of(matrix: Tensor, columns: np.ndarray) -> Tensor:
    """`index_select` would pass over all rows for each column, and take several times as long."""
    index = torch.from_numpy(columns).to(matrix.device, non_blocking=True)
    return matrix.gather(1, index.expand(len(matrix), -1))


def _slice_of_parts(parts: tuple[Expr, ...], start: int, stop: int) -> Expr:
    taken = []
    for part in parts:
        if start < part.width and stop > 0:
            taken.append(take(part, np.arange(max(start, 0), min(stop, part.width))))
        start -= part.width
        stop -= part.width
    return concat(taken)


def _take_from_parts(whole: Concat, columns: np.ndarray) -> Expr:
    starts = np.cumsum([0] + [part.width for part in whole.operands])
    owners = np.searchsorted(starts, columns, "right") - 1
    if (np.diff(owners) < 0).any():
        merged = overlaid(whole)
        # Slices of a value that is computed whole are a concatenation again, and would be overlaid without end.
        if not any(isinstance(each, Columns) for each in walk(merged)):
            return take(merged, columns)
    runs = np.split(np.arange(len(columns)), np.flatnonzero(np.diff(owners)) + 1)
    return concat(take(whole.operands[owners[run[0]]], columns[run] - starts[owners[run[0]]]) for run in runs)


def overlaid(whole: Concat) -> Expr:
    """A concatenation as an elementwise value: every part at full width, and a choice by the column's number."""
    columns = np.arange(whole.width)
    numbers = Data(torch.from_numpy(columns.astype(np.float32))[None], Domain.SHARED)
    first, *others = whole.operands
    result = take(first, columns % first.width)
    start = first.width
    for part in others:
        result = if_less(numbers, start, result, take(part, (columns - start) % part.width))
        start += part.width
    return result
