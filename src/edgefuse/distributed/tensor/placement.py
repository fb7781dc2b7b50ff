"""Moves rows to where the rules need them: for an index, into another sharding, or to every worker."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.distributed.tensor.exchange import UNSPLIT, Exchange, FeatureSplit
from edgefuse.distributed.tensor.row_sharding import Sharding
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.frontend.lazy.entry import to_plain

_BLOCK_IDS = 1 << 20


@dataclass(frozen=True)
class Halo:
    """The rows that an index names and other workers own. Local rows are numbered first, and these follow."""

    num_local: int
    exchange: Exchange
    slots: Tensor  # for each row of the whole tensor, its number here
    is_empty: bool  # on every worker

    def numbered(self, index: Tensor) -> Tensor:
        return self.slots.index_select(0, index.cpu().reshape(-1))


def find_halo(sharding: Sharding, index: Tensor, slices: int = 1, label: str = "other") -> Halo:
    """A collective. The rows of all `slices` ranks that share our part count as local. Raises IndexError."""
    comm = sharding.comm
    places, counts = sharding.directory()
    index = index.cpu().reshape(-1)
    if len(index) and not 0 <= (low := int(index.min())) <= (high := int(index.max())) < sharding.size:
        raise IndexError(
            f"index {low if low < 0 else high} is out of range for a dimension of size {sharding.size}"
        )
    starts = [0, *itertools.accumulate(counts)]
    first = comm.rank - comm.rank % slices
    begin = starts[first]
    end = starts[first + slices]
    needed = torch.zeros(sharding.size, dtype=torch.bool)
    for block in index.split(_BLOCK_IDS):
        needed[places.index_select(0, block)] = True
    needed[begin:end] = False
    wanted = [mask.nonzero().flatten().to(places.dtype) for mask in needed.split(counts)]
    sent = [asked.long() for asked in comm.post("other", wanted, wanted[0]).wait()]
    if any(len(asked) and not 0 <= asked.min() <= asked.max() < sharding.rows for asked in sent):
        raise RuntimeError("another worker asked for a row that this one does not hold")
    incoming = Exchange(comm, sharding.rows, sent, list(map(len, wanted)), label)
    slots = needed.cumsum(0, dtype=places.dtype) + (end - begin - 1)
    slots[begin:end] = torch.arange(end - begin)
    return Halo(end - begin, incoming, slots[places], not any(comm.all_gather_object(sum(incoming.counts))))


def halo_and_index(sharding: Sharding, index: Sharded) -> tuple[Halo, Tensor]:
    """The index's halo, and the index in the halo's numbering."""

    def build() -> tuple[Halo, Tensor]:
        found = find_halo(sharding, index.local, label="gathers")
        return found, found.numbered(index.local).long().to(index.local.device)

    return sharding.context.once(("indexed", sharding.name, index.content()), build)


def with_halo(x: Sharded, halo: Halo) -> Tensor:
    """The local rows and then the halo, in the first dimension."""
    rows = x.local.movedim(x.axis, 0) if x.axis else x.local
    if halo.is_empty:
        return rows
    sender, make = x.origin or (x, None)
    fetched = fetch(halo.exchange, sender)()
    return torch.cat([rows, make(fetched) if make else fetched])


def fetch(plan: Exchange, x: Sharded, split: FeatureSplit = UNSPLIT) -> Callable[[], Tensor]:
    """As `plan.start`, but the rows of a static tensor travel only once."""
    rows = x.local.movedim(x.axis, 0) if x.axis else x.local
    if x.static_key is None:
        return plan.start(rows, split)
    key = ("kept rows", x.static_key, x.dtype, plan, split)
    kept = x.sharding.context.once(key, lambda: plan.pull(rows, split), per_mesh=True)
    return lambda: kept


def local_rows(sharding: Sharding, tensor: Tensor, axis: int = 0) -> Tensor:
    """This worker's rows of a sharded or plain tensor, as `sharding` assigns them."""
    if not isinstance(tensor, Sharded):
        if tensor.requires_grad:
            return tensor.index_select(axis, sharding.positions().to(tensor.device))
        # An expanded tensor is reduced to what it was expanded from.
        compact = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
        sharding.context.record_plain(compact)
        if tensor.stride(axis):
            compact = compact.index_select(axis, sharding.positions().to(tensor.device))
        return compact.expand(*tensor.shape[:axis], sharding.rows, *tensor.shape[axis + 1 :])
    if tensor.sharding.name == sharding.name:
        return tensor.local

    def build() -> tuple[Halo, Tensor]:
        halo = find_halo(tensor.sharding, positions := sharding.positions(), label="gathers")
        return halo, halo.numbered(positions)

    halo, index = sharding.context.once(("moved", tensor.sharding.name, sharding.name), build)
    return with_halo(tensor, halo).index_select(0, index.to(tensor.device)).movedim(0, axis)


def full_tensor(tensor: Tensor) -> Tensor:
    """A plain tensor with all the rows."""
    if not isinstance(tensor, Sharded):
        return tensor
    places, counts = tensor.sharding.directory()
    axis = tensor.axis
    to_everyone = Exchange(tensor.sharding.comm, tensor.sharding.rows, [None] * len(counts), counts)
    rows = to_everyone.pull(to_plain(tensor.local).movedim(axis, 0))
    return rows.index_select(0, places.to(rows.device)).movedim(0, axis).contiguous()


def from_local(local: Tensor, sharding: Sharding, axis: int = 0) -> Tensor:
    """The tensor of which these are our rows. With one row or none it is plain, since such a dimension broadcasts."""
    tensor = Sharded(local, sharding, axis)
    return tensor if sharding.size > 1 else full_tensor(tensor)


def distribute(tensor: Tensor, sharding: Sharding, axis: int = 0) -> Sharded:
    if isinstance(tensor, Sharded) and tensor.sharding.name == sharding.name:
        return tensor
    return Sharded(local_rows(sharding, tensor, axis), sharding, axis)
