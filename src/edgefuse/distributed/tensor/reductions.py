"""Rules for reductions. One over the rows gives the whole graph's value, on every worker."""

import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor.calls import Call, dimensions, rule
from edgefuse.distributed.tensor.exchange import all_reduce
from edgefuse.distributed.tensor.placement import full_tensor
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.frontend.lazy.entry import to_plain


def _reduction_arguments(call: Call, position: int = 1) -> tuple[Sharded, list[int], bool]:
    """The operand, the dimensions, and whether they are kept."""
    dim = call.given(position, "dim axis")
    dims = dimensions(None if isinstance(dim, bool) else dim, call.x.dim())
    return call.x, dims, bool(call.given(position + 1, "keepdim keepdims", False))


def _exact(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@rule("sum nansum mean any all count_nonzero")
def _summed(call: Call) -> Tensor:
    x, dims, keep = _reduction_arguments(call)
    if x.axis not in dims:
        return along(call, dims)
    dtype = call.on_meta().dtype if call.stem != "count_nonzero" else torch.int64
    terms = x.local if call.stem in ("sum", "nansum", "mean") else (x.local != 0) ^ (call.stem == "all")
    terms = terms.to(call.kwargs["dtype"]) if call.kwargs.get("dtype") else terms
    add_up = torch.nansum if call.stem == "nansum" else torch.sum
    name = (
        f"{call.stem} {dims} {keep} {terms.dtype}"  # layers ask at every step whether their input is finite
    )
    out = x.fact(name, lambda: all_reduce(x.sharding.comm, add_up(_exact(terms), dims, keep))).clone()
    if call.stem == "mean":
        out = out / math.prod(x.shape[dim] for dim in dims)
    return ((out > 0) ^ (call.stem == "all") if call.stem in ("any", "all") else out).to(dtype)


@rule("nanmean")
def _mean_of_numbers(call: Call) -> Tensor:
    x, dims, keep = _reduction_arguments(call)
    return x.nansum(dims, keep) / (~x.isnan()).sum(dims, keep)


@rule("aminmax")
def _range(call: Call) -> Any:
    x, dims, keep = _reduction_arguments(call)
    return torch.return_types.aminmax((x.amin(dims, keep), x.amax(dims, keep)))


def _extreme(x: Sharded, dims: list[int], name: str) -> Tensor:
    """With its dimensions kept, and no gradient."""
    rows = to_plain(x.local).detach()
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    own = getattr(rows, name)(dims, keepdim=True) if x.sharding.rows else rows.new_empty(0)
    parts = x.sharding.comm.all_gather(own, "sums")
    return getattr(torch.stack([part.view(shape) for part in parts if len(part)]), name)(0)


def _with_gradient(x: Sharded, best: Tensor, winners: Tensor, dims: list[int]) -> Tensor:
    """Gives `best` a gradient, which the elements that equal it share."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return best
    shared = torch.where(winners, x, 0).sum(dims, keepdim=True) / winners.sum(dims, keepdim=True)
    return best + (shared - shared.detach()).nan_to_num(0.0)


@rule("amax amin max min argmax argmin")
def _largest(call: Call) -> Any:
    if isinstance(call.given(1, "other"), Tensor):
        return call.row_by_row()
    x, dims, keep = _reduction_arguments(call)
    if x.axis not in dims:
        return along(call, dims)
    best = _extreme(x, dims, f"a{call.stem[-3:]}")
    is_along = call.given(1, "dim axis") is not None
    if call.stem in ("amax", "amin") or (call.stem in ("max", "min") and not is_along):
        best = _with_gradient(x, best, x == best, dims) if x.requires_grad else best
        return best if keep else best.squeeze(dims)
    if len(dims) > 1:
        return call.function(x.flatten())
    across = [-1 if dim == x.axis else 1 for dim in range(x.dim())]
    positions = Sharded(x.sharding.positions().to(x.device), x.sharding).view(across)
    first = torch.where((x == best) | (x != x), positions, x.sharding.size).amin(dims, keepdim=True)
    best = _with_gradient(x, best, positions == first, dims)
    best, first = (best, first) if keep else (best.squeeze(dims), first.squeeze(dims))
    return first if call.stem.startswith("arg") else getattr(torch.return_types, call.stem)((best, first))


@rule("var std var_mean std_mean")
def _variance(call: Call) -> Any:
    x, dims, _ = _reduction_arguments(call)
    if x.axis not in dims:
        return along(call, dims)
    dim = call.given(1, "dim axis")
    correction = dim if isinstance(dim, bool) else call.given(2, "unbiased correction", 1)
    keep = call.given(3, "keepdim", False)
    mean = _exact(x).mean(dims, keepdim=True)
    freedom = max(math.prod(x.shape[dim] for dim in dims) - (1 if correction is None else correction), 0)
    deviations = _exact(x) - mean
    if call.stem.startswith("std"):  # whose gradient at 0 is 0, as a norm's is
        out = torch.linalg.vector_norm(deviations, 2, dims, keep) / math.sqrt(freedom)
    else:
        out = deviations.square().sum(dims, keepdim=keep) / freedom
    return (out.to(x.dtype), mean.view(out.shape).to(x.dtype)) if "mean" in call.stem else out.to(x.dtype)


@rule("norm linalg_norm linalg_vector_norm")
def _norm(call: Call) -> Tensor:
    x, dims, keep = _reduction_arguments(call, 2)
    if x.axis not in dims:
        return along(call, dims)
    order = call.given(1, "p ord")
    if order == "nuc" or (call.stem == "linalg_norm" and len(dims) == 2 and order not in (None, "fro")):
        call.refuse()
    order = 2 if order in (None, "fro") else order
    if not 0 < order < math.inf:
        name = "amax" if order > 0 else "amin" if order else "sum"
        return getattr(x.abs() if order else (x != 0).to(x.dtype), name)(dims, keep)
    powers = _exact(x).abs().pow(order).sum(dims, keep)
    return torch.where(powers == 0, 0, torch.where(powers == 0, 1, powers).pow(1 / order)).to(x.dtype)


@rule("normalize")
def _normalised(call: Call) -> Tensor:
    x = call.x
    dims = call.dims(2, default=1)
    if x.axis not in dims:
        return along(call, dims)
    return x / x.norm(call.given(1, "p", 2.0), dims, keepdim=True).clamp_min(call.given(3, "eps", 1e-12))


@rule("logsumexp softmax log_softmax")
def _exponential(call: Call) -> Tensor:
    x = call.x
    dim = call.given(1, "dim axis")
    dims = dimensions(int(x.dim() not in (1, 3)) if dim is None else dim, x.dim())
    if x.axis not in dims:
        return along(call, dims)
    x = x.to(call.kwargs.get("dtype") or x.dtype)
    peak = _extreme(x, dims, "amax").nan_to_num(0.0, 0.0, 0.0)
    shifted = x - peak
    mass = shifted.exp().sum(dims, keepdim=True)
    if call.stem == "logsumexp":
        return mass.log() + peak if call.given(2, "keepdim", False) else (mass.log() + peak).squeeze(dims)
    return shifted.exp() / mass if call.stem == "softmax" else shifted - mass.log()


@rule("prod median nanmedian mode")
def _of_each_row(call: Call) -> Any:
    x, dims, _ = _reduction_arguments(call)
    return call.run(full_tensor) if x.dim() == 1 else along(call, dims)


@rule("equal allclose")
def _compared(call: Call) -> bool:
    other = call.given(1, "other")
    if call.stem == "equal":
        return call.x.shape == other.shape and bool((call.x == other).all())
    return bool(torch.isclose(*call.args, **call.kwargs).all())


@rule("bincount unique unique_consecutive quantile histc")
def _counted(call: Call) -> Any:
    """Metrics use these, on a number or two for each row."""
    if any(tensor.numel() > 2 * max(tensor.shape, default=1) for tensor in call.tensors()):
        call.refuse()
    return call.run(full_tensor)
