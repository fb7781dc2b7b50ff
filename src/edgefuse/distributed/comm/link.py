"""One link: a torch process group of just two workers. `Network` opens one to each peer.

A torch group cannot shrink, and one failure breaks all of it. With one for each pair, a fault costs only its own link.
Two threads do all the waiting, so the training thread never blocks in the back end.
"""

import queue
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.distributed.comm import messages
from edgefuse.distributed.comm.messages import Kind, Message
from edgefuse.distributed.comm.rendezvous import Worker

_CHUNK_BYTES = 1 << 20  # so that a slow link shows progress long before the time-out
_REDIAL_SECONDS = 0.5


def _pair_group(store: dist.Store, rank: int, address: str, timeout: timedelta) -> Any:
    """All that is particular to gloo. The rest needs only `send` and `recv`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._threads = 1
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, 2, options)


class Link:
    """Connects, and connects again after any failure, until it is closed."""

    def __init__(
        self,
        own: Worker,
        peer: Worker,
        timeout: float,
        on_message: Callable[["Link", Message], None],
        on_change: Callable[[], None],
    ) -> None:
        self.own = own
        self.peer = peer
        self._timeout = timedelta(seconds=timeout)
        self._on_message = on_message
        self._on_change = on_change
        self._outbox: queue.SimpleQueue[Message] | None = None
        self._side = int(own.number > peer.number)  # our rank in the pair
        self._joined = 0  # the number of the last connection attempt that we took part in
        self._closed = threading.Event()
        self._goodbye = Message(Kind.BYE, own.number, peer.number, messages.as_payload(b""))
        self.failures = 0
        self.has_left = False  # the peer said goodbye
        self.refuses = False  # the peer's machine answers, and says that the worker is not there
        # Set by a drill. It takes what is to be sent and whether that is data, and returns what arrives.
        self.tamper: Callable[[Tensor, bool], Tensor] | None = None
        self._is_proven = False  # something has arrived on this connection
        self._store: dist.Store | None = None
        self._thread = threading.Thread(target=self._run, name=f"edgefuse link to {peer.name}", daemon=True)

    def open(self) -> None:
        self._thread.start()

    @property
    def is_up(self) -> bool:
        return self._outbox is not None and self._is_proven

    def send(self, message: Message) -> None:
        """Returns at once. A message is lost if the link goes down, which both ends notice."""
        if (outbox := self._outbox) is not None:
            outbox.put(message)

    def close(self) -> None:
        self._closed.set()
        self.send(self._goodbye)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        while not (self._closed.is_set() or self.has_left):
            try:
                group = self._connect()
            except (OSError, RuntimeError):
                self._store = None
                self._closed.wait(_REDIAL_SECONDS if self.failures else 0.05)
                continue
            if group is None:
                continue
            self._outbox = outbox = queue.SimpleQueue[Message]()
            sender = threading.Thread(target=self._send_all, args=(group, outbox), daemon=True)
            sender.start()
            self._on_change()
            if self._closed.is_set():
                self.close()
            try:
                self._receive_all(group)
                self.has_left = True
            except (RuntimeError, ValueError, MemoryError):
                self.failures += self._is_proven
            self._outbox = None
            self._is_proven = False
            outbox.put(self._goodbye)
            self._on_change()
            sender.join(self._timeout.total_seconds())
            del group

    def _connect(self) -> Any:
        """The higher worker dials the lower one's store, and each attempt has a number of its own."""
        try:
            socket.create_connection((self.peer.address, self.peer.port), 1.0).close()
            self.refuses = False
        except OSError as error:
            self.refuses = isinstance(error, ConnectionRefusedError)
            raise
        host, caller = (self.peer, self.own) if self._side else (self.own, self.peer)
        store = self._store = self._store or dist.TCPStore(
            host.address, host.port, timeout=self._timeout, wait_for_workers=False
        )
        call = store.add(f"calls/{caller.number}", self._side)
        for _ in range(0 if self._side else 100):
            if call > self._joined or self._closed.wait(0.02):
                break
            call = store.add(f"calls/{caller.number}", 0)
        if call == self._joined:
            return None
        self._joined = call
        pair = dist.PrefixStore(f"{caller.number}/{call}", store)
        # Gloo would wait many times longer, and loudly, for a peer that never comes.
        for stage in ("here", "ready"):
            pair.set(f"{stage}/{self._side}", "")
            deadline = time.monotonic() + self._timeout.total_seconds()
            while not pair.check([f"{stage}/{1 - self._side}"]):
                superseded = store.add(f"calls/{caller.number}", 0) != call
                if self._closed.wait(0.01) or superseded or time.monotonic() > deadline:
                    return None
        return _pair_group(pair, self._side, self.own.address, self._timeout)

    def _send_all(self, group: Any, outbox: "queue.SimpleQueue[Message]") -> None:
        try:
            while self._send(group, outbox.get()) is not Kind.BYE:
                pass
        except RuntimeError:
            pass  # the receiving thread fails too, and reports it

    def _send(self, group: Any, message: Message) -> Kind:
        parts = [message.frame()]
        if len(message.payload) > messages.INLINE_BYTES:
            parts += message.payload.split(_CHUNK_BYTES)
        tamper = self.tamper or (lambda part, _: part)
        is_data = message.kind is not Kind.HEARTBEAT
        arriving = (tamper(part, is_data and at > 0) for at, part in enumerate(parts))
        for work in [group.send([part], 1 - self._side, 0) for part in arriving]:
            work.wait(self._timeout)
        return message.kind

    def _receive_all(self, group: Any) -> None:
        frame = torch.empty(messages.FRAME_BYTES, dtype=torch.uint8, device="cpu")
        while True:
            group.recv([frame], 1 - self._side, 0).wait(self._timeout)
            if not self._is_proven:
                self._is_proven = True
                self._on_change()
            if self._receive(group, *messages.from_frame(frame)) is Kind.BYE:
                return

    def _receive(self, group: Any, message: Message, size: int) -> Kind:
        started = time.perf_counter()
        if size > messages.INLINE_BYTES:
            message.payload = memory.empty((size,), torch.uint8)
            chunks = message.payload.split(_CHUNK_BYTES)
            for work in [group.recv([chunk], 1 - self._side, 0) for chunk in chunks]:
                work.wait(self._timeout)
        message.seconds = time.perf_counter() - started
        message.is_intact = messages.digest_of(message.payload) == message.digest
        if message.kind is not Kind.BYE:
            self._on_message(self, message)
        return message.kind
