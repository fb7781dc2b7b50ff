"""Moves rows to where they are needed: for an index, into another space, or to every worker."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.distributed.tensor import exchange
from edgefuse.distributed.tensor.exchange import WHOLE_ROWS, Cut, Exchange
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import Space
from edgefuse.frontend.entry import realise

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Access:
    """Rows of a space that an index names. They are numbered from the near ones on, and the far ones follow."""

    near: int
    far: Exchange
    slots: Tensor  # for each position in the space, that number
    is_near: bool  # no worker needs a far row

    def numbered(self, index: Tensor) -> Tensor:
        return self.slots.index_select(0, index.cpu().reshape(-1))


def access(space: Space, index: Tensor, slices: int = 1, label: str = "other") -> Access:
    """Near are the rows of the `slices` ranks that share our part. Raises IndexError."""
    group, (places, counts), index = space.world.group, space.directory(), index.cpu().reshape(-1)
    if len(index) and not 0 <= (low := int(index.min())) <= (high := int(index.max())) < space.size:
        raise IndexError(
            f"index {low if low < 0 else high} is out of range for a dimension of size {space.size}"
        )
    starts, first = [0, *itertools.accumulate(counts)], group.rank - group.rank % slices
    begin, end = starts[first], starts[first + slices]
    needed = torch.zeros(space.size, dtype=torch.bool)
    for block in index.split(_BLOCK):
        needed[places.index_select(0, block)] = True
    needed[begin:end] = False
    wanted = [mask.nonzero().flatten().to(places.dtype) for mask in needed.split(counts)]
    far = exchange.requested(group, space.rows, wanted, label)
    slots = needed.cumsum(0, dtype=places.dtype) + (end - begin - 1)
    slots[begin:end] = torch.arange(end - begin)
    return Access(end - begin, far, slots[places], not any(group.share(sum(far.counts))))


def indexed(space: Space, index: Sharded) -> tuple[Access, Tensor]:
    """The access, and the index in its numbering."""

    def build() -> tuple[Access, Tensor]:
        found = access(space, index.local, label="gathers")
        return found, found.numbered(index.local).long().to(index.local.device)

    return space.world.once(("indexed", space.name, index.content()), build)


def extended(x: Sharded, way: Access) -> Tensor:
    """Our rows and then the far ones, in the first dimension."""
    rows = x.local.movedim(x.axis, 0) if x.axis else x.local
    if way.is_near:
        return rows
    sender, make = x.origin or (x, None)
    far = fetch(way.far, sender)()
    return torch.cat([rows, make(far) if make else far])


def fetch(way: Exchange, x: Sharded, cut: Cut = WHOLE_ROWS) -> Callable[[], Tensor]:
    """As `way.start`, but rows that never change travel once."""
    rows = x.local.movedim(x.axis, 0) if x.axis else x.local
    if x.token is None:
        return way.start(rows, cut)
    _, kept = x.space.world.once(
        ("kept rows", x.token, x.dtype, id(way), cut), lambda: (way, way.pull(rows, cut))
    )
    return lambda: kept


def rows_on(space: Space, tensor: Tensor, axis: int = 0) -> Tensor:
    """This worker's rows of a sharded or plain tensor, as `space` deals them out."""
    if not isinstance(tensor, Sharded):
        if tensor.requires_grad:
            return tensor.index_select(axis, space.positions().to(tensor.device))
        compact = tensor[
            tuple(slice(None if step else 1) for step in tensor.stride())
        ]  # what it was expanded from
        space.world.witness(compact)
        if tensor.stride(axis):
            compact = compact.index_select(axis, space.positions().to(tensor.device))
        return compact.expand(*tensor.shape[:axis], space.rows, *tensor.shape[axis + 1 :])
    if tensor.space.name == space.name:
        return tensor.local

    def build() -> tuple[Access, Tensor]:
        way = access(tensor.space, positions := space.positions(), label="gathers")
        return way, way.numbered(positions)

    way, index = space.world.once(("moved", tensor.space.name, space.name), build)
    return extended(tensor, way).index_select(0, index.to(tensor.device)).movedim(0, axis)


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor with all the rows."""
    if not isinstance(tensor, Sharded):
        return tensor
    (places, counts), axis = tensor.space.directory(), tensor.axis
    rows = exchange.to_everyone(tensor.space.world.group, counts).pull(realise(tensor.local).movedim(axis, 0))
    return rows.index_select(0, places.to(rows.device)).movedim(0, axis).contiguous()


def sharded(local: Tensor, space: Space, axis: int = 0) -> Tensor:
    """With one row or none it is plain, since such a dimension broadcasts."""
    tensor = Sharded(local, space, axis)
    return tensor if space.size > 1 else whole(tensor)


def spread(tensor: Tensor, space: Space, axis: int = 0) -> Sharded:
    if isinstance(tensor, Sharded) and tensor.space.name == space.name:
        return tensor
    return Sharded(rows_on(space, tensor, axis), space, axis)
