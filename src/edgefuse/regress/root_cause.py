"""Finds the cause of a regression between two live environments, by undoing one difference at a time."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from edgefuse.regress import effects, suspects
from edgefuse.regress.comparison import Comparison
from edgefuse.regress.effects import Ratio
from edgefuse.regress.environment import Environment, RegressError
from edgefuse.regress.inside import facts
from edgefuse.regress.revisions import Repository
from edgefuse.regress.sweep import Measurement, Sweep, measure

_MIN_EXPLAINED_SHARE = 0.6  # of the change, in logarithms
_SIGNIFICANCE_LEVEL = 0.025  # half the usual, since a trial that is unclear gets a second try
_MAX_PACKAGES = 4
_BISECTION_ROUNDS = 4


@dataclass
class Cause:
    name: str
    fix: str
    status: str = "suspected"  # or "confirmed"
    look: list[str] = field(default_factory=list)
    trials: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Candidate:
    name: str
    fix: str
    undone: Environment  # the slow one, without this difference
    is_revision: bool = False
    done: Environment | None = None  # the fast one, with this difference alone
    is_unlikely: bool = False  # a package whose name does not fit the phase


def _value(environment: Environment, name: str) -> str | None:
    """Only what the user typed is shown as it is."""
    value = environment.environ().get(name)
    return value if value is None or name in environment.variables else facts.redacted(name, value)


@dataclass
class Search:
    sweep: Sweep
    environments: tuple[Environment, Environment]
    measurements: list[Measurement]
    found: Comparison
    repository: Repository | None
    scratch: Path
    trials: list[str] = field(default_factory=list)

    def cause(self) -> Cause:
        assert self.found.worst
        cause = self._by_trial() or self._by_rank()
        cause.trials = self.trials
        cause.look.append(suspects.phase_named(self.found.worst.phase).hint)
        return cause

    def _by_rank(self) -> Cause:
        if first := next(iter(self.found.suspects), None):
            return Cause(str(first), first.fix)
        return Cause("nothing that was recorded", "keep the environment from before")

    def _by_trial(self) -> Cause | None:
        # If a likely one cannot be tried, minutes on unlikely ones would be wasted.
        has_untried_suspect = False
        for candidate in self._candidates():
            if has_untried_suspect and candidate.is_unlikely:
                continue
            explains = self._try(candidate)
            if explains and candidate.is_revision:
                return self._bisect()
            if explains:
                return Cause(candidate.name, candidate.fix, "confirmed")
            has_untried_suspect |= explains is None and not candidate.is_unlikely
        return None

    def _try(self, candidate: _Candidate) -> bool | None:
        before, after = self.environments
        if candidate.undone == before:  # the only difference, so the interleaved runs were its trial
            self.trials.append(f"{candidate.name} is the only difference")
            return True
        explains = self._explains(candidate.undone, after, f"undoing {candidate.name}")
        if explains is None and candidate.done:  # the old package may not run among the new ones
            return self._explains(before, candidate.done, f"changing only {candidate.name}")
        return explains

    def _candidates(self) -> Iterator[_Candidate]:
        before, after = self.environments
        order = [suspect.name for suspect in self.found.suspects]
        for name in sorted({**before.variables, **after.variables}, key=lambda n: [*order, n].index(n)):
            if before.environ().get(name) != after.environ().get(name):
                old, new = (_value(each, name) for each in self.environments)
                suspect = suspects.Suspect("setting", name, old, new, True)
                variables = {key: value for key, value in after.variables.items() if key != name}
                variables |= {name: before.variables[name]} if name in before.variables else {}
                yield _Candidate(str(suspect), suspect.fix, replace(after, variables=variables))
        if before.tree != after.tree:
            yield _Candidate("the revision", "", replace(after, tree=before.tree), is_revision=True)
        if before.python != after.python:
            yield from self._packages()
            name = f"the interpreter {after.python}, with its packages"
            yield _Candidate(name, f"stay on {before.python}", replace(after, python=before.python))

    def _packages(self) -> Iterator[_Candidate]:
        """One side's package is linked into a folder that goes first on the other interpreter's path."""
        if len({each.record.packages["python"].rpartition(".")[0] for each in self.measurements}) > 1:
            return  # its extension modules would not load
        before, after = self.environments
        old, new = (each.facts["entries"] for each in self.measurements)
        changed = [e for e in self.found.suspects if e.kind == "package" and e.name in old and e.name in new]
        for at, suspect in enumerate(changed[:_MAX_PACKAGES]):
            undone = replace(after, overlay=self._overlay(f"old-{at}", old[suspect.name]))
            done = replace(before, overlay=self._overlay(f"new-{at}", new[suspect.name]))
            yield _Candidate(str(suspect), suspect.fix, undone, done=done, is_unlikely=not suspect.fits_phase)

    def _overlay(self, name: str, entries: list[str]) -> Path:
        (folder := self.scratch / f"overlay-{name}").mkdir()
        for entry in filter(os.path.exists, entries):
            with contextlib.suppress(OSError):
                folder.joinpath(Path(entry).name).symlink_to(entry)
        return folder

    def _measure(self, fast: Environment, slow: Environment, trial: str, rounds: int) -> Ratio | None:
        """The change in the phase that holds the regression, at its worst case alone."""
        worst = self.found.worst
        assert worst
        workloads = tuple(each for each in self.sweep.workloads if each.name == worst.workload)
        sweep = replace(self.sweep, workloads=workloads, sizes=(worst.size,), rounds=rounds)
        try:
            records = measure(replace(sweep, log=lambda text: self.sweep.log(f"{trial}: {text}")), fast, slow)
        except RegressError as error:
            self.trials.append(f"{trial}: it does not run ({str(error).splitlines()[-1]})")
            return None
        found = effects.between(records[0].record, records[1].record, [worst.case], 0)
        return next((each.change for each in found if each.phase == worst.phase), Ratio(1, 1, 1, 1))

    def _share(self, ratio: float) -> float:
        assert self.found.worst
        return math.log(ratio) / math.log(self.found.worst.change.ratio)

    def _is_unclear(self, change: Ratio) -> bool:
        """It could be nothing, and it could be the regression."""
        could_be_nothing = change.p >= _SIGNIFICANCE_LEVEL or change.ratio < 1
        return could_be_nothing and self._share(change.high) >= _MIN_EXPLAINED_SHARE

    def _explains(self, fast: Environment, slow: Environment, trial: str) -> bool | None:
        """None if the trial does not run."""
        change = self._measure(fast, slow, trial, self.sweep.rounds)
        if change and self._is_unclear(change):
            change = self._measure(fast, slow, trial, 2 * self.sweep.rounds)
        if change is None:
            return None
        explains = change.p < _SIGNIFICANCE_LEVEL and self._share(change.ratio) >= _MIN_EXPLAINED_SHARE
        verdict = "is" if explains else "may or may not be" if self._is_unclear(change) else "is not"
        self.trials.append(f"{trial}: it costs {change}, which {verdict} the regression")
        return explains

    def _bisect(self) -> Cause:
        before, after = self.environments
        repository = self.repository
        assert repository and before.tree and after.tree

        def at(commit: str) -> Environment:
            return replace(after, tree=repository.tree(commit))

        whole = line = repository.commits_between(before.tree.commit, after.tree.commit)
        skipped: set[str] = set()
        rounds = min(self.sweep.rounds, _BISECTION_ROUNDS)
        while untried := [commit for commit in line[1:-1] if commit not in skipped]:
            middle = untried[len(untried) // 2]
            trial = f"commit {repository.title(middle)}"
            change = self._measure(at(line[0]), at(middle), trial, rounds)
            # A wrong turn cannot be undone.
            if change and (self._is_unclear(change) or 0.25 < self._share(change.ratio) < 0.75):
                change = self._measure(at(line[0]), at(middle), trial, 2 * rounds)
            if change is None:
                skipped.add(middle)
                continue
            is_slow = self._share(change.ratio) > 0.5
            self.trials.append(f"{trial}: {'slow' if is_slow else 'fast'}, {change}")
            line = line[: line.index(middle) + 1] if is_slow else line[line.index(middle) :]
        name = " or ".join(repository.describe_step(*pair) for pair in itertools.pairwise(line))
        is_sure = len(line) == 2 and bool(
            line == whole or self._explains(at(line[0]), at(line[1]), f"{name} alone")
        )
        fix = f"undo that, or stay on {repository.title(line[0])}"
        files = repository.files(line[0], line[-1])
        look = ", ".join(files[:6]) + (f" and {len(files) - 6} more files" if len(files) > 6 else "")
        return Cause(name, fix, "confirmed" if is_sure else "suspected", [f"what it changed in {look}"])
