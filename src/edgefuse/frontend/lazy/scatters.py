"""Scatters along any index, in any function. `boundary.py` and the patch's hooks on real tensors call it.

Each returns None where torch should run the call, as it must for a bad index, to raise its own error.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import deferral, ends
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.index_forms import is_index, over_batch, unrepeated
from edgefuse.frontend.lazy.ownership import lazy_copy
from edgefuse.frontend.lazy.tensor import awaits_stage, is_deferred, is_pending
from edgefuse.graph.indices import plain_index
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.torch_state import holds_plain_values, saved_tensor_hooks

NAMES = {"scatter_add", "index_add", "scatter_reduce", "index_reduce"}
_SCATTER_PARAMETERS = ("input", "dim", "index", "src", "reduce")
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}  # a mean is divided afterwards


def _can_receive(into: object, messages: Tensor, dim: int) -> bool:
    if not (isinstance(into, Tensor) and (holds_plain_values(into) or is_deferred(into))):
        return False
    if (into.dim(), into.dtype, into.device) != (messages.dim(), messages.dtype, messages.device):
        return False
    return into.dtype != torch.bool and all(
        into.shape[at] == messages.shape[at] for at in range(into.dim()) if at != dim
    )


def _end_for(row_set: RowSet, index: Tensor, shape: torch.Size, dim: int) -> Domain | RowIndex | None:
    """For a scatter into a tensor of this shape. The index may be repeated over the features."""
    end = row_set.end_of(index) if dim == 0 and row_set.has_same_hooks() else None
    if end is not None:
        return end if shape[0] >= row_set.index_of(end).needed else None
    if not (row_set.may_stage and saved_tensor_hooks() is None and is_index(index := plain_index(index))):
        return None
    ids = index if index.dim() == 1 else unrepeated(index, dim)
    return None if ids is None else over_batch(ids, math.prod(shape[:dim]), shape[dim])


def scatter(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """One of `NAMES`, perhaps in place, of lazy messages. Stock's backward would store a gather."""
    given = dict(zip(_SCATTER_PARAMETERS, args, strict=False)) | kwargs
    into, dim, index = (given.pop(key, None) for key in ("input", "dim", "index"))
    messages = given.pop("source" if "source" in given else "src", None)
    if not (is_pending(messages) and type(dim) is int and -messages.dim() <= dim < messages.dim()):
        return None
    dim %= messages.dim()
    row_set = messages.cell.row_set
    if not _can_receive(into, messages, dim) or math.prod(messages.shape[: dim + 1]) != row_set.count:
        return None
    index_shape = messages.shape[dim : dim + 1] if name.startswith("index") else messages.shape
    if not (isinstance(index, Tensor) and index.shape == index_shape and index.device == row_set.device):
        return None
    if name.startswith("index_reduce") and given.get("reduce") == "sum":  # which it does not offer
        return None
    if "reduce" in name and given.get("include_self") is True:
        del given["include_self"]
    if (
        name.startswith("index_add")
        and type(given.get("alpha")) in (int, float)
        and messages.is_floating_point()
    ):
        messages = messages * given.pop("alpha")
    if given in ({}, {"reduce": "sum"}) and ("reduce" in given) == ("reduce" in name):
        how = "sum"
    elif given in [{"reduce": each, "include_self": False} for each in _REDUCTIONS]:
        if into.requires_grad or not into.numel() or any(into.aminmax()):  # quicker than `into.any()`
            return None
        how = _REDUCTIONS[given["reduce"]]
    else:
        return None
    is_refused = index.dtype != torch.int64 and row_set.end_of(index) is None  # as some releases of torch do
    if is_refused or not messages.numel() or (end := _end_for(row_set, index, into.shape, dim)) is None:
        return None
    rows = math.prod(into.shape[: dim + 1])
    reduced = ends.reduce(row_set, messages.flatten(0, dim), end, rows, how, Ties.SHARE_WITH_ZERO)
    if given.get("reduce") == "mean":
        counts = torch.bincount(ends.index_tensor(row_set, end), minlength=rows).clamp_(min=1)
        reduced = reduced / counts.view(-1, *[1] * (reduced.dim() - 1))
    reduced = reduced.view(into.shape) if dim else reduced
    return into.add_(reduced) if name.endswith("_") else into + reduced


def segment_reduce(
    data: Any,
    reduce: Any,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: Any = 0,
    unsafe: Any = False,
    initial: Any = None,
) -> Tensor | None:
    """The sum or mean of runs of lazy messages, which is a scatter along a sorted index."""
    if not (awaits_stage(data) and data.dtype == torch.float32 and data.dim() >= 2 and type(unsafe) is bool):
        return None
    if not (
        reduce in ("sum", "mean")
        and type(axis) is int
        and axis == 0
        and (lengths is None) != (offsets is None)
    ):
        return None
    bounds = lengths if offsets is None else offsets
    is_zero = type(initial) in (int, float) and initial == 0
    if not (is_index(bounds) and bounds.dim() == 1 and len(bounds) > 1 and (initial is None or is_zero)):
        return None
    counts = bounds if offsets is None else bounds.diff()
    if counts.min() < 0 or counts.sum() != len(data) or (offsets is not None and offsets[0]):
        return None
    if reduce == "mean" and initial is None and not counts.all():  # an empty run's mean is then NaN
        return None
    zeros = torch.zeros((), dtype=data.dtype, device="cpu").expand(len(counts), *data.shape[1:])
    along = (zeros, 0, torch.repeat_interleave(counts.long()), data)
    if reduce == "sum":
        return scatter("index_add", along, {})
    return scatter("index_reduce", along, {"reduce": "mean", "include_self": False})


def reduction_of_real(name: str, *args: Any, **kwargs: Any) -> Tensor | None:
    """`scatter_reduce` of a real tensor, without `include_self`. Stock makes several passes over that tensor's size."""
    given = dict(zip(_SCATTER_PARAMETERS, args, strict=False)) | kwargs
    is_covered = given.get("reduce") in _REDUCTIONS and given.get("include_self") is False
    if not is_covered or len(given) != len(args) + len(kwargs):
        return None
    src = given.get("src")
    if not (type(src) is Tensor and src.requires_grad and torch.is_grad_enabled()):
        return None
    if not (holds_plain_values(src) and src.dim() >= 2 and src.is_contiguous()):
        return None
    is_large = deferral.is_large(len(src), src.shape[1:].numel(), is_gathered=True)
    if not (is_large and given.get("dim") in (0, -src.dim()) and deferral.can_hand_out(src)):
        return None
    with internals.without_subclass_functions():
        return scatter(name, (), given | {"src": lazy_copy(src)})


def accumulate(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`index_put` that adds lazy messages along one index, which is `index_add`."""
    given = dict(zip(("input", "indices", "values", "accumulate"), args, strict=False)) | kwargs
    indices = given.get("indices")
    if len(given) != 4 or given.get("accumulate") is not True or not isinstance(indices, tuple | list):
        return None
    along = (given.get("input"), 0, indices[0], given.get("values")) if len(indices) == 1 else None
    return along and scatter(name.replace("put", "add"), along, {})
