"""A profile's timeline in Chrome's trace event format, which Perfetto opens, for `Profile.save_trace`."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from edgefuse.profiler.phases import UNSAMPLED, Label, Labeller
from edgefuse.profiler.recording.session import Session
from edgefuse.profiler.timeline.stretches import MAX_KEPT, Stretch

Event = dict[str, Any]
_STEPS, _PHASES, _OPS = range(1, 4)
_TRACKS = {_STEPS: "Steps", _PHASES: "Phases", _OPS: "Ops that were recorded"}


class _Writer:
    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._process = os.getpid()

    def _microseconds(self, moment: float) -> int:
        """Whole ones, so that rounding makes no two slices overlap."""
        return round((moment - self._origin) * 1e6)

    def slice(self, track: int, name: str, kind: str, start: float, end: float, **details: object) -> Event:
        first = self._microseconds(start)
        times = {"ts": first, "dur": self._microseconds(end) - first}
        return {
            "ph": "X",
            "name": name,
            "cat": kind,
            "pid": self._process,
            "tid": track,
            **times,
            "args": details,
        }

    def name(self, kind: str, name: str, track: int = 0) -> Event:
        return {"ph": "M", "name": kind, "pid": self._process, "tid": track, "args": {"name": name}}


def _pieces(stretch: Stretch, labeller: Labeller) -> Iterator[tuple[Label, float, float]]:
    """A piece ends at its last sample, and the last piece with the stretch."""
    if not stretch.samples:
        yield labeller.label(stretch.context, UNSAMPLED), stretch.start, stretch.end
    start = stretch.start
    for each in stretch.samples:
        end = stretch.end if each is stretch.samples[-1] else min(max(each.end, start), stretch.end)
        yield labeller.label(stretch.context, each.activity), start, end
        start = end


def _phases(session: Session, writer: _Writer) -> Iterator[Event]:
    """Each phase is a slice, with its parts inside it."""
    labeller = Labeller(session)
    pieces = (piece for stretch in session.timeline.stretches for piece in _pieces(stretch, labeller))
    for phase, group in itertools.groupby(pieces, lambda piece: piece[0].phase):
        in_phase = list(group)
        yield writer.slice(_PHASES, phase, "phase", in_phase[0][1], in_phase[-1][2])
        for part, same in itertools.groupby(in_phase, lambda piece: piece[0].part):
            in_part = list(same)
            if part:
                yield writer.slice(_PHASES, part, "part", in_part[0][1], in_part[-1][2])


def trace_of(session: Session, title: str) -> dict[str, Any]:
    timeline = session.timeline
    writer = _Writer(timeline.started)
    slices = list(_phases(session, writer))
    for number, (start, end) in enumerate(itertools.pairwise([timeline.started, *session.step_ends]), 1):
        slices.append(writer.slice(_STEPS, "step", "step", start, end, number=number))
    for site, start, seconds, flops, moved in session.recorder.events:
        name = f"{site.scope.name}: {site.op}"
        slices.append(writer.slice(_OPS, name, "op", start, start + seconds, flops=flops, bytes=moved))
    if len(timeline.stretches) == MAX_KEPT:
        end = timeline.started + session.wall
        slices.append(
            writer.slice(_PHASES, "not kept: the trace is full", "note", timeline.stretches[-1].end, end)
        )
    if len(events := session.recorder.events) == MAX_KEPT:
        start = max(each.start + each.seconds for each in events)
        end = timeline.started + session.wall
        slices.append(writer.slice(_OPS, "not kept: the trace is full", "note", start, end))
    slices.sort(key=lambda each: (each["ts"], -each["dur"]))  # a viewer nests a slice in the one before it
    names = [writer.name("thread_name", name, track) for track, name in _TRACKS.items()]
    shown = [each for each in slices if each["dur"] > 0]
    return {"traceEvents": [writer.name("process_name", title), *names, *shown]}
