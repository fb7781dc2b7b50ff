"""Rules for reading chosen rows: by a mask, by a plain index, or by a sharded one such as the edges' sources."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor import placement, views
from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.placement import distribute, from_local, full_tensor, local_rows
from edgefuse.distributed.tensor.row_sharding import Sharding, name_of
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded, refuse
from edgefuse.graph.content import fingerprint

EVERYTHING = slice(None)


def masked_sharding(mask: Sharded) -> Sharding:
    name = mask.content()
    return mask.sharding.context.once(("subset", name), lambda: mask.sharding.subset(name, mask.local))


def _masked(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    if mask.shape[0] != x.shape[dim]:
        raise IndexError(f"the mask has {mask.shape[0]} entries, but the dimension has {x.shape[dim]}")
    sharding = (x if isinstance(x, Sharded) else mask).sharding  # type: ignore[attr-defined]
    mask = distribute(mask, sharding)
    rows = local_rows(sharding, x, dim)[(EVERYTHING,) * dim + (mask.local,)]
    return from_local(rows, masked_sharding(mask), dim)


def _picked(x: Sharded, index: Tensor) -> Tensor:
    """For a plain index. Each result row stays on the worker that holds its original."""
    sharding = x.sharding
    index = index.cpu()

    def build() -> tuple[Sharding, Tensor]:
        places, counts = sharding.directory()
        found = places[index] - sum(counts[: sharding.comm.rank])
        keys = ((found >= 0) & (found < sharding.rows)).nonzero().flatten()
        size = len(index)
        picked = Sharding(sharding.context, name, size, len(keys), size, lambda: keys, sharding.targets)
        return picked, found[keys]

    sharding.context.record_plain(index)
    name = name_of(sharding.name, fingerprint(index.contiguous()))
    picked, rows = sharding.context.once(("picked", name), build)
    return from_local(x.local.index_select(x.axis, rows.to(x.device)), picked, x.axis)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """x[:, ..., :, index], with the index at `dim`."""
    if index.dtype in (torch.bool, torch.uint8) and index.dim() > 1:
        return take(x.flatten(dim, dim + index.dim() - 1), dim, index.flatten())
    if isinstance(x, Sharded) and x.axis != dim:
        if isinstance(index, Sharded):
            refuse("indexing")
        out = x.local[(EVERYTHING,) * dim + (index,)]
        return Sharded(out, x.sharding, x.axis + (out.dim() - x.dim()) * (x.axis > dim))
    if index.dtype in (torch.bool, torch.uint8):
        return _masked(x, dim, index.bool())
    if not isinstance(index, Sharded):
        assert isinstance(x, Sharded)
        picked = _picked(x, index.flatten())
        if index.dim() == 1:
            return picked
        return full_tensor(picked).reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    if not isinstance(x, Sharded):
        index.sharding.context.record_plain(x)
        return Sharded(x[(EVERYTHING,) * dim + (index.local,)], index.sharding, dim + index.axis)
    halo, numbers = placement.halo_and_index(x.sharding, index)
    rows = placement.with_halo(x, halo).index_select(0, numbers).movedim(0, dim)
    rows = rows.unflatten(dim, index.local.shape) if index.dim() > 1 else rows
    return Sharded(rows, index.sharding, dim + index.axis)


@rule("index_select")
def _index_select(call: Call) -> Tensor:
    (dim,) = call.dims(1)
    index = call.given(2, "index")
    return take(call.x, dim, index if index.dim() == 1 else index.view(-1))


@rule("masked_select")
def _masked_select(call: Call) -> Tensor:
    x, mask = torch.broadcast_tensors(call.x, call.given(1, "mask"))
    return take(x, 0, mask)


def entries(x: Tensor, index: Any) -> list[Any]:
    """One for each dimension, but for None and masks of several. Lists become tensors, and 0-d tensors ints."""
    listed = [
        torch.tensor(e) if isinstance(e, list | range) or hasattr(e, "__array_interface__") else e
        for e in (index if isinstance(index, tuple) else (index,))
    ]
    listed = [
        int(e) if isinstance(e, Tensor) and not e.dim() and e.dtype != torch.bool else e for e in listed
    ]
    used = sum(covered(entry) for entry in listed)
    if used > x.dim():
        raise IndexError(f"too many indices for a tensor of dimension {x.dim()}")
    at = next((at for at, entry in enumerate(listed) if entry is Ellipsis), len(listed))
    return [*listed[:at], *[EVERYTHING] * (x.dim() - used), *listed[at + 1 :]]


def covered(entry: Any) -> int:
    """How many of the tensor's dimensions this entry of an index consumes."""
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return int(entry is not None and entry is not Ellipsis)


def is_everything(entry: Any, size: int) -> bool:
    return isinstance(entry, slice) and entry.indices(size) == (0, size, 1)


def _has_negatives(entry: Any) -> bool:
    is_index = isinstance(entry, Sharded) and entry.dtype in (torch.int32, torch.int64)
    return is_index and entry.fact("negatives", lambda: bool(entry.min() < 0))


@rule("getitem")
def _getitem(call: Call) -> Tensor:
    x = call.x
    index = entries(*call.args)
    chosen = [at for at, entry in enumerate(index) if isinstance(entry, Tensor)]
    if any(isinstance(entry, bool) for entry in index) or len(chosen) > 2:
        call.refuse()
    for at, entry in enumerate(index):
        if _has_negatives(entry):
            index[at] = torch.where(entry < 0, entry + x.shape[sum(map(covered, index[:at]))], entry)
    if len(chosen) == 2:
        is_pairs = chosen == [0, 1] and x.dim() == 2 and index[0].dim() == index[1].dim() == 1
        if not is_pairs or index[1].dtype == torch.bool:
            call.refuse()
        return x[index[0]].gather(1, index[1].remainder(x.shape[1]).unsqueeze(1)).squeeze(1)
    # First the ints and slices, in a view; then the one index that copies.
    basic = []
    later = []
    dim = result_dim = axis = 0
    for entry in index:
        is_rows = isinstance(x, Sharded) and entry is not None and dim <= x.axis < dim + covered(entry)
        axis = result_dim + x.axis - dim if is_rows else axis
        if is_rows and not isinstance(entry, Tensor):
            rows = range(x.shape[dim])[entry]
            if isinstance(rows, int):
                picked = torch.tensor(rows)
            else:
                picked = torch.arange(rows.start, max(rows.stop, rows.start), rows.step)
            entry = EVERYTHING if is_everything(entry, x.shape[dim]) else picked
        if isinstance(entry, Tensor):
            later.append((result_dim, entry))
        basic += [EVERYTHING] * covered(entry) if isinstance(entry, Tensor) else [entry]
        dim += covered(entry)
        result_dim += 0 if isinstance(entry, int) else covered(entry) or 1
    out = x
    if not isinstance(x, Sharded):
        out = x[tuple(basic)]
    elif not all(entry == EVERYTHING for entry in basic):
        out = Sharded(x.local[tuple(basic)], x.sharding, axis)
    for at, entry in reversed(later):
        is_sharded = isinstance(out, Sharded) or isinstance(entry, Sharded)
        out = take(out, at, entry) if is_sharded else out[(EVERYTHING,) * at + (entry,)]
    if later and not chosen:
        views.record_slice(x, out)
    return out


@rule("nonzero argwhere")
def _nonzero(call: Call) -> Any:
    x = call.x
    flat = x.reshape(-1) != 0
    found = Sharded(flat.sharding.positions().to(x.device), flat.sharding)[flat]
    columns = [found // x.shape[dim + 1 :].numel() % x.shape[dim] for dim in range(x.dim())]
    return tuple(columns) if call.kwargs.get("as_tuple") else torch.stack(columns, 1)


@rule("gather take_along_dim")
def _gather(call: Call) -> Tensor:
    dim_at, index_at = (1, 2) if call.stem == "gather" else (2, 1)
    index = call.given(index_at, "index indices")
    (dim,) = call.dims(dim_at)
    if dim != call.primary().axis:
        return along(call, [dim])
    if index.shape[:dim] + index.shape[dim + 1 :] != call.x.shape[:dim] + call.x.shape[dim + 1 :]:
        call.refuse()
    return take(call.x, dim, one_column(call, index, dim))


def one_column(call: Call, index: Tensor, dim: int) -> Tensor:
    """The vector that `index` was expanded from."""
    rows = index.local if isinstance(index, Sharded) else index
    if any(at != dim and size > 1 and rows.stride(at) for at, size in enumerate(index.shape)):
        call.refuse("has an index that differs between columns, over rows that lie on several workers")
    return index[tuple(EVERYTHING if at == dim else 0 for at in range(index.dim()))]
