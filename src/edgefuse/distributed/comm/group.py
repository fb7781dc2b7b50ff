"""Collectives among the workers that are training. Sums are taken in rank order, so all get the same bits."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.distributed.comm.messages import Kind, Message, as_payload
from edgefuse.distributed.comm.network import Network

_SCATTERED_BYTES = 256 << 10  # from here on a sum saves more in bytes than its second round costs


@dataclass(frozen=True)
class Pending:
    """An exchange that has been sent, and whose other half may still be on its way."""

    group: "Group"
    tag: tuple[int, int, int]
    label: str
    own: Tensor | None
    expected: Sequence[bool]
    dtype: torch.dtype
    device: torch.device
    sent: int  # bytes
    started: float = field(default_factory=time.perf_counter)
    transfers: list[float] = field(default_factory=list)  # the seconds that each arrival took

    @watch.point("exchange")
    def wait(self) -> list[Tensor]:
        """A flat tensor from each rank, which is empty where none was expected."""
        group, parts = self.group, []
        for rank, is_expected in enumerate(self.expected):
            part = self.own if rank == group.rank else None
            if rank != group.rank and is_expected:
                message = group.receive(rank, self.tag, self.label)
                self.transfers.append(message.seconds)
                part = message.payload.view(self.dtype).to(self.device) if len(message.payload) else None
            parts.append(
                torch.empty(0, dtype=self.dtype, device=self.device) if part is None else part.reshape(-1)
            )
        return parts


class Group:
    def __init__(
        self, network: Network, members: Sequence[int], epoch: int, check: Callable[[int], None]
    ) -> None:
        """`check(worker)` raises if there is no point in waiting for that worker any longer."""
        self.network, self._check = network, check
        self.best_rate = 0.0  # bytes a second out of a worker, once measured
        self.is_open = False  # the members are inside a call
        self.scans = False  # whether to look for the first message that is not finite
        self.regroup(members, epoch)

    def regroup(self, members: Sequence[int], epoch: int) -> None:
        self.members, self.epoch = list(members), epoch
        self.rank, self.size = self.members.index(self.network.number), len(self.members)
        self.begin(0)

    def begin(self, call: int) -> None:
        self.call, self._turn, self.first_nan = call, 0, 0
        self.waited, self.is_waiting, self.last_post = 0.0, False, time.monotonic()
        self.sent: Counter[str] = Counter()  # bytes, by label
        self.rounds: Counter[str] = Counter()
        self.network.forget((self.epoch, call))

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self._turn

    def post(
        self, label: str, parts: Sequence[Tensor | None], like: Tensor, expected: Sequence[bool] | None = None
    ) -> Pending:
        """Sends each rank its part, which nobody may change afterwards."""
        self._turn, self.last_post = self._turn + 1, time.monotonic()
        if self.scans and not (
            self.first_nan or all(part is None or part.isfinite().all() for part in parts)
        ):
            self.first_nan = self._turn
        tag, sent = (self.epoch, self.call, self._turn), 0
        for rank, part in enumerate(parts):
            if part is not None and rank != self.rank:
                flat = part.detach().cpu().reshape(-1)
                payload = flat.contiguous().view(torch.uint8) if len(flat) > 1 else _bytes_of_few(flat)
                self.network.send(
                    Message(Kind.DATA, self.network.number, self.members[rank], payload, tag, _code(label))
                )
                sent += len(payload)
        self.sent[label] += sent
        self.rounds[label] += 1
        expected = [True] * self.size if expected is None else expected
        return Pending(self, tag, label, parts[self.rank], expected, like.dtype, like.device, sent)

    def receive(self, rank: int, tag: tuple[int, int, int], label: str) -> Message:
        network, origin, started = self.network, self.members[rank], time.perf_counter()
        self.is_waiting = True
        message = network.wait(lambda: network.mail.pop((origin, *tag), None) or self._check(origin))
        self.waited, self.is_waiting = self.waited + time.perf_counter() - started, False
        assert message is not None
        if message.label != _code(label):
            raise RuntimeError(
                f"{network.name} and {network.workers[origin].name} are not running the same code: every worker "
                "must make the same calls, so branch only on values of the whole graph, and never on the rank"
            )
        return message

    def gather(self, tensor: Tensor, label: str = "other") -> list[Tensor]:
        """Every rank's tensor, flat."""
        return self.post(label, [tensor.detach().clone()] * self.size, tensor).wait()

    def share(self, value: Any, label: str = "other") -> list[Any]:
        """Every rank's value, which JSON can hold."""
        parts = self.gather(as_payload(json.dumps(value).encode()), label)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def broadcast(self, make: Callable[[], bytes], root: int) -> bytes:
        payload = as_payload(make() if self.rank == root else b"")
        parts = [payload if self.rank == root else None] * self.size
        pending = self.post("state", parts, payload, [rank == root for rank in range(self.size)])
        return pending.wait()[root].numpy().tobytes()

    def sum(self, tensor: Tensor, label: str = "sums") -> Tensor:
        if self.size <= 2 or tensor.nbytes < _SCATTERED_BYTES:
            return _added(self.gather(tensor, label)).view(tensor.shape)
        shares = tensor.detach().reshape(-1).clone().tensor_split(self.size)
        mine = _added(self.post(label, shares, tensor).wait())
        return torch.cat(self.gather(mine, label)).view(tensor.shape)


def summed_bytes(size: int, workers: int) -> float:
    """What one worker sends to sum a tensor of `size` bytes."""
    return size * (workers - 1) * (1 if workers <= 2 or size < _SCATTERED_BYTES else 2 / workers)


def _code(label: str) -> int:
    return zlib.crc32(label.encode())


def _bytes_of_few(flat: Tensor) -> Tensor:
    """With one element or none, a tensor counts as contiguous whatever its stride."""
    return flat.new_empty(len(flat)).copy_(flat).view(torch.uint8)


def _added(parts: list[Tensor]) -> Tensor:
    dtype = parts[0].dtype
    total = parts[0].to(
        torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype, copy=True
    )
    for part in parts[1:]:
        total += part
    return total.to(dtype)
