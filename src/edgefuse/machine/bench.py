"""`Bench`: what the cases of one probe share, which is the device, its threads, and memory to work on."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core import limits, settings
from edgefuse.core.errors import CompileError
from edgefuse.jit.compiler import Generator, compiled
from edgefuse.jit.target import host
from edgefuse.machine.figures import Key


def usable(name: str | torch.device) -> torch.device:
    try:
        probe = torch.ones(1, device=name)
        float(probe)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {str(name)!r} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return limits.total_memory()


@dataclass(frozen=True)
class Bench:
    device: torch.device
    largest: int  # the largest working set, in bytes

    @functools.cached_property
    def threads(self) -> int:
        return limits.physical_cores() if self.device.type == "cpu" else 0

    @functools.cached_property
    def has_kernels(self) -> bool:
        """Whether our kernels run here. If not, the same figures come from torch's ops."""
        try:
            return self.device.type == "cpu" and settings.backend() != "reference" and bool(host())
        except CompileError:
            return False

    def key(self, family: str, name: str, threads: int | None = None, **fields: object) -> Key:
        return Key(family, name, threads=threads or self.threads, **fields)  # type: ignore[arg-type]

    @functools.cached_property
    def _arena(self) -> Tensor:
        count = self.largest // 4 + 1024
        if self.device.type == "cpu":
            return memory.empty((count,), torch.float32).fill_(1)
        return torch.ones(count, dtype=torch.float32, device=self.device)

    def floats(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The first `count` values of the buffer that all cases share."""
        if count * dtype.itemsize > self._arena.nbytes:
            raise ValueError(f"{count} values of {dtype} do not fit the probe's {self.largest} bytes")
        return self._arena.view(dtype)[:count]

    def random(self, *shape: int, dtype: str = "float32") -> Tensor:
        values = np.random.default_rng(0).random(shape, np.float32)
        return torch.from_numpy(values).to(self.device, getattr(torch, dtype))

    @functools.cached_property
    def _accumulators(self) -> dict[str, Tensor]:
        """The initial values of the loops' sums, and the place for their result."""
        return {name: torch.zeros(16, dtype=torch.float64, device="cpu") for name in ("start", "result")}

    def launch(self, kernel: tuple[Generator, *tuple[Hashable, ...]], threads: int, **arguments: int) -> None:
        pointers = {name: tensor.data_ptr() for name, tensor in self._accumulators.items()}
        compiled(*kernel).launch(threads, arguments | pointers | {"parts": threads})
