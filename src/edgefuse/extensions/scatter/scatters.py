"""`scatter` and its variants: out[..., index[..., i, ...], ...] reduces src[..., i, ...] along `dim`.

The result has `dim_size` groups, or by default as many as the index needs. If `out` is given, its values take part in
the reduction, and it is written and returned. Half precision is accumulated in float32.
"""

import torch
from torch import Tensor

from edgefuse.extensions.scatter import dispatch, plain
from edgefuse.extensions.scatter.arguments import broadcast, check_out, checked_groups


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """As `zeros.scatter_add(dim, index, src)`, with the index broadcast. An empty group gives 0."""
    index, dim, size = checked_groups(src, index, dim, out, dim_size)
    if out is None:
        return dispatch.total(src, index, dim, size)
    if size > src.size(dim) and not plain.is_half(src):  # most rows of `out` need no visit
        return out.scatter_add_(dim, broadcast(index, src, dim), src)
    totals = dispatch.total(src, index, dim, size)
    check_out(out, totals)
    return out.add_(totals)


def scatter_add(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Another name for `scatter_sum`."""
    return scatter_sum(src, index, dim, out, dim_size)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """An empty group gives 1, but 0 if all of `src` is empty. A factor of zero gets no gradient, nor does `out`."""
    index, dim, size = checked_groups(src, index, dim, out, dim_size)
    products = dispatch.product(src, index, dim, size)
    if out is None:
        return products if src.numel() > 0 else products * 0
    check_out(out, products)
    return out.copy_(out.detach().clone() * products)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum, including `out`, divided by the group's size. An empty group gives 0, and integers round down."""
    return mean(src, index, dim, out, dim_size, "floor")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """As `scatter_max`, for minima."""
    return extreme(src, index, dim, out, dim_size, "min", True)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maxima and their positions. The first of a tie wins, and gets all the gradient.

    NaN and -inf never win. A group without a winner gives 0, or keeps its value in `out`, at position `src.size(dim)`.
    """
    return extreme(src, index, dim, out, dim_size, "max", True)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`reduce` is "sum" (or "add"), "mul", "mean", "min" or "max"."""
    if reduce == "sum" or reduce == "add":
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mean":
        return mean(src, index, dim, out, dim_size, "floor")
    if reduce == "min" or reduce == "max":
        return extreme(src, index, dim, out, dim_size, reduce, False)[0]
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    raise ValueError(f"reduce is '{reduce}', but must be 'sum', 'add', 'mul', 'mean', 'min' or 'max'")


def mean(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, rounding: str
) -> Tensor:
    index, dim, size = checked_groups(src, index, dim, out, dim_size)
    if out is None:
        return dispatch.mean(src, index, dim, size, rounding)
    totals = scatter_sum(src, index, dim, out)
    return out.copy_(plain.divided(totals, plain.group_sizes(src, index, dim, size), rounding))


def extreme(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    has_winners: bool,
) -> tuple[Tensor, Tensor]:
    index, dim, size = checked_groups(src, index, dim, out, dim_size)
    if out is None:
        return dispatch.extreme(src, index, dim, size, reduce, has_winners)
    values, winners = dispatch.extreme(src, index, dim, size, reduce, True, True)
    check_out(out, values)
    before = out.detach()
    length = src.size(dim)
    wins = (winners < length) & (values > before if reduce == "max" else values < before)
    return out.copy_(torch.where(wins, values, before)), winners.masked_fill(~wins, length)
