"""When the periodic checkpoints are due, by steps and by time. All workers must decide alike."""

import math
import time
from dataclasses import dataclass
from typing import Any

from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.membership.process_group import Call

_MAX_STEPS_BETWEEN_LOOKS = 10


@dataclass
class Schedule:
    steps: int | None
    seconds: float | None

    @classmethod
    def checked(cls, steps: Any, seconds: Any, keep: Any) -> "Schedule":
        """From the arguments of `shard`. Raises ValueError."""
        for name, value in (("checkpoint_every", steps), ("keep_checkpoints", keep)):
            if not (value is None or (isinstance(value, int | float) and 1 <= value < math.inf)):
                raise ValueError(f"{name} must be from 1 up, or None, but is {value!r}")
        if not (seconds is None or (isinstance(seconds, int | float) and seconds > 0)):
            raise ValueError(f"checkpoint_seconds must be above 0, or None, but is {seconds!r}")
        return cls(steps and int(steps), seconds)

    def restart(self, step: int) -> None:
        """At the job's start, and whenever all workers try to save."""
        self.last_step = step
        self._last_time = time.monotonic()
        self._next_look = step + 1

    def is_due(self, step: int, call: Call, comm: Communicator) -> bool:
        """The clocks differ, so the first worker's is read in a call. That is spared while much time is left."""
        if self.steps and step // self.steps > self.last_step // self.steps:
            return True
        if self.seconds is None or step < self._next_look:
            return False
        elapsed = call(lambda: comm.all_gather_object(time.monotonic() - self._last_time)[0])
        steps_left = (self.seconds - elapsed) / max(elapsed, 1e-9) * (step - self.last_step)
        self._next_look = step + max(int(min(steps_left / 2, _MAX_STEPS_BETWEEN_LOOKS)), 1)
        return bool(elapsed >= self.seconds)
