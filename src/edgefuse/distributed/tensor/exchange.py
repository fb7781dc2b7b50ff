"""Differentiable exchanges of rows between workers, which `placement.py` and the rules build on.

The workers' objectives add up to the model's. So the gradient of a copy goes back to the original, to be added there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from edgefuse.backends.cpu import rows
from edgefuse.distributed.comm.communicator import Communicator, Pending
from edgefuse.frontend.lazy.entry import to_plain

Map = Callable[[Tensor], Tensor]


class LinearMap(torch.autograd.Function):
    """A function that autograd cannot see into, whose backward is its `transpose`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Map, transpose: Map) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


@dataclass(frozen=True)
class FeatureSplit:
    """Rank r gets slice r % `slices` of dimension `axis`."""

    slices: int = 1
    axis: int = 0

    def of(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor if self.slices == 1 else tensor.tensor_split(self.slices, self.axis)[rank % self.slices]


UNSPLIT = FeatureSplit()


@dataclass(frozen=True, eq=False)
class Exchange:
    """Which of our `rows` each rank needs (all of them, for None), and how many of its own it sends us."""

    comm: Communicator
    rows: int
    sent: Sequence[Tensor | None]
    counts: Sequence[int]
    label: str = "other"

    @property
    def sent_counts(self) -> list[int]:
        return [self.rows if index is None else len(index) for index in self.sent]

    def start(self, x: Tensor, split: FeatureSplit = UNSPLIT) -> Callable[[], Tensor]:
        """Sends our rows. The result waits for those of the others, which come in rank order.

        What is computed between the two hides the transfer, in backward too.
        """
        transfer = _Transfer(self, split, tuple(x.shape[1:]))
        handle = _half(to_plain(x), transfer.send_rows, transfer.receive_copies)
        return lambda: _half(handle, transfer.receive_rows, transfer.send_copies)

    def pull(self, x: Tensor, split: FeatureSplit = UNSPLIT) -> Tensor:
        return self.start(x, split)()

    def push(self, copies: Tensor, row_shape: Sequence[int], split: FeatureSplit = UNSPLIT) -> Tensor:
        """The transpose of `pull`: for each of our rows, the sum of its copies."""
        transfer = _Transfer(self, split, tuple(row_shape))
        handle = _half(copies, transfer.send_copies, transfer.receive_rows)
        return _half(handle, transfer.receive_copies, transfer.send_rows)


def _half(x: Tensor, function: Map, transpose: Map) -> Tensor:
    backward = once_differentiable(lambda _, gradient: transpose(to_plain(gradient)))
    return LinearMap.apply(x, function, functools.partial(backward, None))


@dataclass
class _Transfer:
    """A send returns an empty tensor, which the receive takes. That orders the two halves in backward."""

    exchange: Exchange
    split: FeatureSplit
    row_shape: tuple[int, ...]
    pending: list[Pending] = field(default_factory=list)  # at most one, which holds the rows in flight

    def send_rows(self, x: Tensor) -> Tensor:
        exchange = self.exchange
        slices = [self.split.of(x.detach(), rank) for rank in range(exchange.comm.size)]
        shapes = [(count, *each.shape[1:]) for count, each in zip(exchange.sent_counts, slices, strict=True)]
        sizes = list(map(math.prod, shapes))
        parts = rows.empty((sum(sizes),), x).split(sizes)  # in one buffer, as the collective takes them
        for each, index, part, shape in zip(slices, exchange.sent, parts, shapes, strict=True):
            if len(part):
                rows.take(each, index, part.view(shape))
        self.pending = [exchange.comm.post(exchange.label, parts, x)]
        return x.new_empty(0)

    def receive_rows(self, _: Tensor) -> Tensor:
        exchange = self.exchange
        shape = self.split.of(torch.empty((0, *self.row_shape), device="meta"), exchange.comm.rank).shape[1:]
        return rows.joined(self.pending.pop().wait()).view(sum(exchange.counts), *shape).detach()

    def send_copies(self, copies: Tensor) -> Tensor:
        exchange = self.exchange
        parts = copies.detach().contiguous().split(list(exchange.counts))
        self.pending = [exchange.comm.post(exchange.label, parts, copies)]
        return copies.new_empty(0)

    def receive_copies(self, _: Tensor) -> Tensor:
        parts = self.pending.pop().wait()
        exchange = self.exchange
        total = rows.empty((exchange.rows, *self.row_shape), parts[0]).zero_()
        for rank, (index, count) in enumerate(zip(exchange.sent, exchange.sent_counts, strict=True)):
            if count:
                into = self.split.of(total, rank)
                rows.add(into, index, parts[rank].view(count, *into.shape[1:]))
        return total


def all_reduce(comm: Communicator, part: Tensor) -> Tensor:
    """The sum of the workers' parts, on all of them."""
    transpose = functools.partial(all_reduce, comm)
    return LinearMap.apply(to_plain(part), lambda own: comm.all_reduce(own).detach(), transpose)
