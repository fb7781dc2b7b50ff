"""Ops on lazy tensors whose rows span several dimensions, as those of [batch, edges, features] do.

The operands are viewed with those dimensions as one, and the results get them back.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy import groups, ops
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import for_aten

_DIMS_AT = {"sum": 1, "mean": 1, "linalg_vector_norm": 2, "cat": 1, "_softmax": 1, "_log_softmax": 1}
_DIMS_AT |= {"_softmax_backward_data": 2, "_log_softmax_backward_data": 2}
_WITHOUT_DIMS = {"clone", "_to_copy", "native_layer_norm", "native_layer_norm_backward"}


def leading_dims(tensor: Tensor, count: int) -> int:
    """How many of its first dimensions make up `count` rows, or 0 if none do."""
    sizes = list(itertools.accumulate(tensor.shape, operator.mul))
    return sizes.index(count) + 1 if count in sizes else 0


def apply(
    row_set: RowSet, lead: Tensor, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """As `ops.apply`. `lead` is a lazy operand."""
    batch = lead.shape[: leading_dims(lead, row_set.count)]
    rank = lead.dim()
    tensors = tensors_in(args)
    if not (name in _DIMS_AT or name in _WITHOUT_DIMS or for_aten(name)) or any(
        each.dim() > rank for each in tensors
    ):
        raise NoRule
    if any(
        each.stride() != tuple(sorted(each.stride(), reverse=True)) and 0 not in each.stride()
        for each in tensors
    ):
        raise NoRule

    def flattened(tensor: Tensor) -> Tensor:
        features = tensor.shape[max(0, tensor.dim() - rank + len(batch)) :]
        if len(features) == tensor.dim() and name != "cat":
            return tensor
        leading = tensor.shape[: tensor.dim() - len(features)]
        if leading != batch and (name == "cat" or not _broadcasts(leading, batch)):
            raise NoRule
        is_shared = len(batch) == 2 and leading[:1] == batch[:1] and groups.can_group(row_set, tensor)
        if is_shared and batch[1] > 1 and len(leading) == 2 and (leading[1] == 1 or not tensor.stride(1)):
            return groups.for_each_member(row_set, tensor[:, 0])
        whole = tensor.expand(*batch, *features)
        if name != "clone":
            return whole.reshape(row_set.count, *features)
        try:  # as `reshape` would clone it, and so come back here
            return whole.view(row_set.count, *features)
        except RuntimeError:
            raise NoRule from None

    flat = list(map_tensors(flattened, tuple(args)))
    if (at := _DIMS_AT.get(name)) is not None:
        dims = args[at] if at < len(args) else None
        listed = [dims] if isinstance(dims, int) else dims
        is_over_members = name in ("sum", "mean") and listed in ([1], [-2]) and len(batch) == 2
        if is_over_members and groups.can_group(row_set, lead) and not kwargs.get("dtype"):
            out = groups.reduced(row_set, flat[0], len(lead), name == "mean")
            return out.unsqueeze(1) if args[2:] and args[2] else out
        if not listed or any(not -rank <= dim < rank or dim % rank < len(batch) for dim in listed):
            raise NoRule
        from_end = [dim % rank - rank for dim in listed]
        flat[at] = from_end[0] if isinstance(dims, int) else from_end
    if name.endswith("_") and not (args[0].is_contiguous() and args[0].shape[: len(batch)] == batch):
        raise NoRule
    out = ops.apply(row_set, op, name, flat, kwargs)
    if name.endswith("_"):
        return args[0]
    if name == "native_layer_norm_backward":
        return None if out[0] is None else out[0].view(args[1].shape), *out[1:]
    return map_tensors(lambda each: each.view(*batch, *each.shape[1:]), out)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return bool(
        np.all([size in (1, wanted) for size, wanted in zip(reversed(shape), reversed(to), strict=False)])
    )
