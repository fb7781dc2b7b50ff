"""Functions made of several scatters. Groups are those of `scatter`."""

import torch
from torch import Tensor

from edgefuse.extensions.scatter import dispatch, plain, scatters
from edgefuse.extensions.scatter.arguments import check_out, checked_groups, resized


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """exp(src) divided by its group's sum, in the shape of `src`."""
    index, dim, size = checked_groups(_floats(src, "scatter_softmax"), index, dim, None, dim_size)
    maxima = dispatch.extreme(src.detach(), index, dim, size, "max", False)[0]
    weights = (src - dispatch.gather(maxima, index, dim, src)).exp()
    return weights / dispatch.gather(dispatch.total(weights, index, dim, size), index, dim, src)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`. `eps` is added to each sum, after the group's maximum is taken out."""
    index, dim, size = checked_groups(_floats(src, "scatter_log_softmax"), index, dim, None, dim_size)
    maxima = dispatch.extreme(src, index, dim, size, "max", False)[0]
    shifted = src - dispatch.gather(maxima, index, dim, src)
    totals = dispatch.total(shifted.exp(), index, dim, size)
    return shifted - dispatch.gather((totals + eps).log(), index, dim, src)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """log(sum(exp(src))), with `out` as one more term. NaN terms are left out, and an empty group gives 0."""
    index, dim, size = checked_groups(_floats(src, "scatter_logsumexp"), index, dim, out, dim_size)
    lowest = -float("inf")
    maxima = scatters.scatter_max(src, index, dim, src.new_full(resized(src, dim, size), lowest))[0]
    shifted = src - dispatch.gather(maxima, index, dim, src)
    totals = dispatch.total(shifted.masked_fill(shifted.isnan(), lowest).exp(), index, dim, size)
    if out is not None:
        check_out(out, totals)
        totals = totals + (out - maxima).exp()
    result = torch.nan_to_num((totals + eps).log() + maxima, neginf=0.0)
    return result if out is None else out.copy_(result)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """sqrt(sum((src - mean) ** 2) / (n + 1e-6)), where n is the group's size, less one if `unbiased`, and at least 1.

    The squares are added to `out`, and the result is a new tensor.
    """
    index, dim, size = checked_groups(src, index, dim, out, dim_size)
    counts = plain.group_sizes(src, index, dim, size)
    if src.is_floating_point():
        means = dispatch.mean(src, index, dim, size, "floor")
    else:
        means = dispatch.total(src, index, dim, size) / counts.clamp(min=1)
    deviations = src - dispatch.gather(means, index, dim, src)
    squares = scatters.scatter_sum(deviations * deviations, index, dim, out, size)
    dtype = torch.float32 if plain.is_half(squares) else squares.dtype
    divisors = (counts - int(unbiased)).clamp(min=1).to(dtype)
    return (squares / (divisors + 1e-6)).sqrt().to(squares.dtype)


def _floats(src: Tensor, name: str) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"{name} needs floating point values, but src holds {src.dtype}")
    return src
