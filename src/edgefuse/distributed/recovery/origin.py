"""The state that `shard` starts from: the job's own checkpoint, another job's weights, or the first worker's model."""

import sys
from pathlib import Path
from typing import Any

from edgefuse.core.formats import CHECKPOINT
from edgefuse.distributed import state
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.errors import warn
from edgefuse.distributed.recovery import identity
from edgefuse.distributed.recovery.checkpoints import CheckpointFolder, Found, State
from edgefuse.distributed.recovery.identity import Identity
from edgefuse.distributed.recovery.outside_masks import OutsideMasks
from edgefuse.distributed.replica import Replica

Shared = dict[str, Any]  # a state's "path" and "content", as the result of a call


class Origin:
    def __init__(
        self, replica: Replica, folder: CheckpointFolder | None, warm_start: Path | None, seed: int | None
    ) -> None:
        """`seed` is the one that the caller asked for, if any. Raises TypeError for a state that cannot be stored."""
        self._replica, self._folder, self._warm_start, self._seed = replica, folder, warm_start, seed
        self._own_state = state.encoded(replica.state(), CHECKPOINT)

    def find(self, comm: Communicator) -> dict[str, Shared]:
        """A collective. All workers get the same result."""
        if self._folder and (checkpoint := _best(comm, self._folder)):
            return {"checkpoint": checkpoint}
        found = {"first worker": {"content": as_payload(comm.broadcast(lambda: self._own_state, 0))}}
        if self._warm_start:
            found["weights"] = self._weights(comm, self._warm_start)
        return found

    def _weights(self, comm: Communicator, path: Path) -> Shared:
        if comm.all_gather_object(path.is_file())[0]:
            return {"path": str(path), "content": as_payload(comm.broadcast(path.read_bytes, 0))}
        if found := _best(comm, CheckpointFolder(path, self._replica.is_finite_state)):
            return found
        raise FileNotFoundError(f"warm_start must be a checkpoint or a folder that holds one, but is {path}")

    def adopt(
        self, found: dict[str, Shared], data: dict[str, str], is_first: bool
    ) -> tuple[Identity, OutsideMasks]:
        """Gives the model and the optimiser what `find` found. Raises ValueError."""
        if "checkpoint" in found:
            return self._resume(_decoded(found["checkpoint"]), found["checkpoint"]["path"], data, is_first)
        try:
            self._replica.adopt(_decoded(found["first worker"]))
        except ValueError as error:
            raise ValueError(f"cannot start from the first worker's model: {error}") from None
        if weights := found.get("weights"):
            try:
                stored = _decoded(weights)
                if mismatch := self._replica.mismatch(stored):
                    raise ValueError(f"{mismatch}; use the same model, or leave out warm_start")
            except ValueError as error:
                raise ValueError(f"cannot take the weights of {weights['path']}: {error}") from None
            self._replica.adopt_weights(stored)
            _say(f"starting with the weights of {weights['path']}", is_first)
        return Identity.of(self._replica, data), OutsideMasks()

    def _resume(
        self, stored: State, path: str, data: dict[str, str], is_first: bool
    ) -> tuple[Identity, OutsideMasks]:
        replica = self._replica
        ours = Identity.of(replica, data)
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
            if differences := identity.changed_data(ours, theirs or ours):
                _warn(f"the checkpoint {path} was trained on other data: {identity.listed(differences)}")
        elif differences := self._differences(ours, theirs, stored):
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
        unchecked = (
            "" if theirs else ". It has version 1, which does not record its data, so that is not checked"
        )
        _say(f"resuming at step {stored['step']} from the checkpoint {path}{unchecked}", is_first)
        masks = stored.get("outside masks", {}) if replica.optimiser else {}
        return theirs or ours, OutsideMasks(**masks, refusal=refusal)

    def _differences(self, ours: Identity, theirs: Identity | None, stored: State) -> list[str]:
        found = identity.differences(ours, theirs, stored, self._replica)
        if self._seed is not None and self._seed != stored["seed"]:
            found.append(f"seed was {stored['seed']}, and is now {self._seed}")
        return found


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
    return state.decoded(shared["content"].numpy().tobytes(), CHECKPOINT)


def _say(message: str, is_first: bool) -> None:
    if is_first:
        sys.stderr.write(f"edgefuse: {message}\n")


def _warn(message: str) -> None:
    warn(message, stacklevel=5)
