"""When each large tensor of a step is created, read and freed, counted in ops. The memory advice replays this."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from edgefuse.core.trees import tensors_in
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.work import parts

_MIN_TENSOR_BYTES = 1 << 16
_MAX_OPS = 100_000


@dataclass(slots=True)
class Lifetime:
    nbytes: int
    created: int
    freed: int | None = None  # the first op that ran without it; None if it outlived the step
    readers: list[int] = field(default_factory=list)


class Location(NamedTuple):
    """Where an op ran."""

    scope: Scope
    phase: str
    origin: int | None  # for an op of backward, the op of forward that it belongs to; -1 if unknown


class Lifetimes:
    def __init__(self) -> None:
        self.resident = int(psutil.Process().memory_info().rss)  # as the step began
        self.ops: list[Location] = []
        self.seconds: list[float] = []  # of each op
        self.tensors: list[Lifetime] = []
        # Torch's own weak reference, since a Python one would stop our kernels from reusing the memory.
        self._alive: dict[int, tuple[StorageWeakRef, Lifetime]] = {}

    def add(self, where: Location, seconds: float, inputs: Any, outputs: Any) -> None:
        if (now := len(self.ops)) >= _MAX_OPS:
            return
        self.ops.append(where)
        self.seconds.append(seconds)
        for key in [key for key, (storage, _) in self._alive.items() if storage.expired()]:
            self._alive.pop(key)[1].freed = now
        read = {storage._cdata for storage in _storages(inputs)}
        for key in read & self._alive.keys():
            self._alive[key][1].readers.append(now)
        for storage in _storages(outputs):
            is_new = storage._cdata not in read and storage._cdata not in self._alive
            if is_new and storage.nbytes() >= _MIN_TENSOR_BYTES:
                self.tensors.append(Lifetime(storage.nbytes(), now))
                self._alive[storage._cdata] = StorageWeakRef(storage), self.tensors[-1]

    def close(self) -> None:
        self.add(Location(Scope(""), "forward", None), 0, [], [])
        self._alive.clear()


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    dense = (part for tensor in tensors_in(tree) for part in parts(tensor))
    return [part.untyped_storage() for part in dense if part.layout is torch.strided and part.is_cpu]
