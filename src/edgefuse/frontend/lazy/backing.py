"""Gives a lazy tensor real memory of its own, for what torch does without dispatch or would do too slowly with it.

`boundary.py` sends it the calls that may pick a few rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy.cells import alias_of
from edgefuse.frontend.lazy.edge_sets import blame
from edgefuse.frontend.lazy.tensor import Lazy, adopt, is_deferred, materialise
from edgefuse.runtime import stages
from edgefuse.runtime.torch_state import active_transform, composite_kernel

PICKS = {"__getitem__", "unbind", "split"}
_MAX_LAZY_PICKS = 8  # from one tensor. More are taken for a loop over its rows


def back(tensor: Lazy, cause: str) -> None:
    """Materialises it, and points its own storage at the elements."""
    if tensor.is_backed:
        return
    real = materialise(tensor, lambda: blame(cause))
    adopt(tensor, real)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data = alias_of(real)
    tensor.is_backed = True


def picked_in_loop(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch's own result, in plain tensors, once rows are picked too often to repay lazy ops. Until then, None."""
    if not (args and is_deferred(args[0]) and args[0].dim() and (picks := _picks(name, args, kwargs))):
        return None
    tensor = args[0]
    tensor.cell.picks += picks
    if not (tensor.is_backed or tensor.cell.picks > _MAX_LAZY_PICKS):
        return None
    if active_transform() or internals.dispatch_modes():
        return None
    back(tensor, name)
    with internals.without_torch_dispatch():
        return function(*args, **kwargs)


def _picks(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """How many small sets of rows the call takes."""
    if name == "__getitem__":
        first, *others = args[1] if type(args[1]) is tuple and args[1] else (args[1],)
        return int(_is_short(first) and all(type(part) in (int, slice) for part in others))
    rows = len(args[0])
    dim_at = 1 if name == "unbind" else 2
    dim = args[dim_at] if dim_at < len(args) else kwargs.get("dim", 0)
    if dim != 0 or len(args) < dim_at:
        return 0
    size = 1 if name == "unbind" else args[1]
    if type(size) is int:
        return rows // max(size, 1)
    return len(size) if isinstance(size, list | tuple) else 0


def _is_short(index: object) -> bool:
    if type(index) is slice:
        return index.start is not None or index.stop is not None
    return type(index) is int or (type(index) is Tensor and index.numel() < stages.MIN_ROWS)


def _before_setting_data(tensor: Tensor, value: Tensor) -> Any:
    with internals.without_subclass_functions():
        if isinstance(value, Lazy) and not isinstance(tensor, Lazy):
            back(value, "data")
        return composite_kernel(internals.can_set_data, tensor, value)


# `weight.data = lazy` takes the lazy tensor's storage, and of all its steps only this check is dispatched. The key
# is one that plain tensors lack. The kernel outlives the patch, as lazy tensors do.
_library = torch.library.Library("aten", "IMPL")
if not internals.STAGES.obstacle:
    _library.impl(internals.can_set_data, _before_setting_data, "PythonTLSSnapshot")
