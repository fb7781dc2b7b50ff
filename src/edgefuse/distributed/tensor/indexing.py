"""Rules for reading chosen rows: by a mask, by a plain index, or by a sharded one such as the edges' sources."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor import views
from edgefuse.distributed.tensor.calls import Call, dimensions, rule
from edgefuse.distributed.tensor.placing import extended, indexed, rows_on, sharded, spread, whole
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded, refuse
from edgefuse.distributed.tensor.spaces import Space, name_of
from edgefuse.graph.content import fingerprint

EVERYTHING = slice(None)


def subspace(mask: Sharded) -> Space:
    name = mask.content()
    return mask.space.world.once(("subset", name), lambda: mask.space.subset(name, mask.local))


def _masked(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    if mask.shape[0] != x.shape[dim]:
        raise IndexError(f"the mask has {mask.shape[0]} entries, but the dimension has {x.shape[dim]}")
    space = (x if isinstance(x, Sharded) else mask).space  # type: ignore[attr-defined]
    mask = spread(mask, space)
    return sharded(rows_on(space, x, dim)[(EVERYTHING,) * dim + (mask.local,)], subspace(mask), dim)


def _picked(x: Sharded, index: Tensor) -> Tensor:
    """For a plain index. Each result row stays on the worker that holds its original."""
    space, index = x.space, index.cpu()

    def build() -> tuple[Space, Tensor]:
        (places, counts), rank = space.directory(), space.world.group.rank
        found = places[index] - sum(counts[:rank])
        keys = ((found >= 0) & (found < space.rows)).nonzero().flatten()
        return Space(
            space.world, name, len(index), len(keys), len(index), lambda: keys, space.targets
        ), found[keys]

    space.world.witness(index)
    name = name_of(space.name, fingerprint(index.contiguous()))
    picked, rows = space.world.once(("picked", name), build)
    return sharded(x.local.index_select(x.axis, rows.to(x.device)), picked, x.axis)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """x[:, ..., :, index], with the index at `dim`."""
    if index.dtype in (torch.bool, torch.uint8) and index.dim() > 1:
        return take(x.flatten(dim, dim + index.dim() - 1), dim, index.flatten())
    if isinstance(x, Sharded) and x.axis != dim:
        out = x.local[(EVERYTHING,) * dim + (_plain_index(index),)]
        return Sharded(out, x.space, x.axis + (out.dim() - x.dim()) * (x.axis > dim))
    if index.dtype in (torch.bool, torch.uint8):
        return _masked(x, dim, index.bool())
    if not isinstance(index, Sharded):
        assert isinstance(x, Sharded)
        picked = _picked(x, index.flatten())
        return (
            picked
            if index.dim() == 1
            else whole(picked).reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
        )
    if not isinstance(x, Sharded):
        index.space.world.witness(x)
        return Sharded(x[(EVERYTHING,) * dim + (index.local,)], index.space, dim + index.axis)
    way, numbers = indexed(x.space, index)
    rows = extended(x, way).index_select(0, numbers).movedim(0, dim)
    return Sharded(
        rows.unflatten(dim, index.local.shape) if index.dim() > 1 else rows, index.space, dim + index.axis
    )


def _plain_index(index: Tensor) -> Tensor:
    if isinstance(index, Sharded):
        refuse("indexing", "would combine rows that lie on different workers")
    return index


@rule("index_select")
def _index_select(call: Call) -> Tensor:
    (dim,) = dimensions(call.given(1, "dim"), call.x.dim())
    return take(
        call.x,
        dim,
        call.given(2, "index").view(-1) if call.given(2, "index").dim() != 1 else call.given(2, "index"),
    )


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
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return int(entry is not None and entry is not Ellipsis)


def is_everything(entry: Any, size: int) -> bool:
    return isinstance(entry, slice) and entry.indices(size) == (0, size, 1)


def _has_negatives(index: Sharded) -> bool:
    world = index.space.world
    return (
        world.once(("negatives", index.token), lambda: bool(index.min() < 0))
        if index.token
        else bool(index.min() < 0)
    )


@rule("getitem")
def _getitem(call: Call) -> Tensor:
    x, index = call.x, entries(*call.args)
    chosen = [at for at, entry in enumerate(index) if isinstance(entry, Tensor)]
    if any(isinstance(entry, bool) for entry in index) or len(chosen) > 2:
        call.refuse()
    for at in chosen:
        entry, size = index[at], x.shape[sum(map(covered, index[:at]))]
        if isinstance(entry, Sharded) and entry.dtype in (torch.int32, torch.int64) and _has_negatives(entry):
            index[at] = torch.where(entry < 0, entry + size, entry)
    if len(chosen) == 2:
        if (
            chosen != [0, 1]
            or x.dim() != 2
            or not index[0].dim() == index[1].dim() == 1
            or index[1].dtype == torch.bool
        ):
            call.refuse()
        return x[index[0]].gather(1, index[1].remainder(x.shape[1]).unsqueeze(1)).squeeze(1)
    # First the ints and slices, in a view; then the one index that copies.
    basic, dim, result_dim, axis, later = [], 0, 0, 0, []
    for entry in index:
        is_rows = isinstance(x, Sharded) and entry is not None and dim <= x.axis < dim + covered(entry)
        axis = result_dim + x.axis - dim if is_rows else axis
        if is_rows and not isinstance(entry, Tensor):
            rows = range(x.shape[dim])[entry]
            picked = (
                torch.tensor(rows)
                if isinstance(rows, int)
                else torch.arange(rows.start, max(rows.stop, rows.start), rows.step)
            )
            entry = EVERYTHING if is_everything(entry, x.shape[dim]) else picked
        if isinstance(entry, Tensor):
            later.append((result_dim, entry))
        basic += [EVERYTHING] * covered(entry) if isinstance(entry, Tensor) else [entry]
        dim, result_dim = (
            dim + covered(entry),
            result_dim + (0 if isinstance(entry, int) else covered(entry) or 1),
        )
    out: Tensor
    if isinstance(x, Sharded):
        out = (
            x
            if all(entry == EVERYTHING for entry in basic)
            else Sharded(x.local[tuple(basic)], x.space, axis)
        )
    else:
        out = x[tuple(basic)]
    for at, entry in reversed(later):
        out = (
            take(out, at, entry)
            if isinstance(out, Sharded) or isinstance(entry, Sharded)
            else out[(EVERYTHING,) * at + (entry,)]
        )
    if later and not chosen:
        views.note(x, out)
    return out


@rule("nonzero argwhere")
def _nonzero(call: Call) -> Any:
    x = call.x
    flat = x.reshape(-1) != 0
    found = Sharded(flat.space.positions().to(x.device), flat.space)[flat]
    columns = [found // x.shape[dim + 1 :].numel() % x.shape[dim] for dim in range(x.dim())]
    return tuple(columns) if call.kwargs.get("as_tuple") else torch.stack(columns, 1)


@rule("gather take_along_dim")
def _gather(call: Call) -> Tensor:
    dim, index = (
        call.given(at, name)
        for at, name in zip(
            (1, 2) if call.stem == "gather" else (2, 1), ("dim", "index indices"), strict=True
        )
    )
    (dim,) = dimensions(dim, call.x.dim())
    if dim != call.lead().axis:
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
