"""Rules for writing to chosen rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor import exchange
from edgefuse.distributed.tensor.calls import Call, dimensions, rule
from edgefuse.distributed.tensor.exchange import Exchange
from edgefuse.distributed.tensor.indexing import EVERYTHING, entries, is_everything, one_column, subspace
from edgefuse.distributed.tensor.placing import indexed, rows_on, spread, whole
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import Space

Write = Callable[[Tensor, Tensor, Tensor], object]  # in place: into, the index as a vector, the values


def _delivery(space: Space, index: Sharded) -> tuple[Exchange, Tensor, Tensor]:
    """Takes each value to the worker of its row. Also the order that they had in the whole, and their rows."""

    def build() -> tuple[Exchange, Tensor, Tensor]:
        (places, counts), group = space.directory(), space.world.group
        found, ends = places[index.local.cpu()].long(), torch.tensor(counts).cumsum(0)
        way = exchange.delivered(group, torch.bucketize(found, ends, right=True))
        order = way.pull(index.space.keys).argsort()
        return (
            way,
            order.to(index.device),
            (way.pull(found)[order] - sum(counts[: group.rank])).to(index.device),
        )

    return space.world.once(("delivery", space.name, index.content()), build)


def scatter(into: Tensor, dim: int, index: Tensor, values: Tensor, write: Write, is_sum: bool) -> Tensor:
    lead = next(each for each in (index, values, into) if isinstance(each, Sharded))
    world = lead.space.world
    if any(isinstance(each, Sharded) and each.axis != dim for each in (into, values)):
        raise NotImplementedError
    index = (
        index
        if isinstance(index, Sharded)
        else spread(index, getattr(values, "space", None) or world.space_for(len(index)))
    )
    rows = rows_on(index.space, values, dim)
    if not isinstance(into, Sharded):
        if is_sum:
            write(part := torch.zeros_like(into), index.local, rows)
            return into.add_(exchange.total(world.group, part))
        own = spread(into, world.space_for(into.shape[dim]), dim)
        return into.copy_(whole(scatter(own, dim, index, values, write, False)))
    way, numbers = indexed(into.space, index)
    if way.is_near:
        write(into.local, numbers, rows)
    elif is_sum:  # the far rows are summed here first
        counts, shape = (way.near, sum(way.far.counts)), list(into.shape)
        shape[dim] = sum(counts)
        write(part := torch.zeros(shape, dtype=into.dtype, device=into.device), numbers, rows)
        near, far = part.movedim(dim, 0).split(counts)
        into.local.add_((near + way.far.push(far, far.shape[1:])).movedim(0, dim))
    else:
        delivery, order, numbers = _delivery(into.space, index)
        write(into.local, numbers, delivery.pull(rows.movedim(dim, 0))[order].movedim(0, dim))
    return into


@rule("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill")
def _scattered(call: Call) -> Tensor:
    x, index, values = call.x, call.given(2, "index"), call.given(3, "src source value")
    (dim,), by_rows = dimensions(call.given(1, "dim"), x.dim()), call.stem.startswith("index")
    lead = next((each for each in (values, x, index) if isinstance(each, Sharded)), None)
    assert lead is not None
    if lead.axis != dim and not (by_rows and lead is index):
        if not by_rows:
            return along(call, [dim])
        if isinstance(index, Sharded) or not isinstance(x, Sharded):
            call.refuse()
        out = call.run(lambda t: t if t is index or not t.dim() else rows_on(x.space, t, x.axis))
        return x if call.is_in_place else Sharded(out, x.space, x.axis)
    is_number = not (isinstance(values, Tensor) and values.dim())
    shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :]) if by_rows else index.shape
    values = torch.as_tensor(values, dtype=x.dtype, device=x.device).expand(shape) if is_number else values
    if values.shape != shape:
        call.refuse("needs an index and values of one shape")
    name = {"index_fill": "index_copy"}.get(call.stem, call.stem) + "_"
    options = {key: value for key, value in call.kwargs.items() if key in ("reduce", "include_self", "alpha")}

    def write(into: Tensor, vector: Tensor, rows: Tensor) -> None:
        across = [-1 if at == dim else 1 for at in range(into.dim())]
        local = (
            vector
            if by_rows
            else vector.view([len(vector) if size < 0 else 1 for size in across]).expand(rows.shape)
        )
        getattr(into, name)(dim, local, rows, *call.args[4:], **options)

    vector = index if by_rows else one_column(call, index, dim)
    try:
        return scatter(
            x if call.is_in_place else x.clone(), dim, vector, values, write, call.stem.endswith("add")
        )
    except NotImplementedError:
        call.refuse()


@rule("index_put")
def _put(call: Call) -> Tensor:
    """Into a plain tensor, such as a confusion matrix."""
    return (
        call.run(whole)
        if not isinstance(call.x, Sharded) or not call.is_in_place
        else call.refuse("has no rule; assign by x[index] = value")
    )


@rule("setitem")
def _setitem(call: Call) -> None:
    x, index, value = call.x, entries(*call.args[:2]), call.args[2]
    if not isinstance(x, Sharded):
        return call.run(whole)
    value = (value if isinstance(value, Tensor) else torch.tensor(value, dtype=x.dtype, device=x.device)).to(
        x.dtype
    )
    if any(entry is None for entry in index):
        call.refuse()
    first = index[0]
    if isinstance(first, Tensor) and first.dtype == torch.bool and first.dim() > 1 and value.numel() == 1:
        x[(EVERYTHING,) * first.dim() + tuple(index[1:])].masked_fill_(
            first.view(*first.shape, *[1] * sum(not isinstance(e, int) for e in index[1:])), value.reshape(())
        )
        return None
    if len(index) != x.dim():
        call.refuse()
    rows, others = index[x.axis], [*index[: x.axis], EVERYTHING, *index[x.axis + 1 :]]
    if x.dim() == 2 and x.axis == 0 and is_everything(rows, len(x)) and type(index[1]) is Tensor:
        x.local[:, index[1]] = call.aligned(value, x.space, value.dim() - 2)
        return None
    if any(isinstance(entry, Tensor) for entry in others):
        call.refuse("picks columns by a tensor; use scatter_ or slices")
    view: Any = x[tuple(others)]
    dim = view.axis
    if is_everything(rows, x.space.size):
        view.copy_(value)
    elif isinstance(rows, Tensor) and rows.dtype == torch.bool:
        mask = spread(rows, view.space)
        back = value.dim() - (view.dim() - dim)
        view.local[(EVERYTHING,) * dim + (mask.local,)] = call.aligned(value, subspace(mask), back)
    else:
        if isinstance(rows, int) and value.dim() >= view.dim() - 1:
            value = value.unsqueeze(dim + value.dim() - view.dim() + 1)
        vector = rows if isinstance(rows, Tensor) else torch.arange(x.space.size)[rows].view(-1)
        values = value.expand(*view.shape[:dim], len(vector), *view.shape[dim + 1 :])

        def write(into: Tensor, numbers: Tensor, new: Tensor) -> None:
            into[(EVERYTHING,) * dim + (numbers,)] = new

        scatter(
            view,
            dim,
            vector.remainder(x.space.size) if vector.numel() and vector.min() < 0 else vector,
            values,
            write,
            False,
        )
    return None
