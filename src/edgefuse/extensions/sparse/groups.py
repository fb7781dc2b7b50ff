"""Reductions of the rows of a tensor in groups, in plain torch and by torch-sparse's rules.

An empty group yields 0. The first of several tied extremes takes the gradient, and a NaN never wins.
"""

import torch
from torch import Tensor

from edgefuse.extensions.scatter import plain
from edgefuse.extensions.scatter.arguments import checked_reduction


def reduce_groups(values: Tensor, groups: Tensor, count: int, reduce: str) -> Tensor:
    """Row g of the result reduces the rows of `values` whose entry in `groups` is g."""
    reduce = checked_reduction(reduce)
    if reduce in ("min", "max"):
        return extremes(values, groups, count, reduce)[0]
    exact = values.float() if plain.is_half(values) else values
    total = exact.new_zeros(count, *values.shape[1:]).index_add(0, groups, exact)
    if reduce == "mean":
        total = plain.divided(total, plain.group_sizes(values, groups, 0, count), "trunc")
    return total.to(values.dtype)


def extremes(values: Tensor, groups: Tensor, count: int, reduce: str) -> tuple[Tensor, Tensor]:
    """The minima or maxima, and the row of `values` that each came from, or `len(values)` if from none."""
    limits = (torch.finfo if values.is_floating_point() else torch.iinfo)(values.dtype)
    no_winner = values.new_full((1, *values.shape[1:]), limits.min if reduce == "max" else limits.max)
    winners = plain.winners(values, groups, 0, count, reduce, is_infinite=False)
    out = torch.cat([values, no_winner]).gather(0, winners)
    return out.masked_fill(plain.group_sizes(values, groups, 0, count) == 0, 0), winners
