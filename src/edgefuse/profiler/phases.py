"""Splits a whole run into phases, from its timeline. `findings` and the trace both name stretches through here."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse.profiler.recording.session import Session
from edgefuse.profiler.timeline.activities import LOADING, ONE_OFF, Activity, Role
from edgefuse.profiler.timeline.stretches import Context, Section

ALWAYS_SHOWN = ("start-up", "loading", "forward", "backward", "optimiser", "evaluation", "unexplained")
PHASES = (*ALWAYS_SHOWN[:-1], "saving", "unexplained")
UNSAMPLED = Activity(Role.TORCH)


@dataclass(frozen=True)
class Phase:
    """A part of the whole run."""

    name: str  # start-up, loading, forward, backward, optimiser, evaluation, saving or unexplained
    seconds: float
    share: float
    parts: dict[str, float]  # the seconds of each kind of work, outermost module or line, the longest first


class Label(NamedTuple):
    phase: str
    part: str = ""


class Labeller:
    """It needs the whole run, which tells what was trained and which lines run ops."""

    def __init__(self, session: Session) -> None:
        sites = session.recorder.examples
        tallies = session.timeline.tallies.values()
        self._has_trained = session.timeline.has_trained
        self._ran_model = any(each.role is Role.MODULE for tally in tallies for each in tally.samples)
        self._lines_with_ops = {site.scope.name for site in sites if not site.scope.kind}
        # The classes of modules, and the lines outside any, whose ops have a backward.
        self._trained = {
            scope.kind or scope.name
            for site in sites
            if site.phase == "backward"
            for scope in site.scope.ancestry()
        }

    def label(self, context: Context, activity: Activity) -> Label:
        if activity.role in ONE_OFF:
            return Label("start-up", activity.role.value)
        if context.loader is not None:
            return Label("loading", _part_of_loading(context, activity))
        if context.section is Section.BACKWARD or activity.role is Role.BACKWARD:
            return Label("evaluation", "backward") if context.evaluation else Label("backward")
        if activity.role is Role.MODULE:
            return Label("evaluation" if self._evaluates(context, activity) else "forward", activity.name)
        if context.section is not Section.SCRIPT or activity.role is Role.OPTIMISER:
            return Label("optimiser")
        if context.is_early and self._sets_up(activity):
            return Label("start-up", activity.name)
        if activity.role in LOADING:
            return Label("loading", activity.role.value)
        if activity.role is Role.SAVING:
            return Label("saving", activity.name)
        if context.evaluation:
            return Label("evaluation", activity.name)
        runs_ops = activity.role is Role.TORCH or activity.name in self._lines_with_ops
        return Label("forward" if runs_ops else "unexplained", activity.name)

    def _sets_up(self, activity: Activity) -> bool:
        """For what comes outside any module and before the first backward."""
        if self._has_trained:
            return activity.name not in self._trained
        return self._ran_model and activity.precedes_model

    def _evaluates(self, context: Context, module: Activity) -> bool:
        if context.evaluation:
            return context.evaluation.is_certain or module.is_in_eval_mode
        is_only_read = module.is_in_eval_mode and module.name not in self._trained
        return is_only_read or context.section is Section.UPDATE


def _part_of_loading(context: Context, activity: Activity) -> str:
    if context.loader and context.loader.workers:
        return Role.WAITING.value if context.section is Section.LOADING else "starting workers"
    if activity is UNSAMPLED:
        return ""
    return activity.role.value if activity.role in LOADING else Role.READING.value


def _pieces(session: Session) -> Iterator[tuple[Context, Label, float]]:
    """Each context's time is exact, and its samples share it out. The recorder's own time is left out."""
    labeller = Labeller(session)
    hidden = session.hidden_overhead()
    for context, tally in session.timeline.tallies.items():
        seconds = max(tally.seconds - hidden * tally.overhead, tally.seconds / 4)
        samples = tally.samples or {UNSAMPLED: 1}
        total = sum(samples.values())
        for activity, weight in samples.items():
            yield context, labeller.label(context, activity), seconds * weight / total


def phases_of(session: Session) -> tuple[Phase, ...]:
    parts: dict[str, defaultdict[str, float]] = {name: defaultdict(float) for name in PHASES}
    for _, (phase, part), seconds in _pieces(session):
        parts[phase][part] += seconds
    totals = {name: float(sum(each.values())) for name, each in parts.items()}
    run_seconds = max(sum(totals.values()), 1e-9)
    return tuple(
        Phase(name, totals[name], totals[name] / run_seconds, _longest_first(parts[name])) for name in PHASES
    )


def _longest_first(parts: dict[str, float]) -> dict[str, float]:
    return {name: parts[name] for name in sorted(parts, key=parts.__getitem__, reverse=True) if name}


def loading_outside_loaders(session: Session) -> dict[str, float]:
    """The seconds that the program's own generators and samplers took, by the kind of work."""
    parts: defaultdict[str, float] = defaultdict(float)
    for context, (phase, part), seconds in _pieces(session):
        if phase == "loading" and context.loader is None:
            parts[part] += seconds
    return _longest_first(parts)
