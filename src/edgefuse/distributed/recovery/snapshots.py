"""The newest state from which a restarted script reaches the same weights.

A restart begins at the top of the training loop. But an iteration goes on after `job.step`, to step a scheduler for
instance. So a state from the middle of an iteration will do only if the rest of that iteration would not change it.
Otherwise the copy from the top of the iteration is saved, and its step is taken again.
"""

import contextlib
import copy
from collections.abc import Iterator

from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.recovery.checkpoints import State
from edgefuse.distributed.replica import Replica


class Snapshots:
    def __init__(self, replica: Replica, watches_script: bool) -> None:
        """Without `watches_script`, only the top of an iteration is ever offered."""
        self._replica = replica
        self._watches_script = watches_script
        self._top: State | None = None
        self._adoptions = replica.adoptions
        self._after_step: dict[str, object] = {}  # the digests as the step left them
        # The parts of the state that the script changes after a step, as far as it has been seen to.
        self._script_changes = {f"also {at}" for at in range(len(replica.also))}
        self.has_stepped = False  # in this iteration
        self._is_in_call = False

    def start_iteration(self, is_current: bool) -> None:
        """`is_current` is whether this worker holds the weights that training has reached."""
        if self._after_step and self._adoptions == self._replica.adoptions:
            self._script_changes |= self._changed()
        self._top = _copied(self._replica.state()) if is_current else None
        self._adoptions = self._replica.adoptions
        self._after_step = {}
        self.has_stepped = self._is_in_call = False

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        self._is_in_call = True
        yield
        self._is_in_call = False  # but not after an exception, which leaves the iteration unfinished

    def after_step(self) -> None:
        self._after_step = self._digests() if self._watches_script else {}
        self.has_stepped = True

    def discard(self) -> None:
        """For weights that may be corrupt."""
        self._top = None
        self._after_step = {}

    def newest(self) -> State | None:
        if self._adoptions != self._replica.adoptions:  # this worker's state was wrong, and was replaced
            return None
        return self._replica.state() if self._has_finished_iteration() else self._top

    def _has_finished_iteration(self) -> bool:
        if self._is_in_call or not self._after_step:
            return False
        changed = self._changed()
        has_new_weights = "model" in changed - self._script_changes  # such as the best so far, before a break
        return self._script_changes <= changed and not has_new_weights

    def _changed(self) -> set[str]:
        return {part for part, digest in self._digests().items() if digest != self._after_step[part]}

    def _digests(self) -> dict[str, object]:
        now = self._replica.state()
        parts = {f"also {at}": each for at, each in enumerate(now["also"])}
        parts |= {"model": now["model"], "settings": now["optimiser"]["param_groups"]}
        random = now["random"]
        generators = (state.digest_of([random["torch"], random["numpy"]]), hash(random["python"]))
        return {name: state.digest_of(part) for name, part in parts.items()} | {"random": generators}


def _copied(live: State) -> State:
    """The random state is a copy already, and cloning a tensor is much faster than its deep copy."""
    copies = {id(each): each.detach().clone() for each in tensors_in(live | {"random": None})}
    return copy.deepcopy(live, copies | {id(live["random"]): live["random"]})
