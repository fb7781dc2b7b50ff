"""Runs contenders in processes of their own that take turns, so that a drift in the machine's speed meets them all."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_WAITING = "waiting for a turn"


def wait_for_turn() -> None:
    """A contender calls it before each stretch of work that is timed."""
    print(_WAITING, flush=True)
    sys.stdin.readline()


class Contender:
    """Python, run with these arguments and an empty cache."""

    def __init__(self, arguments: Sequence[str], stack: ExitStack) -> None:
        self._arguments = arguments
        self._last_line = ""
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._errors = folder / "errors.txt"
        paths = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
        environment["EDGEFUSE_CACHE_DIR"] = str(folder / "cache")
        with self._errors.open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, *arguments],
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


def in_own_process(*arguments: str) -> Any:
    """The result of a contender that runs alone."""
    with ExitStack() as stack:
        contender = Contender(arguments, stack)
        take_turns([contender])
        return contender.result()
