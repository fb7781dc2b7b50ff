"""Rows that travel between workers, differentiably.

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
from edgefuse.distributed.comm.group import Group, Pending
from edgefuse.frontend.entry import realise


@dataclass(frozen=True)
class Cut:
    """Rank r gets slice r % `slices` of dimension `axis`."""

    slices: int = 1
    axis: int = 0

    def of(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor if self.slices == 1 else tensor.tensor_split(self.slices, self.axis)[rank % self.slices]


WHOLE_ROWS = Cut()


@dataclass(frozen=True)
class Exchange:
    """Which of our `rows` each rank needs (all of them, for None), and how many of its own it sends us."""

    group: Group
    rows: int
    sent: Sequence[Tensor | None]
    counts: Sequence[int]
    label: str = "other"

    @property
    def sent_counts(self) -> list[int]:
        return [self.rows if index is None else len(index) for index in self.sent]

    def start(self, x: Tensor, cut: Cut = WHOLE_ROWS) -> Callable[[], Tensor]:
        """Sends our rows. The result waits for those of the others, which come in rank order.

        What is computed between the two hides the transfer, in backward too.
        """
        trip = _Trip(self, cut, tuple(x.shape[1:]))
        token = _Depart.apply(realise(x), trip)
        return lambda: _Arrive.apply(token, trip)

    def pull(self, x: Tensor, cut: Cut = WHOLE_ROWS) -> Tensor:
        return self.start(x, cut)()

    def push(self, copies: Tensor, row_shape: Sequence[int], cut: Cut = WHOLE_ROWS) -> Tensor:
        """The transpose of `pull`: for each of our rows, the sum of its copies."""
        return _Push.apply(copies, _Trip(self, cut, tuple(row_shape)))


@dataclass
class _Trip:
    exchange: Exchange
    cut: Cut
    row_shape: tuple[int, ...]
    pending: Pending | None = None

    def send_rows(self, x: Tensor) -> None:
        way, parts = self.exchange, list[Tensor | None]()
        for rank, (index, count) in enumerate(zip(way.sent, way.sent_counts, strict=True)):
            parts.append(rows.take(self.cut.of(x.detach(), rank), index) if count else None)
        self.pending = way.group.post(way.label, parts, x, list(map(bool, way.counts)))

    def _arrived(self) -> list[Tensor]:
        pending, self.pending = self.pending, None
        assert pending is not None
        return pending.wait()

    def receive_rows(self) -> Tensor:
        parts, way = self._arrived(), self.exchange
        shape = self.cut.of(torch.empty((0, *self.row_shape), device="meta"), way.group.rank).shape[1:]
        if sum(map(bool, way.counts)) == 1:
            return max(parts, key=len).view(sum(way.counts), *shape).detach()
        out = rows.empty((sum(way.counts), *shape), parts[0])
        for into in out.split(list(way.counts)):  # each part is freed as soon as it is copied
            into.copy_(parts.pop(0).view(into.shape))
        return out

    def send_copies(self, copies: Tensor) -> None:
        way = self.exchange
        parts = [part if len(part) else None for part in copies.detach().split(list(way.counts))]
        self.pending = way.group.post(way.label, parts, copies, list(map(bool, way.sent_counts)))

    def receive_copies(self) -> Tensor:
        parts, way = self._arrived(), self.exchange
        total = rows.empty((way.rows, *self.row_shape), parts[0]).zero_()
        for rank, (index, count) in enumerate(zip(way.sent, way.sent_counts, strict=True)):
            if count:
                into = self.cut.of(total, rank)
                rows.add(into, index, parts[rank].view(count, *into.shape[1:]))
        return total


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        trip.send_rows(x)
        return x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.receive_copies(), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.receive_rows()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.trip.send_copies(realise(gradient))
        return gradient.new_empty(0), None


class _Push(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        trip.send_copies(copies)
        return trip.receive_copies()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.trip.send_rows(realise(gradient))
        return ctx.trip.receive_rows(), None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.sum(part).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.group), None


def total(group: Group, part: Tensor) -> Tensor:
    """The sum of the workers' parts, on all of them."""
    return _Total.apply(realise(part), group)


def to_everyone(group: Group, counts: Sequence[int]) -> Exchange:
    return Exchange(group, counts[group.rank], [None] * group.size, counts)


def requested(group: Group, own_rows: int, wanted: Sequence[Tensor], label: str) -> Exchange:
    """Brings each rank's `wanted` rows here."""
    sent = [index.long() for index in group.post("other", wanted, wanted[0]).wait()]
    if any(len(index) and not 0 <= index.min() <= index.max() < own_rows for index in sent):
        raise RuntimeError("another worker asked for a row that this one does not hold")
    return Exchange(group, own_rows, sent, list(map(len, wanted)), label)


def delivered(group: Group, ranks: Tensor) -> Exchange:
    """Takes each of our rows to the rank that `ranks` gives for it."""
    sent = ranks.argsort(stable=True).split(torch.bincount(ranks, minlength=group.size).tolist())
    counts = group.post("other", [torch.tensor([len(index)]) for index in sent], ranks.long()).wait()
    return Exchange(group, len(ranks), sent, [int(count) for count in counts])
