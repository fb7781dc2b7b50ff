"""One worker's links, its mailbox, and the notes through which workers know of each other's state."""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from edgefuse.distributed.comm.link import Link
from edgefuse.distributed.comm.messages import Kind, Message, as_payload
from edgefuse.distributed.comm.rendezvous import Meeting

T = TypeVar("T")

_BEAT_SECONDS = 0.5
_DISTRUST_SECONDS = 3.0  # after a damaged message, notes also take other ways
_FIRST_CONTACT_SECONDS = 60.0


class Network:
    def __init__(self, meeting: Meeting, timeout: float) -> None:
        self.workers, self.number, self.timeout = meeting.workers, meeting.number, timeout
        self._listener = meeting.listener
        self.changed = threading.Condition()  # guards all that the links' threads write
        self.mail: dict[tuple[int, ...], Message] = {}  # by origin, then tag
        self.notes: dict[int, dict[str, Any]] = {self.number: {"version": 0}}
        self.relays: dict[int, int] = {}  # the next hop to a worker, where that is another one
        self.on_transfer: Callable[[int, Message], None] = lambda *_: None
        self.paused_until = 0.0  # when this process last woke from being stopped
        self.progress: Callable[[], object] = lambda: (None, False, False)  # for the note
        self.on_beat: Callable[[], None] = lambda: None
        self.received: Counter[int] = Counter()  # messages, by link
        self._counters: Counter[str] = Counter()  # of messages that were "damaged", and links that "failed"
        self._heard: dict[int, float] = {}
        self._damaged: dict[int, float] = {}
        self._tests, self._closed = itertools.count(1), threading.Event()
        own = self.workers[self.number]
        self.links = {
            peer.number: Link(own, peer, timeout, self._arrive, self._on_change)
            for peer in self.workers
            if peer is not own
        }
        for link in self.links.values():
            link.open()
        self._beater = threading.Thread(target=self._beat, name="edgefuse heartbeat", daemon=True)
        if self.links:
            self._beater.start()

    def await_links(self) -> None:
        """Until all are up. One that stays down is no obstacle if others lead round it."""
        started = time.monotonic()

        def is_settled() -> bool:
            waited = time.monotonic() - started
            reached = waited > self.timeout and all(map(self.hears, self.links))
            return (
                reached or waited > _FIRST_CONTACT_SECONDS or all(link.is_up for link in self.links.values())
            )

        self.wait(is_settled)
        self.announce(linked=[peer for peer, link in self.links.items() if link.is_up])
        if absent := [self.workers[peer] for peer in self.links if not self.hears(peer)]:
            raise ConnectionError(
                f"{self.name} cannot reach {absent[0].name} at {absent[0].address}; allow TCP between the workers "
                "on all ports, or choose another interface with GLOO_SOCKET_IFNAME"
            )

    @property
    def name(self) -> str:
        return self.workers[self.number].name

    def is_first_here(self, numbers: Iterable[int]) -> bool:
        """Among these workers, on this machine."""
        here = [
            number for number in numbers if self.workers[number].address == self.workers[self.number].address
        ]
        return self.number == min(here, default=self.number)

    def was_linked(self, one: int, other: int) -> bool:
        """At the start."""
        self.wait(
            lambda: all("linked" in self.notes.get(each, {}) for each in (one, other)), 2 * self.timeout
        )
        return all(b in self.notes.get(a, {}).get("linked", ()) for a, b in ((one, other), (other, one)))

    def wait(self, ready: Callable[[], T | None], seconds: float = float("inf")) -> T | None:
        """The first true result of `ready`, which runs with the lock held; None after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.changed:
            while not (result := ready()):
                if time.monotonic() >= deadline:
                    return None
                self.changed.wait(min(0.1, max(deadline - time.monotonic(), 0)))
        return result

    def send(self, message: Message) -> None:
        self.links[self.relays.get(message.target, message.target)].send(message)

    def announce(self, **fields: Any) -> None:
        """Changes this worker's note, and tells everyone."""
        with self.changed:
            own, now = self.notes[self.number], time.monotonic()
            self._counters |= Counter({f"failed {peer}": link.failures for peer, link in self.links.items()})
            fields |= {"counters": dict(self._counters), "progress": self.progress()}
            up = [peer for peer, link in self.links.items() if link.is_up]
            clear = [peer for peer in up if now - self._damaged.get(peer, -now) > _DISTRUST_SECONDS]
            own = self.notes[self.number] = (
                own | fields | {"version": own["version"] + 1, "up": up, "clear": clear}
            )
            payload = as_payload(json.dumps(own).encode())
            for peer, link in self.links.items():
                link.send(Message(Kind.NOTE, self.number, peer, payload))
            self.changed.notify_all()

    def hears(self, peer: int) -> bool:
        """Whether that worker is alive, as far as anyone whom we hear can tell."""
        fresh = time.monotonic() - self.timeout
        garbled = {other for other, at in self._damaged.items() if at > fresh > self._heard.get(other, 0)}
        reached, frontier = (
            {self.number},
            [other for other, link in self.links.items() if link.is_up and other not in garbled],
        )
        while frontier:
            reached.update(frontier)
            onward = (other for known in frontier for other in self.notes.get(known, {}).get("up", ()))
            frontier = [other for other in set(onward) - reached if self._heard.get(other, fresh) > fresh]
        return peer in reached

    def test(self, peer: int, payload: Tensor, seconds: float) -> tuple[float, bool] | None:
        """The time until the link's other end answered, and whether it got `payload` intact."""
        tag, started = (-1, -1, next(self._tests)), time.perf_counter()
        self.links[peer].send(Message(Kind.TEST, self.number, peer, payload, tag))
        self.wait(lambda: (peer, *tag) in self.mail or not self.links[peer].is_up, seconds)
        with self.changed:
            answer = self.mail.pop((peer, *tag), None)
        return None if answer is None else (time.perf_counter() - started, bool(answer.label))

    def forget(self, before: tuple[int, int]) -> None:
        """Drops the mail of earlier epochs and calls."""
        with self.changed:
            self.mail = {key: message for key, message in self.mail.items() if key[1:3] >= before}

    def _arrive(self, link: Link, message: Message) -> None:
        peer, intact = link.peer.number, message.is_intact
        if message.kind is Kind.TEST:
            nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
            link.send(Message(Kind.ANSWER, self.number, peer, nothing, message.tag, int(intact)))
            return
        with self.changed:
            if not intact:
                self._damaged[peer] = time.monotonic()
                if message.kind is Kind.DATA:
                    self._counters[f"damaged {peer}"] += 1
                    self.announce()
            elif message.kind is Kind.NOTE:
                self._read_note(peer, message)
            elif message.target != self.number:
                self.links[self.relays.get(message.target, message.target)].send(message)
            else:
                self.mail[(message.origin, *message.tag)] = message
            if message.kind is Kind.DATA:
                self.received[peer] += 1
                self.on_transfer(peer, message)
            self.changed.notify_all()

    def _read_note(self, sender: int, message: Message) -> None:
        origin, note = message.origin, json.loads(message.payload.numpy().tobytes())
        if note["version"] <= self.notes.get(origin, {"version": 0})["version"]:
            return
        self.notes[origin], self._heard[origin] = note, time.monotonic()
        for peer, link in self.links.items():
            if peer not in (origin, sender) and origin not in self.notes.get(peer, {}).get("clear", ()):
                link.send(message)

    def _on_change(self, _: Link) -> None:
        self.announce()

    def _beat(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(min(_BEAT_SECONDS, self.timeout / 6)):
            now = time.monotonic()
            self.paused_until, last = now if now - last > self.timeout * 0.75 else self.paused_until, now
            self.announce()
            self.on_beat()

    def close(self) -> None:
        self._closed.set()
        for link in self.links.values():
            link.close()
        deadline = time.monotonic() + self.timeout + 1
        for link in self.links.values():
            link.join(max(deadline - time.monotonic(), 0))
