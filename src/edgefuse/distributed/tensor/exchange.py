"""Differentiable exchanges of rows between workers, which `placement.py` and the rules build on.

The workers' objectives add up to the model's. So the gradient of a copy goes back to the original, to be added there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from edgefuse.backends.cpu import rows
from edgefuse.distributed.comm.communicator import Communicator, Pending
from edgefuse.frontend.lazy.entry import to_plain


@dataclass(frozen=True)
class FeatureSplit:
    """Rank r gets slice r % `slices` of dimension `axis`."""

    slices: int = 1
    axis: int = 0

    def of(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor if self.slices == 1 else tensor.tensor_split(self.slices, self.axis)[rank % self.slices]


UNSPLIT = FeatureSplit()


@dataclass(frozen=True)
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
        handle = _Send.apply(to_plain(x), transfer)  # an empty tensor that orders the two halves in backward
        return lambda: _Receive.apply(handle, transfer)

    def pull(self, x: Tensor, split: FeatureSplit = UNSPLIT) -> Tensor:
        return self.start(x, split)()

    def push(self, copies: Tensor, row_shape: Sequence[int], split: FeatureSplit = UNSPLIT) -> Tensor:
        """The transpose of `pull`: for each of our rows, the sum of its copies."""
        return _Push.apply(copies, _Transfer(self, split, tuple(row_shape)))


@dataclass
class _Transfer:
    exchange: Exchange
    split: FeatureSplit
    row_shape: tuple[int, ...]
    pending: Pending | None = None

    def send_rows(self, x: Tensor) -> None:
        exchange = self.exchange
        parts: list[Tensor | None] = []
        for rank, (index, count) in enumerate(zip(exchange.sent, exchange.sent_counts, strict=True)):
            parts.append(rows.take(self.split.of(x.detach(), rank), index) if count else None)
        self.pending = exchange.comm.post(exchange.label, parts, x, list(map(bool, exchange.counts)))

    def _arrived(self) -> list[Tensor]:
        pending, self.pending = self.pending, None
        assert pending is not None
        return pending.wait()

    def receive_rows(self) -> Tensor:
        parts = self._arrived()
        exchange = self.exchange
        shape = self.split.of(torch.empty((0, *self.row_shape), device="meta"), exchange.comm.rank).shape[1:]
        if sum(map(bool, exchange.counts)) == 1:
            return max(parts, key=len).view(sum(exchange.counts), *shape).detach()
        out = rows.empty((sum(exchange.counts), *shape), parts[0])
        for into in out.split(list(exchange.counts)):  # each part is freed as soon as it is copied
            into.copy_(parts.pop(0).view(into.shape))
        return out

    def send_copies(self, copies: Tensor) -> None:
        exchange = self.exchange
        parts = [part if len(part) else None for part in copies.detach().split(list(exchange.counts))]
        expected = list(map(bool, exchange.sent_counts))
        self.pending = exchange.comm.post(exchange.label, parts, copies, expected)

    def receive_copies(self) -> Tensor:
        parts = self._arrived()
        exchange = self.exchange
        total = rows.empty((exchange.rows, *self.row_shape), parts[0]).zero_()
        for rank, (index, count) in enumerate(zip(exchange.sent, exchange.sent_counts, strict=True)):
            if count:
                into = self.split.of(total, rank)
                rows.add(into, index, parts[rank].view(count, *into.shape[1:]))
        return total


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.send_rows(x)
        return x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.receive_copies(), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.receive_rows()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.send_copies(to_plain(gradient))
        return gradient.new_empty(0), None


class _Push(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.send_copies(copies)
        return transfer.receive_copies()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.send_rows(to_plain(gradient))
        return ctx.transfer.receive_rows(), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        return comm.all_reduce(part).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.comm), None


def all_reduce(comm: Communicator, part: Tensor) -> Tensor:
    """The sum of the workers' parts, on all of them."""
    return _AllReduce.apply(to_plain(part), comm)
