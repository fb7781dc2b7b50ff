"""Collectives among the members of the job, which sharded tensors and the health checks call.

Each is an all-to-all on the view's process group, or on the links while one of them must be avoided. Sums are taken in
rank order, so all workers get the same bits by either way.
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
from edgefuse.distributed.comm.collectives import Collectives
from edgefuse.distributed.comm.messages import Kind, Message, Tag, as_payload
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.state import bytes_of

T = TypeVar("T")

_MIN_REDUCE_SCATTER_BYTES = 256 << 10  # from here on a reduce-scatter saves more than its second round costs
_CHECK_SECONDS = 0.05  # between two looks at whether a wait is in vain
_MAX_BROADCAST_BYTES = 16 << 20  # in one round, since the root holds a copy for each rank


@dataclass(frozen=True)
class Pending:
    """An exchange that has been sent, and whose other half may still be on its way."""

    comm: "Communicator"
    tag: Tag
    label: str
    parts: list[Tensor]  # flat, and so far empty but for our own
    started: float = field(default_factory=time.perf_counter)
    transfers: list[float] = field(default_factory=list)  # the seconds that each arrival took

    @watch.point("exchange")
    def wait(self) -> list[Tensor]:
        """A flat tensor from each rank, which is empty where none was sent."""
        parts = list(self.parts)
        for rank, message in self.comm.receive(self.tag, self.label).items():
            self.transfers.append(message.seconds)
            if len(message.payload):
                parts[rank] = message.payload.view(parts[rank].dtype).to(parts[rank].device)
        return parts


class Communicator:
    def __init__(
        self, network: Network, members: Sequence[int], epoch: int, check: Callable[[int], None]
    ) -> None:
        """`check(worker)` raises if there is no point in waiting for that worker any longer."""
        self.network = network
        self._check = check
        self.collectives: Collectives | None = None  # None for a single member, and while data is relayed
        self.best_rate = 0.0  # bytes a second out of a worker, once measured
        self.is_open = False  # the members are inside a call
        self.is_waiting = False
        self.scans_for_nan = False  # whether to look for the first message that is not finite
        self.regroup(members, epoch)

    def regroup(self, members: Sequence[int], epoch: int) -> None:
        self.close()
        self.members = list(members)
        self.epoch = epoch
        self.rank = self.members.index(self.network.number)
        self.size = len(self.members)
        if self.size > 1 and not self.network.next_hops:
            self.collectives = Collectives(self.network, members, epoch)
        self.begin(0)

    def close(self) -> None:
        if self.collectives:
            self.collectives.close()
        self.collectives = None

    def begin(self, call: int) -> None:
        self.call = call
        self._turn = 0  # how many collectives this call has started
        self.first_nan = 0  # the first of them to send a NaN, if `scans_for_nan`
        self.waited_seconds = 0.0
        self.last_post = time.monotonic()
        self.sent_bytes: Counter[str] = Counter()  # by label
        self.rounds: Counter[str] = Counter()
        self.network.forget((self.epoch, call))

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self._turn

    def post(self, label: str, parts: Sequence[Tensor | None], like: Tensor) -> Pending:
        """Starts an all-to-all, which every member must. It sends each rank its part, which nobody may then change."""
        self._turn += 1
        self.last_post = time.monotonic()
        is_scanning = self.scans_for_nan and not self.first_nan
        if is_scanning and not all(part is None or part.isfinite().all() for part in parts):
            self.first_nan = self._turn
        tag = (self.epoch, self.call, self._turn)
        nothing = torch.empty(0, dtype=like.dtype, device=like.device)
        flat = [nothing if part is None else part.detach().reshape(-1) for part in parts]
        kept = [part if rank == self.rank else nothing for rank, part in enumerate(flat)]
        flat[self.rank] = nothing
        largest = max(part.nbytes for part in flat)
        outgoing = [
            Message(Kind.DATA, self.network.number, target, _bytes(part), tag, _code(label), largest)
            for target, part in zip(self.members, flat, strict=True)
        ]
        if self.collectives:
            self.collectives.send(outgoing)
        else:
            for message in outgoing[: self.rank] + outgoing[self.rank + 1 :]:
                self.network.link_towards(message.target).send(message)
        self.sent_bytes[label] += sum(part.nbytes for part in flat)
        self.rounds[label] += 1
        return Pending(self, tag, label, kept)

    def receive(self, tag: Tag, label: str) -> dict[int, Message]:
        """The message of each other rank."""
        network = self.network
        keys = {rank: (origin, *tag) for rank, origin in enumerate(self.members) if rank != self.rank}
        started = time.perf_counter()
        self.is_waiting = True
        try:
            with network.changed:
                while not network.wait(
                    lambda: all(key in network.mail for key in keys.values()), _CHECK_SECONDS
                ):
                    for origin, *_ in set(keys.values()) - network.mail.keys():
                        self._check(origin)
                arrived = {rank: network.mail.pop(key) for rank, key in keys.items()}
        finally:
            self.is_waiting = False
        self.waited_seconds += time.perf_counter() - started
        for message in arrived.values():
            if message.label != _code(label):
                raise RuntimeError(
                    f"{network.name} and {network.workers[message.origin].name} are not running the same code: "
                    "every worker must make the same calls, so branch only on values of the whole graph, and never on "
                    "the rank"
                )
        return arrived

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
        pieces: list[bytes] = []
        while not pieces or len(pieces[-1]) == _MAX_BROADCAST_BYTES:
            piece = payload[len(pieces) * _MAX_BROADCAST_BYTES :][:_MAX_BROADCAST_BYTES]
            pieces.append(self.post("state", [piece] * self.size, piece).wait()[root].numpy().tobytes())
        return b"".join(pieces)

    def all_reduce(self, tensor: Tensor, label: str = "sums") -> Tensor:
        if is_summed_whole(tensor.nbytes, self.size):
            return _added(self.all_gather(tensor, label)).view(tensor.shape)
        shares = tensor.detach().reshape(-1).clone().tensor_split(self.size)
        mine = _added(self.post(label, shares, tensor).wait())
        return torch.cat(self.all_gather(mine, label)).view(tensor.shape)


def is_summed_whole(size: int, workers: int) -> bool:
    """Whether every worker gets each tensor of `size` bytes whole. Otherwise each adds up one slice of them."""
    return workers <= 2 or size < _MIN_REDUCE_SCATTER_BYTES


def all_reduce_bytes(size: int, workers: int) -> float:
    """What one worker sends to sum a tensor of `size` bytes."""
    return size * (workers - 1) * (1 if is_summed_whole(size, workers) else 2 / workers)


def _bytes(flat: Tensor) -> Tensor:
    return bytes_of(flat) if flat.is_cpu else flat.contiguous().view(torch.uint8)


def _code(label: str) -> int:
    return zlib.crc32(label.encode())


def _added(parts: list[Tensor]) -> Tensor:
    dtype = parts[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total = parts[0].to(wide, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(dtype)
