"""Saves the open jobs when the process is told to end. Ctrl-C needs nothing here: its exception leaves the loop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

_SIGNALS: list[int] = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
# For the script to finish its iteration. Docker kills a process after 10 seconds, and torchrun after 30.
_ITERATION_SECONDS = 3.0


@dataclass(frozen=True)
class Listener:
    save: Callable[[], None]
    is_worth_waiting: Callable[[], bool]  # the script is finishing an iteration whose step is done
    process: int


_listeners: list[Listener] = []
_previous: dict[int, Any] = {}  # the handlers that ours replaced
_pending: list[int] = []


@contextlib.contextmanager
def listening(save: Callable[[], None], is_worth_waiting: Callable[[], bool]) -> Iterator[None]:
    for number in _SIGNALS if _is_main_thread() else ():
        handler = signal.getsignal(number)
        if number not in _previous and handler not in (signal.SIG_IGN, None):
            _previous[number] = handler
            signal.signal(number, _handle)
    listener = Listener(save, is_worth_waiting, os.getpid())
    _listeners.append(listener)
    try:
        yield
    finally:
        exit_if_signalled()
        _listeners.remove(listener)
        for number in list(_previous) if _is_main_thread() and not _listeners else ():
            if signal.getsignal(number) is _handle:  # or the script has set its own since
                signal.signal(number, _previous.pop(number))


def exit_if_signalled() -> None:
    """For the top of an iteration, which a signal may be waiting for."""
    if _pending and _is_main_thread():
        _save_and_end(_pending[0])


def _is_main_thread() -> bool:
    """No other may set a handler."""
    return threading.current_thread() is threading.main_thread()


def _own_listeners() -> list[Listener]:
    """A forked child inherits its parent's."""
    return [each for each in _listeners if each.process == os.getpid()]


def _handle(number: int, frame: FrameType | None) -> None:
    previous = _previous[number]
    if callable(previous):  # the script's own, which decides whether the process ends
        _save_all()
        previous(number, frame)
    elif not _pending and any(each.is_worth_waiting() for each in _own_listeners()):
        _pending.append(number)
        reminder = threading.Timer(_ITERATION_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
        reminder.daemon = True
        reminder.start()
    else:
        _save_and_end(number)


def _save_all() -> None:
    """On a thread of its own, since the signal may have come inside a closure, under torch's modes."""
    for listener in _own_listeners():
        saver = threading.Thread(target=listener.save, name="edgefuse last checkpoint")
        saver.start()
        saver.join()


def _save_and_end(number: int) -> None:
    _save_all()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container outlives the default action
