"""Rules for writing to chosen rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor import exchange, gathers
from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.exchange import Exchange
from edgefuse.distributed.tensor.gathers import EVERYTHING, entries, is_everything, masked_sharding
from edgefuse.distributed.tensor.placement import distribute, full_tensor, halo_and_index, local_rows
from edgefuse.distributed.tensor.row_sharding import Sharding
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded

Write = Callable[[Tensor, Tensor, Tensor], object]  # in place: into, the index as a vector, the values


def _delivery(sharding: Sharding, index: Sharded) -> tuple[Exchange, Tensor, Tensor]:
    """Takes each value to the worker of its row. Also the order that they had in the whole, and their rows."""

    def build() -> tuple[Exchange, Tensor, Tensor]:
        comm = sharding.comm
        places, counts = sharding.directory()
        found = places[index.local.cpu()].long()
        ranks = torch.bucketize(found, torch.tensor(counts).cumsum(0), right=True)
        sent = ranks.argsort(stable=True).split(torch.bincount(ranks, minlength=comm.size).tolist())
        arriving = comm.post("other", [torch.tensor([len(each)]) for each in sent], ranks).wait()
        delivery = Exchange(comm, len(ranks), sent, list(map(int, arriving)))
        order = delivery.pull(index.sharding.keys).argsort()
        rows = delivery.pull(found)[order] - sum(counts[: comm.rank])
        return delivery, order.to(index.device), rows.to(index.device)

    return sharding.context.once(("delivery", sharding.name, index.content()), build)


def _scatter(call: Call, into: Tensor, dim: int, index: Tensor, values: Tensor, write: Write) -> Tensor:
    is_sum = call.stem.endswith("add")
    primary = next(each for each in (index, values, into) if isinstance(each, Sharded))
    context = primary.sharding.context
    if any(isinstance(each, Sharded) and each.axis != dim for each in (into, values)):
        call.refuse()
    if not isinstance(index, Sharded):
        sharding = values.sharding if isinstance(values, Sharded) else context.sharding_for(len(index))
        index = distribute(index, sharding)
    rows = local_rows(index.sharding, values, dim)
    if not isinstance(into, Sharded):
        if is_sum:
            write(part := torch.zeros_like(into), index.local, rows)
            return into.add_(exchange.all_reduce(context.comm, part))
        own = distribute(into, context.sharding_for(into.shape[dim]), dim)
        return into.copy_(full_tensor(_scatter(call, own, dim, index, values, write)))
    halo, numbers = halo_and_index(into.sharding, index)
    if halo.is_empty:
        write(into.local, numbers, rows)
    elif is_sum:  # the halo's rows are summed here first
        counts = (halo.num_local, sum(halo.exchange.counts))
        shape = list(into.shape)
        shape[dim] = sum(counts)
        write(part := torch.zeros(shape, dtype=into.dtype, device=into.device), numbers, rows)
        own, others = part.movedim(dim, 0).split(counts)
        into.local.add_((own + halo.exchange.push(others, others.shape[1:])).movedim(0, dim))
    else:
        delivery, order, numbers = _delivery(into.sharding, index)
        write(into.local, numbers, delivery.pull(rows.movedim(dim, 0))[order].movedim(0, dim))
    return into


@rule("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill")
def _scattered(call: Call) -> Tensor:
    x = call.x
    index = call.given(2, "index")
    values = call.given(3, "src source value")
    (dim,) = call.dims(1)
    by_rows = call.stem.startswith("index")
    primary = next(each for each in (values, x, index) if isinstance(each, Sharded))
    if primary.axis != dim and not (by_rows and primary is index):
        if not by_rows:
            return along(call, [dim])
        if isinstance(index, Sharded) or not isinstance(x, Sharded):
            call.refuse()
        out = call.run(lambda t: t if t is index or not t.dim() else local_rows(x.sharding, t, x.axis))
        return x if call.is_in_place else Sharded(out, x.sharding, x.axis)
    is_number = not (isinstance(values, Tensor) and values.dim())
    shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :]) if by_rows else index.shape
    values = torch.as_tensor(values, dtype=x.dtype, device=x.device).expand(shape) if is_number else values
    if values.shape != shape:
        call.refuse("needs an index and values of one shape")
    name = {"index_fill": "index_copy"}.get(call.stem, call.stem) + "_"
    options = {key: value for key, value in call.kwargs.items() if key in ("reduce", "include_self", "alpha")}

    def write(into: Tensor, vector: Tensor, rows: Tensor) -> None:
        across = [len(vector) if at == dim else 1 for at in range(into.dim())]
        local = vector if by_rows else vector.view(across).expand(rows.shape)
        getattr(into, name)(dim, local, rows, *call.args[4:], **options)

    vector = index if by_rows else gathers.one_column(call, index, dim)
    return _scatter(call, x if call.is_in_place else x.clone(), dim, vector, values, write)


@rule("index_put")
def _put(call: Call) -> Tensor:
    """Into a plain tensor, such as a confusion matrix."""
    if isinstance(call.x, Sharded) and call.is_in_place:
        call.refuse("has no rule; assign by x[index] = value")
    return call.run(full_tensor)


@rule("setitem")
def _setitem(call: Call) -> None:
    x, written, value = call.args
    index = entries(x, written)
    if not isinstance(x, Sharded):
        return call.run(full_tensor)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=x.dtype, device=x.device)
    value = value.to(x.dtype)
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
    rows = index[x.axis]
    others = [*index[: x.axis], EVERYTHING, *index[x.axis + 1 :]]
    if x.dim() == 2 and x.axis == 0 and is_everything(rows, len(x)) and type(index[1]) is Tensor:
        x.local[:, index[1]] = call.aligned(value, x.sharding, value.dim() - 2)
        return None
    if any(isinstance(entry, Tensor) for entry in others):
        call.refuse("picks columns by a tensor; use scatter_ or slices")
    view: Any = x[tuple(others)]
    dim = view.axis
    if is_everything(rows, x.sharding.size):
        view.copy_(value)
    elif isinstance(rows, Tensor) and rows.dtype == torch.bool:
        mask = distribute(rows, view.sharding)
        back = value.dim() - (view.dim() - dim)
        view.local[(EVERYTHING,) * dim + (mask.local,)] = call.aligned(value, masked_sharding(mask), back)
    else:
        if isinstance(rows, int) and value.dim() >= view.dim() - 1:
            value = value.unsqueeze(dim + value.dim() - view.dim() + 1)
        vector = rows if isinstance(rows, Tensor) else torch.arange(x.sharding.size)[rows].view(-1)
        values = value.expand(*view.shape[:dim], len(vector), *view.shape[dim + 1 :])

        def write(into: Tensor, numbers: Tensor, new: Tensor) -> None:
            into[(EVERYTHING,) * dim + (numbers,)] = new

        if vector.numel() and vector.min() < 0:
            vector = vector.remainder(x.sharding.size)
        _scatter(call, view, dim, vector, values, write)
    return None
