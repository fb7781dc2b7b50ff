"""The steps and evaluations of a job on one sharded graph. `sampled/trainer.py` has those of a job on a loader."""

from collections.abc import Callable
from typing import Any, TypeVar

from edgefuse.core import compat
from edgefuse.core.trees import map_tensors
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.tensor.factories import FactoryMode
from edgefuse.distributed.tensor.placement import full_tensor
from edgefuse.distributed.tensor.sharded import CannotShard

T = TypeVar("T")


class FullBatchTrainer:
    """Each method is a collective, for a call of the process group."""

    steps_per_epoch = 1

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.settings: dict[str, Any] = {}  # that a checkpoint records

    def start(self) -> dict[str, str]:
        """Loads this worker's rows. Returns a digest of each attribute of the data."""
        self._group.local_graph.data()
        return self._group.local_graph.digests()

    def compute_gradients(self, closure: Callable[[Any], Any]) -> float:
        """Returns the loss."""
        return self._group.replica.backward(self._run(closure), self._group.comm)

    def evaluate(self, closure: Callable[[Any], Any], loader: Any) -> Any:
        if loader is not None:
            raise TypeError("only a job that was given a loader evaluates on one; leave it out")
        return map_tensors(full_tensor, self._run(closure))

    def _run(self, closure: Callable[[Any], T]) -> T:
        local_graph = self._group.local_graph
        data = local_graph.data()
        with FactoryMode(self._group.context), compat.without_compiling():
            result = closure(data)
        if name := local_graph.changed():
            raise CannotShard(
                f"this model cannot be sharded: it changes data.{name} in place, so no step could be redone"
            )
        return result
