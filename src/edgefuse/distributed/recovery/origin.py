"""The state that `shard` starts from: the job's own checkpoint, another job's weights, or the first worker's model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefuse.core.formats import CHECKPOINT
from edgefuse.distributed import state
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.errors import say, warn
from edgefuse.distributed.recovery import best, identity
from edgefuse.distributed.recovery.checkpoints import CheckpointFolder, Found, State
from edgefuse.distributed.recovery.identity import Identity, Settings
from edgefuse.distributed.recovery.outside_masks import OutsideMasks
from edgefuse.distributed.replica import Replica

Shared = dict[str, Any]  # a state's "path" and "content", as the result of a call


@dataclass
class Origin:
    replica: Replica
    folder: CheckpointFolder | None
    warm_start: Path | None
    seed: int | None  # the one that the caller asked for, if any
    is_first: bool  # of the workers, which says where the job starts from

    def __post_init__(self) -> None:
        """Raises TypeError for a state that cannot be stored."""
        self._own_state = state.encoded(self.replica.state(), CHECKPOINT)

    def find(self, comm: Communicator) -> dict[str, Shared]:
        """A collective. All workers get the same result."""
        found = {}
        if self.folder and (kept := best.find(comm, self.folder.path)):
            found["best"] = kept
        if self.folder and (checkpoint := _best(comm, self.folder)):
            return found | {"checkpoint": checkpoint}
        found["first worker"] = {"content": as_payload(comm.broadcast(lambda: self._own_state, 0))}
        if self.warm_start:
            found["weights"] = self._weights(comm, self.warm_start)
        return found

    def _weights(self, comm: Communicator, path: Path) -> Shared:
        if comm.all_gather_object(path.is_file())[0]:
            return {"path": str(path), "content": as_payload(comm.broadcast(path.read_bytes, 0))}
        if found := _best(comm, CheckpointFolder(path, self.replica.is_finite_state)):
            return found
        raise FileNotFoundError(f"warm_start must be a checkpoint or a folder that holds one, but is {path}")

    def adopt(
        self, found: dict[str, Shared], data: dict[str, str], loader: Settings
    ) -> tuple[Identity, OutsideMasks]:
        """Gives the model and the optimiser what `find` found. `loader` has a loader's settings. Raises ValueError."""
        if "checkpoint" in found:
            return self._resume(_decoded(found["checkpoint"]), found["checkpoint"]["path"], data, loader)
        try:
            self.replica.adopt(_decoded(found["first worker"]))
        except ValueError as error:
            raise ValueError(f"cannot start from the first worker's model: {error}") from None
        if weights := found.get("weights"):
            try:
                stored = _decoded(weights)
                if mismatch := self.replica.mismatch(stored):
                    raise ValueError(f"{mismatch}; use the same model, or leave out warm_start")
            except ValueError as error:
                raise ValueError(f"cannot take the weights of {weights['path']}: {error}") from None
            self.replica.adopt_weights(stored)
            if self.is_first:
                say(f"starting with the weights of {weights['path']}")
        return Identity.of(self.replica, data, loader), OutsideMasks()

    def best_model(self, found: dict[str, Shared], ours: Identity) -> State | None:
        """What an earlier job kept in the folder. Raises ValueError if that was another job."""
        if "best" not in found:
            return None
        stored = _decoded(found["best"])
        theirs = Identity(**stored["identity"])
        difference = self.replica.mismatch(stored)
        if self.replica.optimiser and not difference:
            difference = identity.listed(identity.differences(ours, theirs, stored, self.replica))
        if difference:
            raise ValueError(
                f"{found['best']['path']} is the best model of another job: {difference}. Move it away, or pass "
                "another folder as `checkpoints`"
            )
        return stored

    def _resume(
        self, stored: State, path: str, data: dict[str, str], loader: Settings
    ) -> tuple[Identity, OutsideMasks]:
        replica = self.replica
        ours = Identity.of(replica, data, loader)
        theirs = Identity(**stored["identity"]) if "identity" in stored else None

        def refusal(difference: str, can_keep_weights: bool = True) -> ValueError:
            fix = "To resume that job, undo the change. To start a new one, pass another folder as `checkpoints`"
            if can_keep_weights:
                fix += f", with warm_start={str(Path(path).parent)!r} if it should begin with these weights"
            return ValueError(
                f"cannot resume from the checkpoint of step {stored['step']}: {difference}. {fix}"
            )

        if mismatch := replica.mismatch(stored):
            raise refusal(mismatch, can_keep_weights=False)
        if replica.optimiser is None:  # nothing is trained, and a trained model may be tried on any graph
            if differences := identity.changed_data(ours, theirs or ours, "data"):
                _warn(f"the checkpoint {path} was trained on other data: {identity.listed(differences)}")
        elif differences := identity.differences(ours, theirs, stored, replica) + self._changed_seed(stored):
            raise refusal(identity.listed(differences))
        elif theirs is None and (differences := identity.possible_changes_in_version_1(ours, stored)):
            _warn(
                f"training goes on with the settings in the checkpoint {path}, though {identity.listed(differences)}. "
                "To use yours, pass another folder as `checkpoints`, and this one as `warm_start`"
            )
        try:
            replica.adopt(stored)
        except ValueError as error:
            raise refusal(str(error)) from None
        if not replica.is_finite_state(stored):
            _warn(
                f"the checkpoint {path} holds NaN or infinity, and there is no finite one; move it away to start anew"
            )
        if self.is_first:
            caveat = ". It has version 1, which does not record its data, so that is not checked"
            say(f"resuming at step {stored['step']} from the checkpoint {path}{'' if theirs else caveat}")
        masks = stored.get("outside masks", {}) if replica.optimiser else {}
        return theirs or ours, OutsideMasks(**masks, refusal=refusal)

    def _changed_seed(self, stored: State) -> list[str]:
        is_same = self.seed in (None, stored["seed"])
        return [] if is_same else [f"seed was {stored['seed']}, and is now {self.seed}"]


def _best(comm: Communicator, folder: CheckpointFolder) -> Shared | None:
    """The best checkpoint that any worker finds."""
    own = folder.best()
    found = [Found(**each) for each in comm.all_gather_object(vars(own) | {"content": None})]
    rank = max(range(comm.size), key=lambda rank: (found[rank].is_finite, found[rank].step))
    if found[rank].step >= 0:
        return {"path": found[rank].path, "content": as_payload(comm.broadcast(lambda: own.content, rank))}
    if damaged := [reason for each in found for reason in each.damaged]:
        raise ValueError(f"no checkpoint is sound ({damaged[0]}); move them away to start anew")
    return None


def _decoded(shared: Shared) -> State:
    return state.decoded(shared["content"], CHECKPOINT)


def _warn(message: str) -> None:
    warn(message, stacklevel=5)
