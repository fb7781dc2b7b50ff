"""The table of sharding rules, and `Call`: one call of a torch function, as `rules.call` hands it to a rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.distributed.tensor.placement import from_local, full_tensor, local_rows
from edgefuse.distributed.tensor.row_sharding import Sharding
from edgefuse.distributed.tensor.sharded import CROSSES_WORKERS, Sharded, refuse

Rule = Callable[["Call"], Any]
RULES: dict[str, Rule] = {}  # by the function's name, without the underscores at its ends


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str  # as written, such as "add_" or "__iadd__"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def stem(self) -> str:
        return self.name.strip("_")

    @property
    def is_in_place(self) -> bool:
        augmented = self.name.startswith("__i") and self.stem not in ("int", "index", "invert", "iter")
        return augmented or (self.name.endswith("_") and not self.name.endswith("__"))

    @property
    def x(self) -> Any:
        return self.given(0, "input x self tensors")

    def given(self, position: int, names: str, default: Any = None) -> Any:
        """The argument at this position, or under any of these keywords."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names.split() if name in self.kwargs), default)

    def dims(self, position: int, default: int | None = None) -> list[int]:
        """The dimensions of `x` that the argument at this position names."""
        return dimensions(self.given(position, "dim axis", default), self.x.dim())

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def run(self, change: Callable[[Any], Any]) -> Any:
        return self.function(*map_tensors(change, self.args), **map_tensors(change, self.kwargs))

    def on_meta(self) -> Any:
        """Gives the whole result's shape, or torch's own error."""
        return self.run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def refuse(self, why: str = CROSSES_WORKERS) -> NoReturn:
        refuse(self.name, why)

    def primary(self) -> Sharded:
        """The operand whose rows stay where they are."""
        operands = [tensor for tensor in self.tensors() if isinstance(tensor, Sharded)]
        return operands[0] if self.is_in_place else min(operands, key=lambda tensor: tensor.is_factory_result)

    def aligned(self, tensor: Tensor, sharding: Sharding, axis: int) -> Tensor:
        """What this worker needs of an operand whose dimension `axis` broadcasts against the rows."""
        if isinstance(tensor, Sharded) and tensor.axis != axis:
            tensor = full_tensor(tensor) if tensor.is_factory_result else self.refuse()
        if axis < 0 or tensor.shape[axis] == 1:
            return tensor
        if tensor.shape[axis] != sharding.size:
            raise RuntimeError(
                f"{self.name} got {tensor.shape[axis]} and {sharding.size} rows, which must be equal"
            )
        return local_rows(sharding, tensor, axis)

    def row_by_row(self, result_axis: Callable[[Tensor], int] | None = None) -> Any:
        """Broadcasts the operands against each other, and runs the function on our rows."""
        if self.is_in_place and not isinstance(self.x, Sharded):
            return self.run(full_tensor)
        primary = self.primary()
        back = primary.dim() - primary.axis
        before = primary.local
        out = self.run(lambda tensor: self.aligned(tensor, primary.sharding, tensor.dim() - back))
        axis = result_axis or (lambda result: result.dim() - back)
        if out is before:
            return primary
        return map_tensors(lambda result: from_local(result, primary.sharding, axis(result)), out)


def dimensions(given: int | Sequence[int] | None, count: int) -> list[int]:
    """None and an empty list mean all."""
    listed = [given] if isinstance(given, int) else list(given or range(count))
    if any(not -count <= dim < count for dim in listed):
        raise IndexError(f"dimension {given} is out of range for a tensor with {count}")
    return sorted({dim % count for dim in listed})
