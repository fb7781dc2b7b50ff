"""Decides when a job's checkpoints are written, and by which workers. `Job` tells it where the script is."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgefuse.distributed.council import Stopped
from edgefuse.distributed.recovery import signals
from edgefuse.distributed.recovery.checkpoints import CheckpointFolder, State
from edgefuse.distributed.recovery.identity import Identity, used_optimisers
from edgefuse.distributed.recovery.outside_masks import OutsideMasks
from edgefuse.distributed.recovery.snapshots import Snapshots
from edgefuse.distributed.team import Team
from edgefuse.distributed.training import Training

Call = Callable[[Callable[[], Any]], Any]  # runs a function on all workers


class Checkpointer:
    def __init__(
        self,
        team: Team,
        training: Training,
        folder: CheckpointFolder | None,
        every: int,
        identity: Identity,
        masks: OutsideMasks,
        claim: ExitStack,
    ) -> None:
        """`claim` holds the folder's lock. A job that trains nothing has no `folder`."""
        self._team, self._training, self._identity, self.masks = team, training, asdict(identity), masks
        self.folder, self._every, self._claim, self._process = folder, every, claim, os.getpid()
        self.snapshots = Snapshots(training, watches_script=folder is not None)
        self._is_closed = False
        # The first two decide when all workers save together, so they are the same on all.
        self._last_attempt = training.step
        self._was_saved_midway = False
        self._on_disk = (training.step, masks.stored())  # as far as this worker knows
        self._take_snapshot()
        if training.optimiser:
            used_optimisers.add(training.optimiser)
        if folder:
            claim.enter_context(signals.listening(self.save_alone, self._is_finishing_iteration))

    def _take_snapshot(self) -> None:
        may_have_to_save = self.folder or (self._team.network.links and self._training.optimiser)
        if may_have_to_save:
            self.snapshots.at_top(self._team.is_current)

    def _is_finishing_iteration(self) -> bool:
        return self.snapshots.has_stepped

    def at_top(self, call: Call, is_last: bool = False) -> None:
        """Between two iterations, on all workers. A checkpoint that cannot be written is only warned of."""
        self._take_snapshot()
        signals.end_if_told()
        step, last = self._training.step, self._last_attempt
        is_due = step != last if is_last else step // self._every > last // self._every
        if self.folder and (is_due or self._was_saved_midway):
            try:
                self._save_together(call)
            except Stopped:  # which is an OSError too
                raise
            except OSError as error:
                self._warn_of(error, "Training goes on, but a restart would resume from an earlier step")

    def save_now(self, call: Call) -> Path:
        """At the script's request. Raises OSError on all workers."""
        if not self.snapshots.has_stepped:  # it may have changed the weights since the loop ended
            self._take_snapshot()
        return self._save_together(call)

    def _save_together(self, call: Call) -> Path:
        """Once on each machine."""
        folder, team = self.folder, self._team
        assert folder is not None

        def write() -> str:
            training = self._training.state()
            name = folder.name_for(training, team.decree.half)
            if team.network.is_first_here(team.decree.members):
                folder.write(name, self._labelled(training))
            return str(name)

        # A scheduler may yet step in this iteration, so such a checkpoint is written again at its end.
        self._last_attempt = self._training.step
        self._was_saved_midway = self.snapshots.has_stepped and bool(self._training.also)
        call(lambda: None)  # whose vote compares the workers' weights
        path = folder.path / call(write)
        self._on_disk = (self._training.step, self.masks.stored())
        return path

    def save_alone(self) -> None:
        """As the loop or the process ends, when the other workers may be elsewhere, or gone."""
        is_forked = os.getpid() != self._process
        try:
            if self.folder and not (self._is_closed or is_forked):
                self._save_newest(self.folder)
        except OSError as error:
            self._warn_of(error, "A restart will resume from an earlier step")

    def save_at_stop(self) -> str:
        """Even for a job without a folder. Returns a sentence on the outcome."""
        job = self._team.monitor.log.job.partition(".")[0]
        folder = self.folder or CheckpointFolder(
            Path(f"edgefuse-{job}").absolute(), self._training.is_finite_state
        )
        try:
            step = self._save_newest(folder)
        except OSError as error:
            return f"Saving a checkpoint failed: {error}"
        if step is None:
            return "This worker has no trained weights that are current, so it saved nothing"
        return f"To go on from step {step}, start again with checkpoints={str(folder.path)!r}"

    def _save_newest(self, folder: CheckpointFolder) -> int | None:
        """The step that a restart resumes from, or None if this worker has nothing to offer. Raises OSError."""
        training = self.snapshots.newest() if self._team.is_current else None
        if training is None:
            return None
        step, masks = training["step"], self.masks.stored()
        saved_step, saved_masks = self._on_disk
        is_amended = step == saved_step and (masks != saved_masks or self._was_saved_midway)
        name = folder.name_for(training, self._team.decree.half)
        if is_amended or (step > saved_step and not folder.has_new(name)):
            folder.write(name, self._labelled(training))
        if step >= saved_step:
            self._on_disk = (step, masks)
        return self._on_disk[0]

    def close(self) -> None:
        """Saves what is unsaved, and frees the folder."""
        with self._claim:
            self.save_alone()
            self._is_closed = True

    def _labelled(self, training: State) -> State:
        return training | {"identity": self._identity, "outside masks": self.masks.stored()}

    def _warn_of(self, error: OSError, outcome: str) -> None:
        warnings.warn(
            f"edgefuse: a checkpoint could not be written after {self._training.step} steps: {error}. {outcome}",
            RuntimeWarning,
            stacklevel=4,
        )
