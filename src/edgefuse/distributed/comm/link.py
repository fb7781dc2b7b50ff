"""One link: a TCP connection between two workers, for heartbeats, tests and relays. `Network` has one to each peer."""

import contextlib
import itertools
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.distributed.comm import messages
from edgefuse.distributed.comm.messages import Kind, Message
from edgefuse.distributed.comm.rendezvous import Worker

_CHUNK_BYTES = 1 << 20  # so that a slow link shows progress long before the time-out
_REDIAL_SECONDS = 0.5


class Link:
    """Its thread connects, and connects again after any failure, until it is closed."""

    def __init__(
        self, own: Worker, peer: Worker, timeout: float, on_event: Callable[[int, Message | None], None]
    ) -> None:
        """`on_event` gets the peer's number with each message, and with None when the link goes up or down."""
        self.own = own
        self.peer = peer
        self._timeout = timeout
        self._on_event = on_event
        self._outbox: queue.SimpleQueue[Message] | None = None
        self._arrivals = deque[float](maxlen=64)  # when the last messages came
        self._is_closed = False
        self.accepted = queue.SimpleQueue[socket.socket | None]()  # what the peer has dialled
        self.is_up = False  # something has arrived on this connection
        self.failures = 0
        self.is_silent = False  # it timed out, and nothing has arrived since
        self.has_left = False  # the peer said goodbye
        self.refuses = False  # the peer's machine answers, and says that the worker is not there
        # A drill replaces it. It takes what is to be sent and whether that is data, and returns what arrives.
        self.tamper: Callable[[Tensor, bool], Tensor] = lambda part, _: part
        self.thread = threading.Thread(target=self._run, name=f"edgefuse link to {peer.name}", daemon=True)

    def send(self, message: Message) -> None:
        """Returns at once. A message is lost if the link goes down, which both ends notice."""
        if (outbox := self._outbox) is not None:
            outbox.put(message)

    def close(self) -> None:
        self._is_closed = True
        self.accepted.put(None)
        self.send(Message(Kind.BYE, self.own.number, self.peer.number))

    def longest_silence(self, seconds: float) -> float:
        """Within the last so many seconds."""
        now = time.monotonic()
        times = [now - seconds, *(at for at in list(self._arrivals) if at > now - seconds), now]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def _run(self) -> None:
        while not (self._is_closed or self.has_left):
            if connection := self._connect():
                with connection:
                    self._serve(connection)
                time.sleep(0 if self.has_left else _REDIAL_SECONDS / 10)

    def _connect(self) -> socket.socket | None:
        """The higher worker dials. The lower one does so only to learn whether the other is still there."""
        try:
            connection = socket.create_connection((self.peer.address, self.peer.link_port), 1.0)
            self.refuses = False
            if self.own.number > self.peer.number:
                connection.sendall(self.own.greeting)
                return connection
            connection.close()
        except OSError as error:
            self.refuses = isinstance(error, ConnectionRefusedError)
        with contextlib.suppress(queue.Empty):
            return self.accepted.get(timeout=_REDIAL_SECONDS)
        return None

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(self._timeout)
        outbox = self._outbox = queue.SimpleQueue[Message]()
        sender = threading.Thread(target=self._send_all, args=(connection, outbox), daemon=True)
        sender.start()
        self._on_event(self.peer.number, None)
        if self._is_closed:
            self.close()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._receive(connection) is not Kind.BYE:
                pass
            self.has_left = True
        except (OSError, ValueError, RuntimeError) as error:
            self.is_silent |= isinstance(error, TimeoutError)
            self.failures += self.is_up
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._outbox = None
        self.is_up = False
        outbox.put(Message(Kind.BYE, self.own.number, self.peer.number))
        self._on_event(self.peer.number, None)
        sender.join(self._timeout if self.has_left else _REDIAL_SECONDS)

    def _send_all(self, connection: socket.socket, outbox: "queue.SimpleQueue[Message]") -> None:
        with contextlib.suppress(OSError):  # the receiving thread fails too, and reports it
            while self._send(connection, outbox.get()) is not Kind.BYE:
                pass

    def _send(self, connection: socket.socket, message: Message) -> Kind:
        connection.sendall(self.tamper(message.frame(), False).numpy().data)
        if len(message.payload) > messages.INLINE_BYTES:
            for chunk in message.payload.split(_CHUNK_BYTES):
                connection.sendall(self.tamper(chunk.cpu(), message.kind is not Kind.HEARTBEAT).numpy().data)
        return message.kind

    def _receive(self, connection: socket.socket) -> Kind:
        message, size = messages.from_head(_read(connection, messages.HEAD_BYTES).numpy().tobytes())
        if not self.is_up:
            self.is_up = True
            self.is_silent = False
            self._on_event(self.peer.number, None)
        started = time.monotonic()
        self._arrivals.append(started)
        message.fill(_read(connection, size), time.monotonic() - started)
        if message.kind is not Kind.BYE:
            self._on_event(self.peer.number, message)
        return message.kind


def _read(connection: socket.socket, size: int) -> Tensor:
    data = memory.empty((size,), torch.uint8)
    rest = data.numpy().data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the other end has closed the link")
        rest = rest[count:]
    return data
