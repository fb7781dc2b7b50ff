"""A slice of the rows is a view in torch, but a copy here. `FactoryMode` refuses code that could tell them apart."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.distributed.tensor.row_sharding import ShardContext
from edgefuse.distributed.tensor.sharded import Sharded, refuse
from edgefuse.runtime.torch_state import version

_REMEDY = "; assign to the whole instead, as in x[:5] = 0, or clone the slice"


@dataclass(frozen=True)
class _Slice:
    base: Tensor
    copy: Tensor
    versions: tuple[int, int]


def _storage_of(tensor: Tensor) -> Tensor:
    local = tensor.local if isinstance(tensor, Sharded) else tensor
    return local if local._base is None else local._base


def record_slice(base: Sharded, copy: Tensor) -> None:
    ends = _storage_of(base), _storage_of(copy)
    base.sharding.context.slices_taken.append(_Slice(*ends, (version(ends[0]), version(ends[1]))))


def check(context: ShardContext, name: str = "", args: Any = ()) -> None:
    """Before each call of a closure, and after its last."""
    if name == "__setitem__" and isinstance(args[2], Tensor):  # x[:5] *= 2 writes its slice back
        value = _storage_of(args[2])
        context.slices_taken = [each for each in context.slices_taken if each.copy is not value]
    for each in context.slices_taken:
        if version(each.copy) != each.versions[1]:
            refuse("a slice of rows that was changed in place, before the call", f"is a copy{_REMEDY}")
        has_changed = version(each.base) != each.versions[0]
        if has_changed and any(_storage_of(t) is each.copy for t in tensors_in(args)):
            refuse("a slice of rows whose original has changed, used", f"is a copy{_REMEDY}")
