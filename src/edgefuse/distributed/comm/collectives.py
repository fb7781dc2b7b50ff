"""The torch process group of one membership view, which carries all data while its links are sound.

One thread owns the group and does all the waiting, so the training thread never blocks in the back end.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.backends.cpu import rows
from edgefuse.distributed.comm import messages
from edgefuse.distributed.comm.messages import HEAD_BYTES, INLINE_BYTES, Kind, Message
from edgefuse.machine.collectives import backend_for

if TYPE_CHECKING:
    from edgefuse.distributed.comm.network import Network

_TIMEOUT = timedelta(hours=1)  # heartbeats, and not the back end, say when a wait is in vain
_MAX_CLOSING_SECONDS = 0.5


def backend_name(device: torch.device) -> str:
    """Tensors of any device but NCCL's go through host memory."""
    return "nccl" if backend_for(device) == "nccl" else "gloo"


def _new_backend(name: str, store: dist.Store, rank: int, size: int, address: str) -> Any:
    """Made directly, since `new_group` needs the default group, which is the script's and cannot shrink."""
    if name == "nccl":
        return dist.ProcessGroupNCCL(store, rank, size, _TIMEOUT)  # type: ignore[arg-type]
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _TIMEOUT
    options._threads = 1
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


class Collectives:
    def __init__(self, network: "Network", members: Sequence[int], epoch: int) -> None:
        self._network = network
        self._members = list(members)
        self._rank = self._members.index(network.number)
        self._name = f"{epoch} {self._members}"
        self._backends: dict[str, Any] = {}
        self._jobs = queue.SimpleQueue[tuple[list[Message], Tensor] | None]()
        self._is_closed = False
        self.failure = ""  # why the group is of no more use
        self._thread = threading.Thread(target=self._run, name="edgefuse collectives", daemon=True)
        self._thread.start()

    def send(self, outgoing: list[Message]) -> None:
        """Starts an all-to-all, with a message for each rank. What arrives goes to the network's mail."""
        payloads = rows.joined([each.payload for each in outgoing])
        if not payloads.is_cpu:  # the group's thread has another stream
            torch.get_device_module(payloads.device).current_stream(payloads.device).synchronize()
        self._jobs.put((outgoing, payloads))

    def close(self) -> None:
        """Gloo has no abort, but a receive that times out closes all its connections, which ends any wait."""
        self._is_closed = True
        self._jobs.put(None)
        for name, backend in list(self._backends.items()):
            for rank in set(range(len(self._members))) - {self._rank} if name == "gloo" else ():
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], rank, 0).wait(timedelta(milliseconds=1))
            if name == "nccl":
                backend.abort()
        with self._network.changed:
            self._network.changed.notify_all()
        self._thread.join(_MAX_CLOSING_SECONDS)

    def _run(self) -> None:
        try:
            while (job := self._jobs.get()) and not self._is_closed:
                self._exchange(*job)
                del job
        except Exception as error:
            self.failure = repr(error)
        self._backends.clear()

    def _backend(self, name: str) -> Any:
        """It forms once all members are there and linked, since nothing can interrupt a back end that connects."""
        if name not in self._backends:
            network = self._network
            key = f"{self._name} {name}"
            network.announce(groups=[f"{self._name} {each}" for each in (*self._backends, name)])

            def is_ready(number: int) -> bool:
                beat = network.heartbeats[number]
                return key in beat.groups and {number, *beat.links_up}.issuperset(self._members)

            network.wait(lambda: self._is_closed or all(map(is_ready, self._members)))
            if self._is_closed:
                raise ConnectionError("the group was closed before it formed")
            host = network.workers[self._members[0]]
            store = dist.TCPStore(host.address, host.store_port, timeout=_TIMEOUT, wait_for_workers=False)
            place = (self._rank, len(self._members), network.workers[network.number].address)
            self._backends[name] = _new_backend(name, dist.PrefixStore(key, store), *place)
        return self._backends[name]

    def _all_to_all(self, sent: Tensor, sizes: list[int], arriving: list[int], is_data: bool) -> list[Tensor]:
        """`alltoall_base` is `all_to_all_single` under the name that back ends have for it."""
        name = backend_name(sent.device)
        backend = self._backend(name)
        parts = list(sent.split(sizes))
        for rank, number in enumerate(self._members):
            if rank != self._rank:
                parts[rank] = self._network.links[number].tamper(
                    parts[rank], is_data and sizes[rank] > INLINE_BYTES
                )
        sent = rows.joined(parts).to(sent.device if name == "nccl" else "cpu")
        out = rows.empty((sum(arriving),), sent)
        backend.alltoall_base(out, sent, arriving, sizes, dist.AllToAllOptions()).wait()
        return list(out.split(arriving))

    def _exchange(self, outgoing: list[Message], payloads: Tensor) -> None:
        """Heads go first, in frames of one size, since a back end aborts on a size that it did not expect."""
        own = outgoing[self._rank]
        frames = torch.zeros(len(outgoing), HEAD_BYTES + INLINE_BYTES, dtype=torch.uint8, device="cpu")
        for into, message in zip(frames.numpy(), outgoing, strict=True):
            frame = message.frame().numpy()
            into[: len(frame)] = frame
        widths = [frames.shape[1]] * len(frames)
        while True:  # those who are still in a call that an exception has ended drop it, and come again
            arrived = self._all_to_all(frames.view(-1), widths, widths, False)
            incoming, sizes = zip(*map(self._head, self._members, arrived), strict=True)
            if any(each.tag > own.tag for each in incoming):
                return
            if all(each.tag == own.tag for each in incoming):
                break
        parts = [frame[HEAD_BYTES : HEAD_BYTES + size] for frame, size in zip(arrived, sizes, strict=True)]
        is_same_code = all(each.label == own.label for each in incoming)
        started = time.monotonic()
        if is_same_code and any(each.largest > INLINE_BYTES for each in incoming):
            parts = self._all_to_all(payloads, [len(each.payload) for each in outgoing], list(sizes), True)
        seconds = time.monotonic() - started
        for message, part in zip(incoming, parts, strict=True):
            if is_same_code:
                message.fill(part, seconds)
        with self._network.changed:
            for message in incoming:
                if message.origin != own.origin:
                    self._network.deliver(message.origin, message)

    def _head(self, sender: int, frame: Tensor) -> tuple[Message, int]:
        try:
            return messages.from_head(frame.numpy()[:HEAD_BYTES].tobytes())
        except ValueError:
            self._network.deliver(sender, Message(Kind.DATA, sender, self._network.number, is_intact=False))
            raise
