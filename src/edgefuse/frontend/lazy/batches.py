"""Ops on lazy tensors whose rows span several dimensions, as those of [batch, edges, features] do.

The operands are viewed with those dimensions as one, and the results get them back.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy import groups, ops
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.groups import Grouping
from edgefuse.frontend.lazy.tensor import is_pending, is_permuted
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
    if any(map(is_permuted, tensors)):
        raise NoRule
    if name.endswith("_") and not _is_writable(args[0], batch):
        raise NoRule

    def flattened(tensor: Tensor) -> Tensor:
        features = tensor.shape[max(0, tensor.dim() - rank + len(batch)) :]
        if len(features) == tensor.dim() and name != "cat":
            return tensor
        leading = tensor.shape[: tensor.dim() - len(features)]
        if leading != batch and (name == "cat" or not broadcasts(leading, batch)):
            raise NoRule
        whole = tensor.expand(*batch, *features)
        member_dims = [dim for dim in range(len(batch)) if not whole.stride(dim)]
        if not member_dims and features and groups.is_repeated(whole, len(batch) - 1):
            member_dims = [len(batch) - 1]
        grouping = Grouping.over(batch, member_dims)
        if groups.can_group(row_set, tensor, grouping):
            shared = whole[tuple(map(slice, grouping.shape))].reshape(grouping.groups, *features)
            return groups.for_each_member(row_set, shared, grouping)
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
        if not listed or any(not -rank <= dim < rank for dim in listed):
            raise NoRule
        if any(dim % rank < len(batch) for dim in listed):
            if name not in ("sum", "mean") or kwargs.get("dtype"):
                raise NoRule
            return _sum_over_rows(
                row_set, name, lead.shape, flat[0], [dim % rank for dim in listed], *args[2:]
            )
        from_end = [dim % rank - rank for dim in listed]
        flat[at] = from_end[0] if isinstance(dims, int) else from_end
    out = ops.apply(row_set, op, name, flat, kwargs)
    if name.endswith("_"):
        return args[0]
    if name == "native_layer_norm_backward":
        return None if out[0] is None else out[0].view(args[1].shape), *out[1:]
    return map_tensors(lambda each: each.view(*batch, *each.shape[1:]), out)


def _is_writable(tensor: Tensor, batch: torch.Size) -> bool:
    """A real tensor may be read as a gather, and a write to that would not reach it."""
    return is_pending(tensor) and tensor.is_contiguous() and tensor.shape[: len(batch)] == batch


def _sum_over_rows(
    row_set: RowSet, name: str, shape: torch.Size, rows: Tensor, dims: list[int], keepdim: bool = False
) -> Tensor:
    """The "sum" or "mean" of `rows`, seen as having that `shape`, over some of their dimensions and any features."""
    leading = len(shape) - rows.dim() + 1
    grouping = Grouping.over(shape[:leading], dims)
    features = [dim - len(shape) for dim in dims if dim >= leading]
    if len(set(dims)) < len(dims):
        raise NoRule
    if grouping.groups == 1:
        out = ops.apply(row_set, None, name, [rows, [0, *features]], {})
    elif groups.can_group(row_set, rows, grouping) and grouping.members <= groups.MAX_SUMMED_MEMBERS:
        rows = ops.apply(row_set, None, name, [rows, features], {}) if features else rows
        out = groups.reduced(row_set, rows, grouping, name == "mean")
    else:
        raise NoRule
    return out.view(
        [1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims]
    )


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return bool(
        np.all([size in (1, wanted) for size, wanted in zip(reversed(shape), reversed(to), strict=False)])
    )
