"""The model with the best score so far, which `Job.keep_best` keeps in memory and beside the checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefuse.core import files, formats
from edgefuse.distributed import state
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.errors import warn
from edgefuse.distributed.membership.process_group import Call, ProcessGroup
from edgefuse.distributed.recovery.checkpoints import State

NAME = "best.safetensors"  # a checkpoint with one more entry, "best"
_SIGNS = {"max": 1, "min": -1}


@dataclass(frozen=True)
class Best:
    """A score, the number of steps after which it was reached, and whether "max" or "min" is best."""

    score: float
    step: int
    mode: str


def find(comm: Communicator, folder: Path) -> dict[str, Any] | None:
    """A collective. The "path" and "content" of the latest sound file that any worker has."""
    path = folder / NAME
    step = -1
    content = b""
    try:
        content = path.read_bytes()
        step = Best(**state.decoded(content, formats.CHECKPOINT)["best"]).step
    except FileNotFoundError:
        pass
    except formats.NewerVersionError as error:
        raise ValueError(f"cannot read {path}: it {error}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warn(f"refusing the best model {path}, which the next best will replace: {error}")
    steps = comm.all_gather_object(step)
    if max(steps) < 0:
        return None
    return {
        "path": str(path),
        "content": as_payload(comm.broadcast(lambda: content, steps.index(max(steps)))),
    }


class BestModel:
    def __init__(
        self, group: ProcessGroup, folder: Path | None, label: Callable[[State], State], stored: State | None
    ) -> None:
        """`label` adds what the job's checkpoints belong to. `stored` is what an earlier job kept."""
        self._group = group
        self._folder = folder
        self._label = label
        self.record = Best(**stored["best"]) if stored else None
        # None on a worker that was out of the job at that time.
        self._content = state.encoded(stored, formats.CHECKPOINT) if stored else None

    def offer(self, call: Call, score: Any, mode: str) -> bool:
        """Whether the present model is the best. A restart may reach the best step again."""
        group = self._group
        if mode not in _SIGNS:
            raise ValueError(f'mode must be "max" or "min", but is {mode!r}')
        if self.record and self.record.mode != mode:
            raise ValueError(
                f"mode is {mode!r}, but the best model so far was chosen by {self.record.mode!r}"
            )
        own = float(score)
        # The first worker's score counts, and this call's vote compares the workers' weights.
        offered = Best(call(lambda: group.comm.all_gather_object(own)[0]), group.replica.step, mode)
        if math.isnan(offered.score):
            return False
        if self.record and _SIGNS[mode] * offered.score <= _SIGNS[mode] * self.record.score:
            return offered == self.record
        written: list[bytes] = []
        call(lambda: written.append(self._write(offered)))
        self.record = offered
        self._content = None if group.was_replayed else written[-1]
        return True

    def _write(self, best: Best) -> bytes:
        group = self._group
        content = state.encoded(self._label(group.replica.state()) | {"best": vars(best)}, formats.CHECKPOINT)
        if self._folder and group.network.is_first_here(group.view.members):
            try:
                files.replace(self._folder / NAME, content, durable=True)
            except OSError as error:
                warn(f"the best model could not be written: {error}. It is kept in memory")
        return content

    def load(self, call: Call) -> None:
        """Gives the model its weights and buffers."""
        if self.record is None:
            raise RuntimeError("no best model has been kept; call keep_best with a score that is not NaN")
        comm = self._group.comm

        def shared() -> Any:
            holders = comm.all_gather_object(self._content is not None)
            if not any(holders):
                raise RuntimeError(
                    f"the workers that held the best model are gone; it is in {NAME}, if anywhere"
                )
            content = comm.broadcast(lambda: self._content or b"", holders.index(True))
            stored = state.decoded(content, formats.CHECKPOINT)
            return {name: stored[name] for name in ("model", "other parameters")}

        stored = call(shared)
        self._group.replica.adopt_weights(stored)
        if self._group.replica.optimiser:
            self._group.replica.adopt_other_parameters(stored)
