"""Collectives among the members of the job, which sharded tensors and the health checks call.

Sums are taken in rank order, so all workers get the same bits.
"""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.distributed.comm import wire
from edgefuse.distributed.comm.messages import Kind, Message, as_payload
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.state import bytes_of

T = TypeVar("T")

_MIN_REDUCE_SCATTER_BYTES = 256 << 10  # from here on a reduce-scatter saves more than its second round costs


@dataclass(frozen=True)
class Pending:
    """An exchange that has been sent, and whose other half may still be on its way."""

    comm: "Communicator"
    tag: tuple[int, int, int]
    label: str
    own: Tensor | None
    expected: Sequence[bool]
    dtype: torch.dtype
    device: torch.device
    started: float = field(default_factory=time.perf_counter)
    transfers: list[float] = field(default_factory=list)  # the seconds that each arrival took

    @watch.point("exchange")
    def wait(self) -> list[Tensor]:
        """A flat tensor from each rank, which is empty where none was expected."""
        comm = self.comm
        parts = []
        nothing = torch.empty(0, dtype=self.dtype, device=self.device)
        for rank, is_expected in enumerate(self.expected):
            part = self.own if rank == comm.rank else None
            if rank != comm.rank and is_expected:
                message = comm.receive(rank, self.tag, self.label)
                self.transfers.append(message.seconds)
                part = message.payload.view(self.dtype).to(self.device) if len(message.payload) else None
            parts.append(nothing if part is None else part.reshape(-1))
        return parts


class Communicator:
    def __init__(
        self, network: Network, members: Sequence[int], epoch: int, check: Callable[[int], None]
    ) -> None:
        """`check(worker)` raises if there is no point in waiting for that worker any longer."""
        self.network = network
        self._check = check
        self.best_rate = 0.0  # bytes a second out of a worker, once measured
        self.is_open = False  # the members are inside a call
        self.scans_for_nan = False  # whether to look for the first message that is not finite
        self.regroup(members, epoch)

    def regroup(self, members: Sequence[int], epoch: int) -> None:
        self.members = list(members)
        self.epoch = epoch
        self.rank = self.members.index(self.network.number)
        self.size = len(self.members)
        self.begin(0)

    def begin(self, call: int) -> None:
        self.call = call
        self._turn = 0  # how many collectives this call has started
        self.first_nan = 0  # the first of them to send a NaN, if `scans_for_nan`
        self.waited_seconds = 0.0
        self.is_waiting = False
        self.last_post = time.monotonic()
        self.sent_bytes: Counter[str] = Counter()  # by label
        self.rounds: Counter[str] = Counter()
        self.network.forget((self.epoch, call))

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self._turn

    def post(
        self, label: str, parts: Sequence[Tensor | None], like: Tensor, expected: Sequence[bool] | None = None
    ) -> Pending:
        """Starts an all-to-all. It sends each rank its part, which nobody may change afterwards."""
        self._turn += 1
        self.last_post = time.monotonic()
        is_scanning = self.scans_for_nan and not self.first_nan
        if is_scanning and not all(part is None or part.isfinite().all() for part in parts):
            self.first_nan = self._turn
        tag = (self.epoch, self.call, self._turn)
        sent = 0
        for rank, part in enumerate(parts):
            if part is not None and rank != self.rank:
                payload = bytes_of(part)
                target = self.members[rank]
                self.network.send(Message(Kind.DATA, self.network.number, target, payload, tag, _code(label)))
                sent += len(payload)
        self.sent_bytes[label] += sent
        self.rounds[label] += 1
        expected = [True] * self.size if expected is None else expected
        return Pending(self, tag, label, parts[self.rank], expected, like.dtype, like.device)

    def receive(self, rank: int, tag: tuple[int, int, int], label: str) -> Message:
        network = self.network
        origin = self.members[rank]
        started = time.perf_counter()
        self.is_waiting = True
        message = network.wait(lambda: network.mail.pop((origin, *tag), None) or self._check(origin))
        self.waited_seconds += time.perf_counter() - started
        self.is_waiting = False
        assert message is not None
        if message.label != _code(label):
            raise RuntimeError(
                f"{network.name} and {network.workers[origin].name} are not running the same code: every worker "
                "must make the same calls, so branch only on values of the whole graph, and never on the rank"
            )
        return message

    def all_gather(self, tensor: Tensor, label: str = "other") -> list[Tensor]:
        """Every rank's tensor, flat."""
        return self.post(label, [tensor.detach().clone()] * self.size, tensor).wait()

    def all_gather_object(self, value: Any, label: str = "other") -> list[Any]:
        """Every rank's value, which JSON can hold."""
        parts = self.all_gather(as_payload(json.dumps(value).encode()), label)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def all_gather_record(self, record: T, label: str) -> list[T]:
        """Every rank's instance of a dataclass."""
        parts = self.all_gather(as_payload(wire.encode(record)), label)
        return [wire.decode(type(record), part.numpy().tobytes()) for part in parts]

    def broadcast(self, make: Callable[[], bytes], root: int) -> bytes:
        payload = as_payload(make() if self.rank == root else b"")
        parts = [payload if self.rank == root else None] * self.size
        pending = self.post("state", parts, payload, [rank == root for rank in range(self.size)])
        return pending.wait()[root].numpy().tobytes()

    def all_reduce(self, tensor: Tensor, label: str = "sums") -> Tensor:
        if self.size <= 2 or tensor.nbytes < _MIN_REDUCE_SCATTER_BYTES:
            return _added(self.all_gather(tensor, label)).view(tensor.shape)
        shares = tensor.detach().reshape(-1).clone().tensor_split(self.size)
        mine = _added(self.post(label, shares, tensor).wait())
        return torch.cat(self.all_gather(mine, label)).view(tensor.shape)


def all_reduce_bytes(size: int, workers: int) -> float:
    """What one worker sends to sum a tensor of `size` bytes."""
    return size * (workers - 1) * (1 if workers <= 2 or size < _MIN_REDUCE_SCATTER_BYTES else 2 / workers)


def _code(label: str) -> int:
    return zlib.crc32(label.encode())


def _added(parts: list[Tensor]) -> Tensor:
    dtype = parts[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total = parts[0].to(wide, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(dtype)
