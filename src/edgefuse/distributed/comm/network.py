"""One worker's links, its mail, and the last heartbeat of every worker. `Communicator` waits on it.

Heartbeats are forwarded round broken links, so workers can agree on a new membership view while links are down.
"""

import contextlib
import dataclasses
import itertools
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from edgefuse.distributed.comm import wire
from edgefuse.distributed.comm.heartbeat import Heartbeat, Progress
from edgefuse.distributed.comm.link import Link
from edgefuse.distributed.comm.messages import Kind, Message, as_payload
from edgefuse.distributed.comm.rendezvous import Rendezvous
from edgefuse.distributed.faults import Fault

T = TypeVar("T")

_BEAT_SECONDS = 0.5
_DISTRUST_SECONDS = 3.0  # after a damaged message, heartbeats are also forwarded round that link
_FIRST_CONTACT_SECONDS = 60.0


class Network:
    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self.workers = rendezvous.workers
        self.number = rendezvous.number
        self.name = self.workers[self.number].name
        self.timeout = timeout
        self._rendezvous = rendezvous  # which holds this worker's store and listening socket
        self.changed = threading.Condition()  # guards all that other threads write
        self.mail: dict[tuple[int, ...], Message] = {}  # by origin, then tag
        self.heartbeats = {worker.number: Heartbeat() for worker in self.workers}
        self.next_hops: dict[int, int] = {}  # by target; empty unless data is relayed over the links
        self.on_transfer: Callable[[Link, Message], None] = lambda *_: None
        self.resumed_at = 0.0  # when this process last woke from being stopped
        self.progress: Callable[[], Progress] = Progress
        self.on_beat: Callable[[], None] = lambda: None
        self.received: Counter[int] = Counter()  # messages, by link
        self._errors: Counter[tuple[Fault, int]] = Counter()
        self._heard: dict[int, float] = {}  # when each worker's last heartbeat came
        self._damaged: dict[int, float] = {}  # when each link last delivered a damaged message
        self._tests = itertools.count(1)
        self._links_changed = threading.Event()
        self._is_closed = False
        own = self.workers[self.number]
        self.links = {
            peer.number: Link(own, peer, timeout, self.deliver) for peer in self.workers if peer != own
        }
        for link in self.links.values():
            link.thread.start()
        for job in (self._accept, self._beat) if self.links else ():
            threading.Thread(target=job, name=f"edgefuse{job.__name__}", daemon=True).start()

    def await_links(self) -> None:
        """Waits until all are up. One that stays down is no obstacle if others lead round it."""
        started = time.monotonic()

        def is_settled() -> bool:
            waited = time.monotonic() - started
            reached = waited > self.timeout and all(map(self.hears, self.links))
            are_all_up = all(link.is_up for link in self.links.values())
            return are_all_up or reached or waited > _FIRST_CONTACT_SECONDS

        self.wait(is_settled)
        self.announce(links_at_start=[peer for peer, link in self.links.items() if link.is_up])
        if absent := [self.workers[peer] for peer in self.links if not self.hears(peer)]:
            raise ConnectionError(
                f"{self.name} cannot reach {absent[0].name} at {absent[0].address}; allow TCP between the workers "
                "on all ports, or choose another interface with GLOO_SOCKET_IFNAME"
            )

    def is_first_here(self, numbers: Iterable[int]) -> bool:
        """Whether this is the lowest of these workers on this machine."""
        address = self.workers[self.number].address
        here = [number for number in numbers if self.workers[number].address == address]
        return self.number == min(here, default=self.number)

    def was_linked(self, one: int, other: int) -> bool:
        """Whether both ends found their link up at the start."""
        beats = self.heartbeats
        self.wait(lambda: all(beats[n].links_at_start is not None for n in (one, other)), 2 * self.timeout)
        return all(b in (beats[a].links_at_start or ()) for a, b in ((one, other), (other, one)))

    def wait(self, ready: Callable[[], T | None], seconds: float = float("inf")) -> T | None:
        """The first true result of `ready`, which runs with the lock held; None after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.changed:
            while not (result := ready()):
                if time.monotonic() >= deadline:
                    return None
                self.changed.wait(min(0.1, max(deadline - time.monotonic(), 0)))
        return result

    def link_towards(self, target: int) -> Link:
        return self.links[self.next_hops.get(target, target)]

    def announce(self, **changes: Any) -> None:
        """Changes these fields of this worker's heartbeat, and sends it to everyone."""
        with self.changed:
            now = time.monotonic()
            self._errors |= Counter({(Fault.CUT_LINK, n): link.failures for n, link in self.links.items()})
            up = [peer for peer, link in self.links.items() if link.is_up]
            own = self.heartbeats[self.number] = dataclasses.replace(
                self.heartbeats[self.number],
                version=self.heartbeats[self.number].version + 1,
                links_up=up,
                links_clean=[peer for peer in up if now - self._damaged.get(peer, -now) > _DISTRUST_SECONDS],
                links_silent=[peer for peer, link in self.links.items() if link.is_silent],
                link_errors=dict(self._errors),
                progress=self.progress(),
                **changes,
            )
            payload = as_payload(wire.encode(own))
            for peer, link in self.links.items():
                link.send(Message(Kind.HEARTBEAT, self.number, peer, payload))
            self.changed.notify_all()

    def hears(self, peer: int) -> bool:
        """Whether that worker is alive, as far as anyone whom we hear can tell."""
        fresh = time.monotonic() - self.timeout
        garbled = {other for other, at in self._damaged.items() if at > fresh > self._heard.get(other, 0)}
        reached = {self.number}
        frontier = [other for other, link in self.links.items() if link.is_up and other not in garbled]
        while frontier and peer not in reached:
            reached.update(frontier)
            onward = (other for known in frontier for other in self.heartbeats[known].links_up)
            frontier = [other for other in set(onward) - reached if self._heard.get(other, fresh) > fresh]
        return peer in reached

    def test(self, peer: int, payload: Tensor, seconds: float) -> tuple[float, bool] | None:
        """The time until the link's other end answered, and whether it got `payload` intact."""
        tag = (-1, -1, next(self._tests))
        started = time.perf_counter()
        self.links[peer].send(Message(Kind.TEST, self.number, peer, payload, tag))
        self.wait(lambda: (peer, *tag) in self.mail or not self.links[peer].is_up, seconds)
        with self.changed:
            answer = self.mail.pop((peer, *tag), None)
        return None if answer is None else (time.perf_counter() - started, bool(answer.label))

    def forget(self, before: tuple[int, int]) -> None:
        """Drops the mail of earlier epochs and calls."""
        with self.changed:
            self.mail = {key: message for key, message in self.mail.items() if key[1:3] >= before}

    def deliver(self, peer: int, message: Message | None) -> None:
        """Takes what has come from a neighbour, on its link or in a collective. None says that the link changed."""
        link = self.links[peer]
        if message is None:
            return self._links_changed.set()
        if message.kind is Kind.TEST:
            return link.send(
                Message(Kind.ANSWER, self.number, peer, tag=message.tag, label=message.is_intact)
            )
        with self.changed:
            if not message.is_intact:
                self._damaged[peer] = time.monotonic()
                if message.kind is Kind.DATA:
                    self._errors[Fault.CORRUPT_LINK, peer] += 1
                    self.announce()
            elif message.kind is Kind.HEARTBEAT:
                self._read_heartbeat(peer, message)
            elif message.target != self.number:
                self.link_towards(message.target).send(message)
            else:
                self.mail[(message.origin, *message.tag)] = message
            if message.kind is Kind.DATA:
                self.received[peer] += 1
                self.on_transfer(link, message)
            self.changed.notify_all()

    def _read_heartbeat(self, sender: int, message: Message) -> None:
        origin = message.origin
        beat = wire.decode(Heartbeat, message.payload.numpy().tobytes())
        if beat.version <= self.heartbeats[origin].version:
            return
        self.heartbeats[origin] = beat
        self._heard[origin] = time.monotonic()
        for peer, link in self.links.items():
            if peer not in (origin, sender) and origin not in self.heartbeats[peer].links_clean:
                link.send(message)

    def _accept(self) -> None:
        """Hands each connection to the link of the worker that dialled it."""
        links = {link.peer.greeting: link for link in self.links.values()}
        while not self._is_closed:
            with contextlib.suppress(OSError), self._rendezvous.listener.accept()[0] as connection:
                connection.settimeout(1.0)
                if link := links.get(connection.recv(len(self.workers[0].greeting))):
                    link.accepted.put(connection.dup())

    def _beat(self) -> None:
        last = time.monotonic()
        while not self._is_closed:
            self._links_changed.wait(min(_BEAT_SECONDS, self.timeout / 6))
            self._links_changed.clear()
            now = time.monotonic()
            if now - last > self.timeout * 0.75:
                self.resumed_at = now
            last = now
            self.announce()
            self.on_beat()

    def close(self) -> None:
        """Returns once the peers have read all that was sent on the links."""
        self._is_closed = True
        for link in self.links.values():
            link.close()
        deadline = time.monotonic() + self.timeout + 1
        for link in self.links.values():
            link.thread.join(max(deadline - time.monotonic(), 0))
        if self.links:
            with self._rendezvous.listener as listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
