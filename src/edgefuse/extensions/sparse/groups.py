"""Reductions of the rows of a tensor in groups, in plain torch and by torch-sparse's rules.

An empty group yields 0. The first of several tied extremes takes the gradient, and a NaN never wins.
"""

import torch
from torch import Tensor

REDUCTIONS = ("sum", "mean", "min", "max")


def checked_reduction(reduce: str) -> str:
    if reduce not in REDUCTIONS and reduce != "add":
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, but is {reduce!r}")
    return "sum" if reduce == "add" else reduce


def reduce_groups(values: Tensor, groups: Tensor, count: int, reduce: str) -> Tensor:
    """Row g of the result reduces the rows of `values` whose entry in `groups` is g."""
    reduce = checked_reduction(reduce)
    if reduce in ("min", "max"):
        return extremes(values, groups, count, reduce)[0]
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    exact = values.float() if is_half else values
    total = exact.new_zeros(count, *values.shape[1:]).index_add(0, groups, exact)
    if reduce == "mean":
        sizes = _as_column(_sizes(groups, count).clamp(min=1), total)
        is_whole = not (total.is_floating_point() or total.is_complex())
        total = total.div(sizes, rounding_mode="trunc" if is_whole else None)
    return total.to(values.dtype)


def extremes(values: Tensor, groups: Tensor, count: int, reduce: str) -> tuple[Tensor, Tensor]:
    """The minima or maxima, and the row of `values` that each came from, or `len(values)` if from none."""
    limits = (torch.finfo if values.is_floating_point() else torch.iinfo)(values.dtype)
    start, beats = (limits.min, torch.gt) if reduce == "max" else (limits.max, torch.lt)
    shape = (count, *values.shape[1:])
    no_winner = len(values)
    index = _as_column(groups, values).expand_as(values)
    plain = values.detach()
    may_win = beats(plain, start)
    best = plain.new_full(shape, start).scatter_reduce(0, index, plain.where(may_win, start), f"a{reduce}")
    rows = _as_column(torch.arange(no_winner, device=groups.device), values)
    candidates = rows.where(may_win & (plain == best.index_select(0, groups)), no_winner)
    winners = groups.new_full(shape, no_winner).scatter_reduce(0, index, candidates, "amin")
    out = torch.cat([values, values.new_full((1, *shape[1:]), start)]).gather(0, winners)
    return out.masked_fill(_as_column(_sizes(groups, count) == 0, out), 0), winners


def _sizes(groups: Tensor, count: int) -> Tensor:
    return groups.new_zeros(count).index_add(0, groups, torch.ones_like(groups))


def _as_column(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(len(vector), *[1] * (like.dim() - 1))
