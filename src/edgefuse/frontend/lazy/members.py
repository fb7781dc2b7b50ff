"""Reductions over the members of groups, such as a node's fixed number of neighbours: `sum`, `max`, `softmax` and kin.

Torch's backward of each makes a real tensor with a row for each member. These rules, which `decompositions.py` lists,
run above autograd, and give a lazy gradient. Each returns None where torch should run the call.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import batches, cells, deferral, ends, groups, linear, pieces, winners
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.groups import Grouping
from edgefuse.frontend.lazy.operands import across
from edgefuse.frontend.lazy.ops import miniature
from edgefuse.frontend.lazy.tensor import (
    Lazy,
    awaits_stage,
    expr_of,
    from_expr,
    is_permuted,
)
from edgefuse.ir.expressions import Domain, if_equal
from edgefuse.ir.primitives import Data
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import has_finite_sum

Call = Callable[..., Tensor]  # calls a function of torch's on these arguments, as if the program had


def _row_dims(x: Any) -> int:
    """How many dimensions the rows of a lazy float32 tensor span, if they lie in order and have features; or 0."""
    if not (awaits_stage(x) and x.dtype == torch.float32 and x.numel()):
        return 0
    cell = x.cell
    dims = batches.leading_dims(x, cell.row_set.count)
    if not 1 < dims < x.dim() or is_permuted(x) or internals.current_autograd_node() is not None:
        return 0
    if cell.is_stored() and not deferral.is_large(cell.row_set.count, cell.width):
        return 0
    steps = [cell.width * x.shape[dim + 1 : dims].numel() for dim in range(dims)]
    return dims if all(x.stride(dim) == steps[dim] or x.shape[dim] == 1 for dim in range(dims)) else 0


def _grouping(x: Any, dim: Any, keepdim: Any = False) -> Grouping | None:
    if type(dim) is not int or type(keepdim) is not bool:
        return None
    dims = _row_dims(x)
    if not (dims and -x.dim() <= dim < x.dim()):
        return None
    grouping = Grouping.over(x.shape[:dims], [dim % x.dim()])
    fits = groups.can_group(x.cell.row_set, x, grouping) and grouping.members <= groups.MAX_SUMMED_MEMBERS
    return grouping if fits else None


def _rows(x: Tensor, grouping: Grouping) -> Tensor:
    return x.flatten(0, len(grouping.rows) - 1)


def _shaped(out: Tensor, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    dim %= x.dim()
    return internals.unsafe_view(out, (*x.shape[:dim], *[1] * keepdim, *x.shape[dim + 1 :]))


def reduce(how: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Tensor | None:
    """`how` is "sum", "mean", "max" or "min". Ties share the gradient, as in `amax`."""
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if (grouping := _grouping(input, dim, keepdim)) is None:
        return None
    if how in ("sum", "mean") and grouping.members == 2 and pieces.is_gather(input):
        total = _of_both(call, torch.add, input, dim, keepdim)
        return total / 2 if how == "mean" else total
    index = groups.group_of_each(grouping)
    scatter = "sum" if how == "mean" else how
    out = ends.reduce(input.cell.row_set, _rows(input, grouping), index, grouping.groups, scatter)
    return _shaped(out / grouping.members if how == "mean" else out, input, dim, keepdim)


def _of_both(call: Call, function: Any, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return call(function, *(x.split(1, dim) if keepdim else x.unbind(dim)))


def product(call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Tensor | None:
    """Of two gathered rows, such as both ends of an edge. Torch's gradient divides by them, so they must be finite."""
    grouping = _grouping(input, dim, keepdim) if pieces.is_gather(input) else None
    if not (grouping and grouping.members == 2 and linear.is_finite_table(input.cell.expr.values)):
        return None
    return _of_both(call, torch.mul, input, dim, keepdim)


def extreme(how: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Any:
    """`max` or `min` with its indices. The first of several ties wins, and gets the whole gradient."""
    if (grouping := _grouping(input, dim, keepdim)) is None or input.cell.width <= NARROW:
        return None
    row_set = input.cell.row_set
    rows = _rows(input, grouping)
    places = np.arange(grouping.members, dtype=np.float32).reshape(
        np.floor_divide(grouping.rows, grouping.shape)
    )
    place = torch.from_numpy(np.broadcast_to(places, grouping.rows).flatten()).view(-1, 1)
    index = groups.group_of_each(grouping)
    with cells.lock:
        row_set.is_staged = True
        best, first = winners.find_first(row_set, expr_of(row_set, rows), index, grouping.groups, how, place)
        if not has_finite_sum(best) and best.isnan().any():
            return None
        chosen = Data(first, Domain.SOURCE, index)
        won = if_equal(across(Data(place, Domain.EDGE), chosen), chosen, 1, 0)
        record = from_expr(row_set, won, rows.shape[1:], torch.bool)
    values = _Pick.apply(rows, record, best, row_set, grouping)
    both = (_shaped(each, input, dim, keepdim) for each in (values, first.long().contiguous()))
    return getattr(torch.return_types, how)(tuple(both))


@on_graph
@none_for_none
class _Pick(torch.autograd.Function):
    """Gives `best`, which are the elements of `rows` that `won` marks."""

    @staticmethod
    def forward(ctx: Any, rows: Lazy, won: Lazy, best: Tensor, row_set: RowSet, grouping: Grouping) -> Tensor:
        ctx.save_for_backward(won)
        ctx.row_set = row_set
        ctx.index = groups.group_of_each(grouping)
        if row_set.caller is not None:
            row_set.caller.fused_reductions += 1
        return best.unflatten(1, rows.shape[1:]).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (won,) = ctx.saved_tensors
        return torch.where(won, ends.gather(ctx.row_set, gradient, ctx.index), 0), *[None] * 4


def are_wide_members(input: Any, dim: Any) -> bool:
    """Whether `dim` runs over the members of groups, each of which is a wide row."""
    return _grouping(input, dim) is not None and input.cell.width > NARROW


def weighted_sum(call: Call, input: Any, other: Any) -> Tensor | None:
    """`matmul` of a row of weights for each group with its members."""
    if not (_grouping(other, -2) and isinstance(input, Tensor) and input.dtype == torch.float32):
        return None
    if input.shape != (*other.shape[:-2], 1, other.shape[-2]) or is_permuted(input):
        return None
    return call(torch.sum, call(torch.mul, other, input.mT), -2, True)


def einsum(call: Call, equation: str, *operands: Any) -> Tensor | None:
    """A product of two tensors that is summed over one dimension, where one is lazy and has all the letters."""
    inputs, _, output = equation.partition("->")
    terms = inputs.split(",")
    if not (len(terms) == len(operands) == 2 and "".join([*terms, output]).isalpha() and output):
        return None
    for (letters, x), (others, factor) in itertools.permutations(zip(terms, operands, strict=True)):
        if not (_row_dims(x) and isinstance(factor, Tensor) and factor.dtype == torch.float32):
            continue
        sizes = dict(zip(letters, x.shape, strict=False))
        summed = [at for at, letter in enumerate(letters) if letter not in output]
        is_plain = len(sizes) == len(letters) == x.dim() and len(summed) == 1
        if not (is_plain and _in_order(output, letters) and _in_order(others, letters)):
            continue
        if factor.shape != tuple(sizes[letter] for letter in others) or is_permuted(factor):
            continue
        if not is_permuted(torch.einsum(equation, *map(miniature, operands))):  # dropout draws in that order
            spread = factor[tuple(slice(None) if letter in others else None for letter in letters)]
            return call(torch.sum, call(torch.mul, x, spread), summed[0])
    return None


def _in_order(some: str, letters: str) -> bool:
    return some == "".join(letter for letter in letters if letter in some)
