"""The end of a job. It is apart from `Job`, so that the handler for the process's exit does not keep that alive."""

import atexit
import sys
from contextlib import ExitStack

from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.recovery.checkpointer import Checkpointer


class Shutdown:
    def __init__(self, group: ProcessGroup, checkpointer: Checkpointer, closing: ExitStack) -> None:
        self._group, self._checkpointer, self._closing = group, checkpointer, closing
        self.is_closed = False
        atexit.register(self.at_exit)

    def at_exit(self) -> None:
        self.close(has_finished=not hasattr(sys, "last_value"))  # which an uncaught exception sets

    def close(self, has_finished: bool) -> None:
        if not self.is_closed:
            self.is_closed = True
            atexit.unregister(self.at_exit)
            with self._closing:
                self._checkpointer.close()
                self._group.close(has_finished)

    def stop(self, why: str) -> str:
        """For a job that cannot go on. Returns a sentence on what was saved."""
        outcome = self._checkpointer.save_at_stop()
        self._group.monitor.log_stop(why)
        self.close(has_finished=False)
        return outcome
