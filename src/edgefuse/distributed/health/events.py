"""The event log, with one JSON object a line. `Monitor` writes it, and `edgefuse health report` reads it."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from edgefuse.core import formats
from edgefuse.core.units import printable
from edgefuse.distributed.errors import say, warn
from edgefuse.distributed.faults import Fault

_TAIL_BYTES = 1 << 18

Event = dict[str, Any]


def directions_of(fault: Event) -> list[tuple[str, str]]:
    """The senders and receivers that a link's fault was seen between, if that is known."""
    return [(sender, receiver) for sender, receiver in fault["evidence"].get("directions", ())]


def _place_of(fault: Event) -> str:
    directions = directions_of(fault)
    if len(directions) == 1:
        return " to ".join(map(str, directions[0])) + ", one way"
    return " to ".join(map(str, fault["workers"]))


def describe(event: Event) -> str:
    where = _place_of(event)
    head = f"step {event['step']}: {event['fault']}{f' at {where}' if where else ''}"
    if event["fault"] == Fault.SPLIT:
        head += f" of ranks {event['evidence']['this half']} from {event['evidence']['other half']}"
    return printable(f"{head}: {event['verdict']}; action: {event['action']}")


@dataclass
class Log:
    path: Path
    job: str  # the same on all its workers
    callback: Callable[[Event], object] | None = None

    def add(self, name: str, event: Event, writes: bool, prints: bool) -> None:
        """`name` tells an event from the job's others, since machines that share a disk each write it."""
        event = formats.HEALTH_EVENT.with_header({"job": self.job, "id": name, "time": time.time()} | event)
        if prints and event["kind"] == "fault":
            say(describe(event))
        try:
            if writes:
                self._append(event)
        except OSError as error:
            warn(f"cannot write the log {self.path}: {error}")
        try:
            if self.callback:
                self.callback(json.loads(json.dumps(event)))
        except Exception as error:  # it must not take the job with it, in the middle of a recovery
            warn(f"on_event raised {error!r}")

    def _append(self, event: Event) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        mark = json.dumps({"job": self.job, "id": event["id"]})[1:-1].encode()
        with self.path.open("a+b") as file:
            _lock(file)
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            if mark not in (tail := file.read()):
                separator = b"" if tail[-1:] in b"\n" else b"\n"  # a crash may have cut the last line short
                file.write(separator + json.dumps(event).encode() + b"\n")


def _lock(file: IO[bytes]) -> None:
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)


def read(path: Path) -> Iterator[Event | None]:
    """None for a line that is no event, such as one that a crash cut short. Raises OSError or ValueError."""
    with path.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                event = formats.HEALTH_EVENT.parse_json(line)
                is_sound = 0 < event["time"] < 1e11 and isinstance(event["evidence"], dict)
                is_sound &= all(
                    isinstance(each, str)
                    for each in (event["job"], event["id"], event["kind"], *event["workers"])
                )
                is_sound &= event["kind"] != "fault" or bool(describe(event))
            except formats.NewerVersionError as error:
                raise formats.NewerVersionError(f"{path} {error}") from None
            except (ValueError, KeyError, TypeError, RecursionError):
                is_sound = False
            yield event if is_sound else None
