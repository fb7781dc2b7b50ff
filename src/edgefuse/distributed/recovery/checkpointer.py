"""Decides when a job's checkpoints are written, and by which workers. `Job` tells it where the script is."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from edgefuse.distributed.errors import Stopped, warn
from edgefuse.distributed.membership.process_group import Call, ProcessGroup
from edgefuse.distributed.recovery import signals
from edgefuse.distributed.recovery.checkpoints import CheckpointFolder, State
from edgefuse.distributed.recovery.identity import Identity, used_optimisers
from edgefuse.distributed.recovery.outside_masks import OutsideMasks
from edgefuse.distributed.recovery.schedule import Schedule
from edgefuse.distributed.recovery.snapshots import Snapshots


@dataclass
class Checkpointer:
    group: ProcessGroup
    folder: CheckpointFolder | None  # None for a job that trains nothing
    schedule: Schedule
    identity: Identity
    masks: OutsideMasks
    claim: ExitStack  # holds the folder's lock

    def __post_init__(self) -> None:
        replica = self._replica = self.group.replica
        self._process = os.getpid()
        self.snapshots = Snapshots(replica, watches_script=self.folder is not None)
        self._is_closed = False
        # The first two decide when all workers save together, so they are the same on all.
        self.schedule.restart(replica.step)
        self._was_saved_midway = False
        self._on_disk = (replica.step, self.masks.stored())  # as far as this worker knows
        self._take_snapshot()
        if replica.optimiser:
            used_optimisers.add(replica.optimiser)
        if self.folder:
            self.claim.enter_context(signals.listening(self.save_alone, lambda: self.snapshots.has_stepped))

    def _take_snapshot(self) -> None:
        may_have_to_save = self.folder or (self.group.network.links and self._replica.optimiser)
        if may_have_to_save:
            self.snapshots.start_iteration(self.group.has_current_weights)

    def start_iteration(self, call: Call, is_last: bool = False) -> None:
        """Between two iterations, on all workers. A checkpoint that cannot be written is only warned of."""
        self._take_snapshot()
        signals.exit_if_signalled()
        if self.folder and (self._was_saved_midway or self._is_due(call, is_last)):
            try:
                self._save_together(call)
            except Stopped:  # which is an OSError too
                raise
            except OSError as error:
                self._warn_of(error, "Training goes on, but a restart would resume from an earlier step")

    def _is_due(self, call: Call, is_last: bool) -> bool:
        step = self._replica.step
        return (
            step != self.schedule.last_step if is_last else self.schedule.is_due(step, call, self.group.comm)
        )

    def save_now(self, call: Call) -> Path:
        """At the script's request. Raises OSError on all workers."""
        if not self.snapshots.has_stepped:  # it may have changed the weights since the loop ended
            self._take_snapshot()
        return self._save_together(call)

    def _save_together(self, call: Call) -> Path:
        """A collective, in which one worker on each machine writes."""
        folder = self.folder
        assert folder is not None

        def write() -> str:
            state = self._replica.state()
            name = folder.name_for(state, self.group.view.half)
            if self.group.network.is_first_here(self.group.view.members):
                folder.write(name, self.labelled(state))
            return str(name)

        # A scheduler may yet step in this iteration, so such a checkpoint is written again at its end.
        self.schedule.restart(self._replica.step)
        self._was_saved_midway = self.snapshots.has_stepped and bool(self._replica.also)
        call(lambda: None)  # whose vote compares the workers' weights
        path = folder.path / call(write)
        self._on_disk = (self._replica.step, self.masks.stored())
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
        """Saves even if the job has no folder. Returns a sentence on the outcome."""
        fallback = Path(f"edgefuse-{int(self.group.monitor.baseline['time'])}").absolute()
        folder = self.folder or CheckpointFolder(fallback, self._replica.is_finite_state)
        try:
            step = self._save_newest(folder)
        except OSError as error:
            return f"Saving a checkpoint failed: {error}"
        if step is None:
            return "This worker has no trained weights that are current, so it saved nothing"
        return f"To go on from step {step}, start again with checkpoints={str(folder.path)!r}"

    def _save_newest(self, folder: CheckpointFolder) -> int | None:
        """The step that a restart resumes from, or None if this worker has nothing to offer. Raises OSError."""
        state = self.snapshots.newest() if self.group.has_current_weights else None
        if state is None:
            return None
        step = state["step"]
        masks = self.masks.stored()
        saved_step, saved_masks = self._on_disk
        is_amended = step == saved_step and (masks != saved_masks or self._was_saved_midway)
        name = folder.name_for(state, self.group.view.half)
        if is_amended or (step > saved_step and not folder.has_new(name)):
            folder.write(name, self.labelled(state))
        if step >= saved_step:
            self._on_disk = (step, masks)
        return self._on_disk[0]

    def close(self) -> None:
        """Saves what is unsaved, and frees the folder."""
        with self.claim:
            self.save_alone()
            self._is_closed = True

    def labelled(self, state: State) -> State:
        """With what it belongs to."""
        return state | {"identity": asdict(self.identity), "outside masks": self.masks.stored()}

    def _warn_of(self, error: OSError, outcome: str) -> None:
        warn(
            f"a checkpoint could not be written after {self._replica.step} steps: {error}. {outcome}",
            stacklevel=4,
        )
