"""`SplitPlan`: a plan that has been cut for several workers, before any of them runs it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from edgefuse.frozen import file
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.sharded.cut import Cut
from edgefuse.frozen.stages import Stages
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.frozen.sharded.latency import SplitEstimate

_TEN_GIGABITS = 1.25e9  # in bytes a second


def share_path(folder: str | os.PathLike[str], worker: int, workers: int) -> Path:
    return Path(folder) / f"worker-{worker}-of-{workers}.safetensors"


class SplitPlan:
    """It comes from `Plan.split`."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut

    def input_rows(self, worker: int) -> Tensor:
        """The rows of `x` that this worker takes, in their order."""
        if worker not in range(self._cut.workers):
            raise ValueError(f"worker must be from 0 to {self._cut.workers - 1}, but is {worker!r}")
        return torch.from_numpy(self._cut.input_rows(worker).copy())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a file for each worker. Under `torchrun`, `load_plan(folder)` reads only the worker's own."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for worker in range(self._cut.workers):
            file.save(self._cut.share(worker), share_path(folder, worker, self._cut.workers))

    def estimate(
        self, *, link_seconds: float = 100e-6, bytes_per_second: float = _TEN_GIGABITS
    ) -> SplitEstimate:
        """The latency on workers that each have a machine like this one, and its current number of threads.

        The arguments are the time of an empty exchange, and the speed of each worker's link.
        """
        from edgefuse.frozen.sharded import latency

        if not (link_seconds >= 0 and bytes_per_second > 0):
            raise ValueError(
                f"a link cannot take {link_seconds} seconds and move {bytes_per_second} bytes a second"
            )
        threads = thread_count()
        shares = map(self._cut.share, range(self._cut.workers))
        found = [latency.loads_of(each, FullRun(Stages(each)), threads) for each in shares]
        loads, noisy = zip(*found, strict=True)
        return latency.simulated(
            np.stack(loads), threads, latency.Link(link_seconds, bytes_per_second), any(noisy)
        )

    def timeline(self, path: str | os.PathLike[str], **link: float) -> None:
        """Draws each worker's predicted work and transfers, as .png, .svg or .pdf. `link` is as for `estimate`."""
        from edgefuse.frozen.sharded import picture

        picture.save(path, self.estimate(**link))
