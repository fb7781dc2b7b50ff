"""A loader as a function: which items make each batch of an epoch, and the batch of any items.

The loader is never iterated. So any worker can make any part of any step, and a job can resume anywhere.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch_geometric.loader import LinkLoader, NodeLoader

from edgefuse.distributed.tensor.row_sharding import name_of


def seed_of(*key: object) -> int:
    return int(name_of(*key)[:15], 16)


def reseed(*key: object) -> None:
    """Seeds torch, NumPy and Python. `torch.manual_seed` is slow, as it records the stack for each idle back end."""
    seed = seed_of(*key)
    seed_torch = torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def is_loader(data: object) -> bool:
    return isinstance(data, torch_data.DataLoader)


def sampler_of(loader: Any) -> Any:
    """What draws the subgraph of a loader's seeds, or None for a loader of whole graphs."""
    if isinstance(loader, NodeLoader):
        return loader.node_sampler
    return loader.link_sampler if isinstance(loader, LinkLoader) else None


@dataclass(frozen=True, eq=False)
class Part:
    items: Tensor
    key: tuple[int, ...]  # from which its random numbers follow


class Batches:
    """The items of a loader are its seed nodes, its seed edges or its graphs, numbered from 0."""

    def __init__(self, loader: Any) -> None:
        """Raises TypeError or ValueError."""
        _check(loader)
        self.loader = loader
        self.count = len(loader)
        self.batch_size = (
            getattr(loader.batch_sampler, "batch_size", None) or -(-len(loader.dataset) // self.count) or 1
        )
        self.has_sampler = sampler_of(loader) is not None
        self._key: tuple[object, ...] | None = None
        self._epoch: Sequence[Tensor] = ()

    def of_epoch(self, seed: int, epoch: int) -> Sequence[Tensor]:
        """The items of each batch. It reseeds the random number generators."""
        if self._key != (seed, epoch):
            self._epoch = self._drawn(seed, epoch)
            self._key = (seed, epoch)
        return self._epoch

    def _drawn(self, seed: int, epoch: int) -> Sequence[Tensor]:
        batch_sampler = self.loader.batch_sampler
        reseed(seed, "epoch", epoch)
        if (order := _plain_order(batch_sampler)) is not None:
            return order.split(self.batch_size)[: self.count]
        with contextlib.ExitStack() as undo:
            for sampler in _nested_samplers(batch_sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    undo.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed_of(seed, "generator", epoch))
            batches = [torch.as_tensor(items, dtype=torch.long, device="cpu") for items in batch_sampler]
        if len(batches) != self.count or not all(map(len, batches)):
            raise ValueError(
                f"the loader's length is {self.count}, but its sampler gave {sum(map(bool, map(len, batches)))} "
                f"batches in epoch {epoch}; a job needs the same number in each epoch"
            )
        return batches

    def sample(self, part: Part) -> Any:
        """The output of the loader's sampler, which has no features yet."""
        reseed(part.key, "sample")
        before = self.loader.filter_per_worker
        self.loader.filter_per_worker = False
        try:
            return self.loader.collate_fn(part.items.clone())
        finally:
            self.loader.filter_per_worker = before

    def make(self, part: Part, sample: Any = None) -> Any:
        """The part as a batch. It leaves the random number generators ready for the closure."""
        loader = self.loader
        if self.has_sampler:
            sample = self.sample(part) if sample is None else sample
            reseed(part.key)
            return loader.filter_fn(sample)
        reseed(part.key)
        one = torch_data.DataLoader(
            loader.dataset, batch_sampler=[part.items.tolist()], collate_fn=loader.collate_fn
        )
        return next(iter(one))


def _check(loader: Any) -> None:
    name = type(loader).__name__
    if not is_loader(loader):
        raise TypeError(f"expected a loader, such as a NeighborLoader or a DataLoader, but got {name}")
    if isinstance(loader.dataset, torch_data.IterableDataset) or loader.batch_sampler is None:
        raise TypeError(f"this {name} cannot be sharded: it needs a batch_size, and a dataset with indices")
    if type(loader).__iter__ is not torch_data.DataLoader.__iter__:
        raise TypeError(f"{name} cannot be sharded: it has an __iter__ of its own, and a job never iterates")
    if any(
        isinstance(each, torch_data.DistributedSampler) for each in _nested_samplers(loader.batch_sampler)
    ):
        raise TypeError("leave out the DistributedSampler: the job divides each batch among its workers")
    try:
        count = len(loader)
    except (TypeError, ValueError) as error:
        raise TypeError(f"this {name} cannot be sharded, as it has no length: {error}") from None
    if not count:
        raise ValueError(f"this {name} has no batches; give it items, or leave out drop_last")


def _nested_samplers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _plain_order(batch_sampler: Any) -> Tensor | None:
    """For what `shuffle` and `batch_size` make, without the Python list in which torch's sampler holds it."""
    if type(batch_sampler) is not torch_data.BatchSampler:
        return None
    sampler: Any = batch_sampler.sampler
    if type(sampler) is torch_data.SequentialSampler:
        return torch.arange(len(sampler), device="cpu")
    if type(sampler) is not torch_data.RandomSampler or sampler.replacement:
        return None
    count = len(sampler)
    return torch.randperm(count, device="cpu") if count == len(sampler.data_source) else None
