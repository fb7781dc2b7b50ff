"""Rules for functions that rearrange dimensions, or work along one."""

import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor.calls import Call, dimensions, rule
from edgefuse.distributed.tensor.placement import distribute, full_tensor, local_rows
from edgefuse.distributed.tensor.row_sharding import ShardContext, Sharding, joined
from edgefuse.distributed.tensor.sharded import Sharded


def _with_rows(shape: Any, axis: int, sharding: Sharding) -> tuple[int, ...]:
    return (*shape[:axis], sharding.rows, *shape[axis + 1 :])


def _concatenated(context: ShardContext, parts: list[Sharding]) -> Sharding:
    return context.once(("joined", *(part.name for part in parts)), lambda: joined(parts))


@rule("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as")
def _reshaped(call: Call) -> Tensor:
    x = call.x
    if not isinstance(x, Sharded):
        return x.reshape(call.given(1, "other").shape)
    if isinstance(call.given(1, "dtype"), torch.dtype):
        return call.row_by_row()
    shape = call.on_meta().shape
    outer = math.prod(x.shape[: x.axis])
    if call.is_in_place:
        call.refuse("changes a shape in place; assign the result of the plain form")
    for axis in (at for at in range(len(shape)) if math.prod(shape[:at]) == outer):
        count, rest = divmod(shape[axis], x.sharding.size)
        if x.sharding.merged and shape[axis] == x.sharding.merged[0].size:
            sharding = x.sharding.merged[0]
        elif count and not rest:
            sharding = x.sharding if count == 1 else x.sharding.times(count)
        else:
            continue
        out = Sharded(x.local.reshape(_with_rows(shape, axis, sharding)), sharding, axis)
        if x.origin and sharding is x.sharding and axis == 0:
            source, make = x.origin
            out.set_origin(source, lambda rows, make=make: make(rows).reshape(len(rows), *shape[1:]))  # type: ignore[misc]
        return out
    return _restacked(call, shape)


def _restacked(call: Call, shape: torch.Size) -> Tensor:
    """[count, rows, ...] as [count * rows, ...], or back."""
    x = call.x
    context = x.sharding.context
    if x.axis == 1 and shape[0] == x.shape[0] * x.shape[1]:
        sharding = _concatenated(context, [x.sharding] * len(x))
        return Sharded(x.local.reshape(sharding.rows, *shape[1:]), sharding)
    if x.axis == 0 and len(shape) > 1 and shape[0] * shape[1] == len(x):
        sharding = context.sharding_for(shape[1])
        stacked = _concatenated(context, [sharding] * shape[0])
        return Sharded(local_rows(stacked, x).reshape(_with_rows(shape, 1, sharding)), sharding, 1)
    call.refuse()


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permuted(call: Call) -> Tensor:
    x = call.x
    if call.is_in_place:
        call.refuse("changes a shape in place; assign the result of the plain form")
    marked = torch.empty([1 + (dim == x.axis) for dim in range(x.dim())], device="meta")
    return Sharded(call.run(lambda _: x.local), x.sharding, call.run(lambda _: marked).shape.index(2))


@rule("expand broadcast_to repeat tile expand_as")
def _repeated(call: Call) -> Tensor:
    x = call.x
    if not isinstance(x, Sharded):
        other = call.given(1, "other")
        return distribute(x.expand(other.shape), other.sharding, other.axis)
    shape = call.on_meta().shape
    axis = x.axis + len(shape) - x.dim()
    if shape[axis] != x.sharding.size:
        tall = torch.cat([x] * (shape[axis] // x.sharding.size), x.axis)
        tall = tall.view(*[1] * (len(shape) - x.dim()), *tall.shape)
        return tall.repeat([size // max(own, 1) for size, own in zip(shape, tall.shape, strict=True)])
    if call.stem in ("repeat", "tile"):
        return call.row_by_row()
    out = Sharded(x.local.expand(_with_rows(shape, axis, x.sharding)), x.sharding, axis)
    return out.with_static_key(x.static_key and x.static_key.derived(tuple(shape)))


@rule("cat concat concatenate stack hstack vstack")
def _joined(call: Call) -> Tensor:
    primary = call.primary()
    dim = {"hstack": int(primary.dim() > 1), "vstack": 0}.get(call.stem, call.given(1, "dim axis", 0))
    if call.stem == "stack" or (call.stem == "vstack" and primary.dim() == 1):
        return torch.cat([part.unsqueeze(dim) for part in call.x], dim)
    parts = [part for part in call.x if part.shape != (0,)]
    (dim,) = dimensions(dim, primary.dim())
    if any(isinstance(part, Sharded) and part.axis != primary.axis for part in parts):
        call.refuse()
    if dim != primary.axis:
        torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim)
        local = torch.cat([local_rows(primary.sharding, part, primary.axis) for part in parts], dim)
        return Sharded(local, primary.sharding, primary.axis)
    context = primary.sharding.context
    shardings = [p.sharding if isinstance(p, Sharded) else context.sharding_for(p.shape[dim]) for p in parts]
    local = torch.cat([local_rows(each, part, dim) for each, part in zip(shardings, parts, strict=True)], dim)
    filled = [sharding for sharding in shardings if sharding.size]
    return Sharded(local, filled[0] if len(filled) == 1 else _concatenated(context, filled), dim)


rule("column_stack")(lambda call: torch.cat([x if x.dim() > 1 else x[:, None] for x in call.x], 1))


def along(call: Call, dims: list[int]) -> Any:
    """For a function of dimensions other than the sharded one, which it may remove."""
    primary = call.primary()
    if primary.axis in dims:
        call.refuse()
    removed = sum(dim < primary.axis for dim in dims)
    return call.row_by_row(lambda out: primary.axis - removed * (out.dim() < primary.dim()))


def _along(call: Call, position: int, default: int | None) -> Any:
    """`position` and `default` are those of the argument that gives the dimension."""
    x = call.primary()
    has_varargs = call.stem == "flip" and len(call.args) > 2
    asked = call.args[1:] if has_varargs else call.given(position, "dim dims axis", default)
    dims = dimensions(asked, x.dim())
    if dims == [x.axis] and call.stem in ("chunk", "split", "split_with_sizes", "tensor_split"):
        sizes = [part.shape[x.axis] for part in call.on_meta()]
        return tuple(x.narrow(x.axis, sum(sizes[:at]), size) for at, size in enumerate(sizes))
    if dims == [x.axis] and call.stem in ("narrow", "select"):
        call.on_meta()
        start = call.given(2, "start index")
        start += x.sharding.size * (start < 0)
        rows = start if call.stem == "select" else slice(start, start + call.given(3, "length"))
        return x[(slice(None),) * x.axis + (rows,)]
    is_small = x.numel() <= 2 * x.sharding.size  # no larger than the ids that each worker holds anyway
    if x.axis in dims and is_small:
        return call.run(full_tensor)
    return along(call, dims)


rule("unbind")(lambda call: _along(call, 1, 0))
rule("chunk split split_with_sizes tensor_split")(lambda call: _along(call, 2, 0))
rule("narrow select cumsum cumprod cummax cummin logcumsumexp flip")(lambda call: _along(call, 1, None))
rule("sort argsort glu")(lambda call: _along(call, 1, -1))
rule("topk kthvalue")(lambda call: _along(call, 2, -1))
rule("roll")(lambda call: _along(call, 2, None))


@rule("repeat_interleave")
def _interleaved(call: Call) -> Tensor:
    x = call.x
    count = call.given(1, "repeats")
    dim = call.given(2, "dim")
    if not isinstance(x, Sharded) or isinstance(count, Sharded) or (dim is None and x.dim() > 1):
        return call.run(full_tensor)
    if dimensions(dim, x.dim()) != [x.axis]:
        return Sharded(x.local.repeat_interleave(count, dim), x.sharding, x.axis)
    if not isinstance(count, int):
        call.refuse()
    return Sharded(x.local.repeat_interleave(count, x.axis), x.sharding.times(count), x.axis)
