"""Runs contenders in processes of their own that take turns, so that a drift in the machine's speed meets them all.

DGL's environment imports it too, so it needs only the standard library.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_WAITING = "waiting for a turn"
_MIN_TURN_SECONDS = 0.4
_MIN_TIMED_SECONDS = 2.0
_MIN_STEPS = 3
_LONG_STEP_SECONDS = 4.0


def wait_for_turn() -> None:
    """A contender calls it before each stretch of work that is timed."""
    print(_WAITING, flush=True)
    sys.stdin.readline()


def _needs_timing(seconds: list[float]) -> bool:
    least = 2 if seconds[0] > _LONG_STEP_SECONDS else _MIN_STEPS
    return len(seconds) < least or sum(seconds) < _MIN_TIMED_SECONDS


def time_in_turns(
    step: Callable[[], float], needs_more: Callable[[list[float]], bool] = _needs_timing
) -> list[float]:
    """A contender's times of a step, which returns its own seconds."""
    seconds: list[float] = []
    end_of_turn = 0.0
    while not seconds or needs_more(seconds):
        if time.perf_counter() >= end_of_turn:
            wait_for_turn()
            end_of_turn = time.perf_counter() + _MIN_TURN_SECONDS
        seconds.append(step())
    return seconds


class Contender:
    """Python, run with these arguments and an empty cache."""

    def __init__(
        self, arguments: Sequence[str], stack: ExitStack, python: str = sys.executable, **variables: str
    ) -> None:
        self._arguments = arguments
        self._last_line = ""
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._errors = folder / "errors.txt"
        paths = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
        environment["EDGEFUSE_CACHE_DIR"] = str(folder / "cache")
        with self._errors.open("w") as errors:
            process = subprocess.Popen(
                [python, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=environment,
            )
        self._process = stack.enter_context(process)
        stack.callback(process.kill)

    def wants_turn(self) -> bool:
        """Returns once it waits for one, or has ended."""
        for line in self._process.stdout:
            if line.strip() == _WAITING:
                return True
            self._last_line = line
        self._process.wait()
        return False

    def start_turn(self) -> None:
        print(file=self._process.stdin, flush=True)

    def result(self) -> Any:
        """The JSON that it printed last, or None if it ran out of memory. Raises RuntimeError if it failed."""
        errors = self._errors.read_text()
        status = self._process.returncode
        if status == -9 or "can't allocate memory" in errors or "CUDA out of memory" in errors:
            return None
        if status:
            raise RuntimeError(f"`python {' '.join(self._arguments)}` failed:\n{errors}")
        return json.loads(self._last_line)


def take_turns(contenders: Sequence[Contender]) -> None:
    """Until all have ended. They start up side by side, and from their first turn on only one runs at a time."""
    waiting = [each for each in contenders if each.wants_turn()]
    while waiting:
        first = waiting.pop(0)
        first.start_turn()
        if first.wants_turn():
            waiting.append(first)
