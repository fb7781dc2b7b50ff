"""The ATen ops on lazy tensors with their channels first: copies, sums and elementwise ops. See `reordered.py`.

Each runs on the rows behind its operands, and its result gets the strides that stock's would have.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy import batches, cells, ops, reordered
from edgefuse.frontend.lazy.reordered import as_rows, from_rows_in, is_deferred_copy, rows_order
from edgefuse.frontend.lazy.tensor import Lazy, is_pending, is_permuted, materialise
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import for_aten

_REVERSALS = ("PermuteBackward0", "TransposeBackward0")


def is_channels_first(tensor: object) -> bool:
    """Whether it is whole lazy rows, but not as the other rules expect them.

    Where a dimension after the first has size 1, torch picks its kernels by a stride that means nothing.
    """
    if type(tensor) is not Lazy or tensor.dim() < 3:
        return False
    if not is_deferred_copy(tensor) and (tensor.stride(-1) == 1 or not is_permuted(tensor)):
        return False
    return min(tensor.shape[1:]) > 1 and rows_order(tensor) is not None


def apply(lead: Lazy, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """`lead` is an operand with its channels first. Raises NoRule if no rule covers the call."""
    with cells.lock:
        if (order := rows_order(lead)) is None:
            raise NoRule
        if name == "clone":
            return _clone(lead, order, **kwargs)
        if name == "sum" and len(args) > 1 and args[1] and not kwargs:
            return _sum(order, *args)
        if for_aten(name) and "out" not in kwargs:
            return _elementwise(lead, order, op, name.endswith("_"), args, kwargs)
        raise NoRule


def strides_of_result(shape: Sequence[int], op: Any, *args: Any, **kwargs: Any) -> list[int]:
    return ops.permuted_strides(op, args, kwargs, shape) or reordered.contiguous_strides(shape)


def _clone(x: Lazy, order: list[int], memory_format: Any = None) -> Tensor:
    try:
        like = torch.empty_like(
            torch.empty_strided(x.shape, x.stride(), device="meta"), memory_format=memory_format
        )
    except RuntimeError:
        raise NoRule from None  # so that the real op raises it
    return from_rows_in(order, as_rows(x, order), like.stride())


def _sum(order: list[int], x: Lazy, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """For the gradient of an operand that was broadcast."""
    if not (keepdim and all(0 <= dim < x.dim() for dim in dims) and len(set(dims)) == len(dims)):
        raise NoRule
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    total = as_rows(x, order).sum([order.index(dim) for dim in dims], True)
    return from_rows_in(order, total, reordered.contiguous_strides(shape))


def _elementwise(
    lead: Lazy, order: list[int], op: Any, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    def in_order(arg: Any) -> Any:
        if not (isinstance(arg, Tensor) and arg.dim()):
            return arg
        if arg.shape == lead.shape and rows_order(arg) == order:
            return as_rows(arg, order)  # type: ignore[arg-type]
        fits = arg.dim() <= lead.dim() and batches.broadcasts(arg.shape, lead.shape)
        if not fits or (is_pending(arg) and arg.numel() == lead.numel()):
            raise NoRule
        distinct = arg[tuple(slice(None if step else 1) for step in arg.stride())]
        return distinct[(None,) * (lead.dim() - arg.dim())].permute(order).contiguous()

    if in_place and args[0] is not lead:
        raise NoRule
    rows = [in_order(arg) for arg in args]
    out = op(*rows, **kwargs)
    if not in_place:
        return from_rows_in(order, out, strides_of_result(lead.shape, op, *args, **kwargs))
    if is_deferred_copy(lead):
        _overwrite(lead, from_rows_in(order, out, lead.stride()))
    return lead


def _overwrite(x: Lazy, values: Tensor) -> None:
    """They have the shape and strides of `x`, which fills its cell."""
    if isinstance(values, Lazy) and values.cell.width == x.cell.width:
        x.cell.assign(values.cell.row_set, values.cell.expr)
    else:
        real = materialise(values) if isinstance(values, Lazy) else values
        x.cell.assign(x.cell.row_set, real.as_strided((real.numel(),), (1,)))


def with_channels_last(gradient: Lazy, node: Any) -> Lazy:
    """Where backward has just undone the move of the channels, the rows themselves. Nothing will write to them."""
    is_final = node is not None and node.name() in _REVERSALS and not torch.is_grad_enabled()
    if not (is_final and is_deferred_copy(gradient) and (order := rows_order(gradient))):
        return gradient
    kept = [dim for dim in order if gradient.shape[dim] > 1]
    return Lazy(as_rows(gradient, order).cell, gradient.shape) if kept == sorted(kept) else gradient
