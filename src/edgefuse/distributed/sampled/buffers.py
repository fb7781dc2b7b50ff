"""The model's buffers in a sampled step, such as a batch norm's running statistics.

Each part starts from the buffers that the step began with. The step ends with the weighted mean of what they left.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.sampled import parts
from edgefuse.distributed.state import bytes_of
from edgefuse.distributed.tensor.sharded import CannotShard

Changes = dict[int, Tensor]  # the new values of some buffers, by their place in `Buffers`


class Buffers:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._slots = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not is_lazy(buffer) and buffer.layout is torch.strided
        ]
        self._before = [buffer.detach().clone() for _, _, buffer in self._slots]

    def __len__(self) -> int:
        return len(self._slots)

    def take_changes(self) -> Changes:
        """Returns what a closure has changed, whether in place or by assignment, and undoes it."""
        changes = {}
        for at, ((module, name, buffer), before) in enumerate(zip(self._slots, self._before, strict=True)):
            now = getattr(module, name)
            if now is not buffer:
                setattr(module, name, buffer)
            if now is None or now.shape != before.shape:
                raise CannotShard(
                    f"this model cannot be sharded: {type(module).__name__} changes the shape of its buffer "
                    f"{name}, so the parts of a batch have no mean of it"
                )
            if not (torch.equal(now, before) or torch.equal(bytes_of(now), bytes_of(before))):
                changes[at] = now.detach().clone()
        for at in changes:
            self._slots[at][2].data.copy_(self._before[at])
        return changes

    def average(
        self,
        comm: Communicator,
        ranges: Sequence[range],
        changes: Mapping[int, Changes],
        sizes: Sequence[int],
        changed: Sequence[int],
    ) -> None:
        """A collective. `changes` are those of this rank's parts, and `changed` the buffers that any part changed."""

        def vector_of(part: int) -> Tensor:
            values = [changes[part].get(at, self._before[at]) for at in changed]
            return torch.cat([each.reshape(-1).to("cpu", torch.float64) for each in values]).mul_(sizes[part])

        lengths = [self._before[at].numel() for at in changed]
        like = torch.zeros((), dtype=torch.float64, device="cpu").expand(sum(lengths))
        means = parts.total(comm, ranges, vector_of, like, "buffers") / sum(sizes)
        for at, mean in zip(changed, means.split(lengths), strict=True):
            buffer = self._slots[at][2]
            buffer.data.copy_((mean if buffer.is_floating_point() else mean.round()).view(buffer.shape))
