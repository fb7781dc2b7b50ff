"""`edgefuse.profile()`: the context manager, which holds the results once its block has ended."""

import enum
import functools
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgefuse.core.units import parse_bytes
from edgefuse.profiler import summary, trace
from edgefuse.profiler.advice.evidence import Advice
from edgefuse.profiler.findings import Findings, findings_of
from edgefuse.profiler.phases import Phase
from edgefuse.profiler.recording.session import Session
from edgefuse.profiler.roofline import Op

_State = enum.Enum("_State", ["new", "running", "ended"])


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if type(value) is tuple else value for name, value in fields}


class Profile:
    """Records a `with` block, and holds the results once that has ended. It prints as text."""

    def __init__(self, memory_budget: int | None, importing_since: float | None = None) -> None:
        self._importing_since = importing_since  # for a script, which began before torch was there to watch
        self._budget = memory_budget
        self._session = Session(tracks_memory=memory_budget is not None)
        self._state = _State.new

    def __enter__(self) -> "Profile":
        if self._state is not _State.new:
            raise RuntimeError("a profile records one block; call edgefuse.profile() again for the next")
        self._session.start(self._importing_since)
        self._state = _State.running
        return self

    def __exit__(self, *exception: object) -> None:
        self._state = _State.ended
        self._session.stop()

    def step(self) -> None:
        """End a step. Without these calls an optimiser's `step` does so."""
        if self._state is not _State.running:
            raise RuntimeError("step() belongs inside the profile's `with` block")
        self._session.mark()

    def _ended_session(self) -> Session:
        if self._state is not _State.ended:
            raise RuntimeError("a profile has results once its `with` block has ended")
        return self._session

    @functools.cached_property
    def _findings(self) -> Findings:
        return findings_of(self._ended_session(), self._budget)

    @property
    def run_seconds(self) -> float:
        """The time of the whole run, without the recorder's own."""
        return self._findings.run_seconds

    @property
    def phases(self) -> tuple[Phase, ...]:
        """They add up to `run_seconds`."""
        return self._findings.phases

    @property
    def seconds(self) -> float:
        """The time of one step, with its share of loading and evaluation."""
        return self._findings.seconds

    @property
    def bound(self) -> str:
        """Which of compute, memory, network, overhead and loading holds the most time."""
        return self._findings.bound

    @property
    def ops(self) -> tuple[Op, ...]:
        return self._findings.ops

    @property
    def advice(self) -> tuple[Advice, ...]:
        return self._findings.advice

    def to_dict(self) -> dict[str, Any]:
        """The profile as plain data, as `edgefuse profile --json` writes it."""
        return {"version": 1} | asdict(self._findings, dict_factory=_with_lists)

    def save_html(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Write the profile as one self-contained page."""
        from edgefuse.profiler import page

        Path(path).write_text(page.render(self._findings, title), "utf-8", "replace")

    def save_trace(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Write the timeline as a Chrome trace, which Perfetto opens."""
        Path(path).write_text(json.dumps(trace.trace_of(self._ended_session(), title)), "utf-8")

    def __repr__(self) -> str:
        if self._state is _State.ended:
            return summary.text(self._findings)
        return f"<edgefuse profile, {self._state.name}>"


def profile(*, memory_budget: int | str | None = None) -> Profile:
    """Split a `with` block into phases, put its ops on this machine's roofline, and say what to change.

    Print the result, or read its `.phases`, `.ops`, `.advice` or `.to_dict()`. If the machine has never been probed,
    the first look at a result probes it for some seconds. With a `memory_budget` for the process, such as "8GB",
    the advice names the layers to rematerialise.
    """
    return Profile(None if memory_budget is None else parse_bytes(memory_budget, "memory_budget"))
