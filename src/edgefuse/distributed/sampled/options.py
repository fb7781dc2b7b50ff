"""The arguments of `shard` that only a loader has, checked."""

from dataclasses import dataclass
from typing import Any

from edgefuse.distributed.errors import warn
from edgefuse.distributed.sampled import parts as parts_of_batches
from edgefuse.distributed.sampled.batches import Batches, is_loader


@dataclass(frozen=True)
class Options:
    batches: Batches
    parts: int
    reduction: str
    cache_bytes: float | None

    @property
    def is_mean(self) -> bool:
        return self.reduction == "mean"

    def warn_of_idle_workers(self, workers: int) -> None:
        if self.parts < workers:
            warn(
                f"each batch is cut into {self.parts} parts, so {workers - self.parts} of the {workers} workers "
                f"have nothing to do; pass parts={workers} to shard, with a batch_size of at least that",
                stacklevel=3,
            )


def options_for(
    data: Any, mesh: object, parts: object, reduction: object, cache_bytes: object
) -> Options | None:
    """None if `data` is no loader. Raises TypeError or ValueError."""
    if not is_loader(data):
        if (parts, reduction, cache_bytes) != (None, "mean", None):
            raise ValueError("parts, reduction and cache_bytes are for a loader; leave them out for a graph")
        return None
    if mesh != "auto":
        raise ValueError(f"mesh is {mesh!r}, but only a whole graph has one; leave it out for a loader")
    batches = Batches(data)
    if parts is None:
        parts = parts_of_batches.default_count(batches.batch_size)
    if type(parts) is not int or not 1 <= parts <= batches.batch_size:
        raise ValueError(f"parts must be from 1 to the batch size, {batches.batch_size}, but is {parts!r}")
    if not isinstance(reduction, str) or reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", as the loss is, but is {reduction!r}')
    if not (cache_bytes is None or (isinstance(cache_bytes, int | float) and cache_bytes >= 0)):
        raise ValueError(f"cache_bytes must be a number from 0, but is {cache_bytes!r}")
    return Options(batches, parts, reduction, cache_bytes)
