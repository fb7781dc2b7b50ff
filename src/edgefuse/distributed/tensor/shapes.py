"""Rules for functions that rearrange dimensions, or work along one."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor.calls import RULES, Call, dimensions, rule
from edgefuse.distributed.tensor.placing import rows_on, spread, whole
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import Space, joined


def _with_rows(shape: Any, axis: int, space: Space) -> tuple[int, ...]:
    return (*shape[:axis], space.rows, *shape[axis + 1 :])


def _other(call: Call) -> Tensor:
    return call.given(1, "other")


@rule("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as")
def _reshaped(call: Call) -> Tensor:
    x = call.x
    if not isinstance(x, Sharded):
        return x.reshape(_other(call).shape)
    if isinstance(call.given(1, "dtype"), torch.dtype):
        return call.row_by_row()
    shape, outer = call.on_meta().shape, math.prod(x.shape[: x.axis])
    if call.is_in_place:
        call.refuse("changes a shape in place; assign the result of the plain form")
    for axis in (at for at in range(len(shape)) if math.prod(shape[:at]) == outer):
        count, rest = divmod(shape[axis], x.space.size)
        if x.space.merged and shape[axis] == x.space.merged[0].size:
            space = x.space.merged[0]
        elif count and not rest:
            space = x.space if count == 1 else x.space.times(count)
        else:
            continue
        out = Sharded(x.local.reshape(_with_rows(shape, axis, space)), space, axis)
        if x.origin and space is x.space and axis == 0:
            source, make = x.origin
            out.made_from(source, lambda rows, make=make: make(rows).reshape(len(rows), *shape[1:]))  # type: ignore[misc]
        return out
    return _restacked(call, shape)


def _restacked(call: Call, shape: torch.Size) -> Tensor:
    """[count, rows, ...] as [count * rows, ...], or back."""
    x = call.x
    if x.axis == 1 and shape[0] == x.shape[0] * x.shape[1]:
        space = x.space.world.once(("joined", *[x.space.name] * len(x)), lambda: joined([x.space] * len(x)))
        return Sharded(x.local.reshape(space.rows, *shape[1:]), space)
    if x.axis == 0 and len(shape) > 1 and shape[0] * shape[1] == len(x):
        space = x.space.world.space_for(shape[1])
        stacked = x.space.world.once(("joined", *[space.name] * shape[0]), lambda: joined([space] * shape[0]))
        return Sharded(rows_on(stacked, x).reshape(_with_rows(shape, 1, space)), space, 1)
    call.refuse()


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permuted(call: Call) -> Tensor:
    x = call.x
    if call.is_in_place:
        call.refuse("changes a shape in place; assign the result of the plain form")
    marked = torch.empty([1 + (dim == x.axis) for dim in range(x.dim())], device="meta")
    return Sharded(call.run(lambda _: x.local), x.space, call.run(lambda _: marked).shape.index(2))


@rule("expand broadcast_to repeat tile expand_as")
def _repeated(call: Call) -> Tensor:
    x = call.x
    if not isinstance(x, Sharded):
        return spread(x.expand(_other(call).shape), _other(call).space, _other(call).axis)  # type: ignore[attr-defined]
    shape = call.on_meta().shape
    axis = x.axis + len(shape) - x.dim()
    if shape[axis] != x.space.size:
        tall = torch.cat([x] * (shape[axis] // x.space.size), x.axis)
        tall = tall.view(*[1] * (len(shape) - x.dim()), *tall.shape)
        return tall.repeat([size // max(own, 1) for size, own in zip(shape, tall.shape, strict=True)])
    if call.stem in ("repeat", "tile"):
        return call.row_by_row()
    out = Sharded(x.local.expand(_with_rows(shape, axis, x.space)), x.space, axis)
    return out.named(x.token and f"{x.token}{tuple(shape)}")


@rule("cat concat concatenate stack hstack vstack")
def _joined(call: Call) -> Tensor:
    parts, lead = list(call.x), call.lead()
    dim = {"hstack": int(lead.dim() > 1), "vstack": 0}.get(call.stem, call.given(1, "dim axis", 0))
    if call.stem == "stack" or (call.stem == "vstack" and lead.dim() == 1):
        return torch.cat([part.unsqueeze(dim) for part in parts], dim)
    parts = [part for part in parts if part.shape != (0,)]
    (dim,) = dimensions(dim, lead.dim())
    if any(isinstance(part, Sharded) and part.axis != lead.axis for part in parts):
        call.refuse()
    if dim != lead.axis:
        torch.cat([torch.empty(part.shape, device="meta") for part in parts], dim)
        return Sharded(
            torch.cat([rows_on(lead.space, part, lead.axis) for part in parts], dim), lead.space, lead.axis
        )
    world = lead.space.world
    spaces = [part.space if isinstance(part, Sharded) else world.space_for(part.shape[dim]) for part in parts]
    local = torch.cat([rows_on(space, part, dim) for space, part in zip(spaces, parts, strict=True)], dim)
    filled = [space for space in spaces if space.size]
    key = ("joined", *(space.name for space in filled))
    return Sharded(local, filled[0] if len(filled) == 1 else world.once(key, lambda: joined(filled)), dim)


rule("column_stack")(
    lambda call: torch.cat([part if part.dim() > 1 else part[:, None] for part in call.x], 1)
)


def along(call: Call, dims: list[int]) -> Any:
    """For a function of dimensions other than the spread one, which it may remove."""
    lead = call.lead()
    if lead.axis in dims:
        call.refuse()
    removed = sum(dim < lead.axis for dim in dims)
    return call.row_by_row(lambda out: lead.axis - removed * (out.dim() < lead.dim()))


def _along(position: int, default: int | None, call: Call) -> Any:
    x = call.lead()
    asked = (
        call.args[1:]
        if call.stem == "flip" and len(call.args) > 2
        else call.given(position, "dim dims axis", default)
    )
    dims = dimensions(asked, x.dim())
    if dims == [x.axis] and call.stem in ("chunk", "split", "split_with_sizes", "tensor_split"):
        sizes = [part.shape[x.axis] for part in call.on_meta()]
        return tuple(x.narrow(x.axis, sum(sizes[:at]), size) for at, size in enumerate(sizes))
    if dims == [x.axis] and call.stem in ("narrow", "select"):
        call.on_meta()
        start = call.given(2, "start index")
        start += x.space.size * (start < 0)
        rows = start if call.stem == "select" else slice(start, start + call.given(3, "length"))
        return x[(slice(None),) * x.axis + (rows,)]
    if (
        x.axis in dims and x.numel() <= 2 * x.space.size
    ):  # no larger than the ids that each worker holds anyway
        return call.run(whole)
    return along(call, dims)


# name -> the position of its dimension, and the default
for _names, _place in {
    "unbind": (1, 0),
    "chunk split split_with_sizes tensor_split": (2, 0),
    "narrow select cumsum cumprod cummax cummin logcumsumexp flip": (1, None),
    "sort argsort glu": (1, -1),
    "topk kthvalue": (2, -1),
    "roll": (2, None),
}.items():
    RULES.update(dict.fromkeys(_names.split(), functools.partial(_along, *_place)))


@rule("repeat_interleave")
def _interleaved(call: Call) -> Tensor:
    x, count, dim = call.x, call.given(1, "repeats"), call.given(2, "dim")
    if not isinstance(x, Sharded) or isinstance(count, Sharded) or (dim is None and x.dim() > 1):
        return call.run(whole)
    if dimensions(dim, x.dim()) != [x.axis]:
        return Sharded(x.local.repeat_interleave(count, dim), x.space, x.axis)
    if not isinstance(count, int):
        call.refuse()
    return Sharded(x.local.repeat_interleave(count, x.axis), x.space.times(count), x.axis)
