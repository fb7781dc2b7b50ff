"""An MLP on edges as point-cloud networks write it: 1x1 convolutions, batch norms and a max over the neighbours.

These rules run above autograd. Each calls a function on the rows behind a tensor with its channels first, so backward
runs on rows too. They return None where torch should run the call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgefuse.core import internals
from edgefuse.frontend.lazy import barriers, cells, deferral, reordered
from edgefuse.frontend.lazy.channel_ops import is_channels_first, strides_of_result
from edgefuse.frontend.lazy.decompositions import if_arguments_fit
from edgefuse.frontend.lazy.members import Call
from edgefuse.frontend.lazy.reordered import contiguous_strides, inverse
from edgefuse.frontend.lazy.tensor import Lazy, from_rows
from edgefuse.ir.break_even import MAX_STAGED_WEIGHT_ELEMENTS
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import has_finite_sum, holds_plain_values


def apply(call: Call, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = args[0] if args and type(args[0]) in (list, tuple) else args[:1]
    lead = next(filter(is_channels_first, operands), None)
    if lead is None or not deferral.can_stage(lead) or torch.is_autocast_enabled("cpu"):
        return None
    if internals.current_autograd_node() is not None or "out" in kwargs:
        return None
    order = reordered.rows_order(lead)
    return order and if_arguments_fit(RULES[name], call, function, order, *args, **kwargs)


@none_for_none
class _Permute(torch.autograd.Function):
    """`x.permute(dims)`, copied to these strides. Its gradient has those of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], strides: Sequence[int]) -> Tensor:
        ctx.back = inverse(dims)
        ctx.strides = x.stride()
        ctx.takes_rows = not reordered.is_deferred_copy(x)
        return _permuted(x, dims, strides)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not deferral.can_stage(gradient):
            return barriers.to_plain(gradient).permute(ctx.back).contiguous(), None, None
        out = _permuted(gradient, ctx.back, ctx.strides)
        if ctx.takes_rows and holds_plain_values(out) and out.is_contiguous():
            return from_rows(out.flatten(0, -2)).view(out.shape), None, None
        return out, None, None


def _permuted(x: Tensor, dims: list[int], strides: Sequence[int]) -> Tensor:
    with internals.without_subclass_functions(), cells.lock:
        order = reordered.rows_order(x)
        rows = reordered.as_rows(x, order) if order and isinstance(x, Lazy) else x
        return reordered.from_rows_in([dims.index(dim) for dim in order or range(x.dim())], rows, strides)


def _to_rows(x: Tensor, order: list[int]) -> Tensor:
    if not reordered.is_deferred_copy(x):
        return x.permute(order).contiguous()
    return _Permute.apply(x, order, contiguous_strides([x.shape[dim] for dim in order]))


def _from_rows(rows: Tensor, order: list[int], op: Any = None, *operands: Any) -> Tensor:
    """In the layout that `op` gives its result, and without one contiguous."""
    back = inverse(order)
    shape = [rows.shape[dim] for dim in back]
    strides = strides_of_result(shape, op, *operands) if op else contiguous_strides(shape)
    return _Permute.apply(rows, back, strides)


def _equal(setting: Any, numbers: tuple[int, ...]) -> bool:
    """Torch takes a number for each dimension, or one for all."""
    given = tuple(setting) if type(setting) in (tuple, list) else (setting,)
    return all(type(each) is int for each in given) and numbers in (given, given * len(numbers))


def _convolution(
    call: Call,
    function: Any,
    order: list[int],
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor | None:
    """With a kernel of one position it is a Linear."""
    dims = 1 if function.__name__ == "conv1d" else 2
    if not (input.dim() == dims + 2 and order[-1] == 1 and type(groups) is int):
        return None
    ones = (1,) * dims
    if not (groups == 1 and _equal(stride, ones) and _equal(dilation, ones) and _equal(padding, (0,) * dims)):
        return None
    parameters = [weight] if bias is None else [weight, bias]
    if not all(holds_plain_values(each) and each.is_cpu and each.dtype == input.dtype for each in parameters):
        return None
    if weight.shape[1:] != (input.shape[1], *ones) or len(weight) < 2:
        return None
    if weight.numel() > MAX_STAGED_WEIGHT_ELEMENTS or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    rows = _to_rows(input, order)
    out = call(functional.linear, rows.flatten(0, -2), weight.flatten(1), bias)
    return _from_rows(out.view(*rows.shape[:-1], -1), order, function, input, weight)


def _batch_norm(
    call: Call, function: Any, order: list[int], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    if order[-1] != 1:
        return None
    rows = _to_rows(input, order)
    out = call(function, rows.flatten(0, -2), *args, **kwargs)
    return _from_rows(out.view(rows.shape), order, _normalised, input)


def _normalised(x: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, training=True)


def _place(dim: object, order: list[int]) -> int | None:
    """Of one dimension, among those of the rows."""
    dim = dim[0] if type(dim) in (list, tuple) and len(dim) == 1 else dim  # type: ignore[index,arg-type]
    return order.index(dim % len(order)) if type(dim) is int and -len(order) <= dim < len(order) else None


def _cat(call: Call, function: Any, order: list[int], tensors: Any, dim: Any = 0) -> Tensor | None:
    if not (type(dim) is int and _place(dim, order) == len(order) - 1):
        return None
    if not all(isinstance(each, Tensor) and each.dim() == len(order) for each in tensors):
        return None
    others = {tuple(each.shape[at] for at in order[:-1]) for each in tensors}
    if len(others) > 1 or not all(each.is_cpu and each.dtype == torch.float32 for each in tensors):
        return None
    if not all(each.numel() and (is_channels_first(each) or holds_plain_values(each)) for each in tensors):
        return None
    out = call(torch.cat, [_to_rows(each, order).flatten(0, -2) for each in tensors], 1)
    return _from_rows(out.view(*others.pop(), -1), order, lambda *parts: torch.cat(parts, dim), *tensors)


def _reduction(
    call: Call, function: Any, order: list[int], input: Tensor, dim: Any = None, keepdim: Any = False
) -> Any:
    is_listed = type(dim) is not int
    if (at := _place(dim, order)) is None or type(keepdim) is not bool:
        return None
    if is_listed and function.__name__ in ("max", "min"):  # which take no list
        return None
    out = call(function, _to_rows(input, order), at, True)

    def restored(rows: Tensor) -> Tensor:
        real = barriers.to_plain(rows).permute(inverse(order))
        return (real if keepdim else real.squeeze(order[at])).clone(memory_format=torch.contiguous_format)

    return restored(out) if isinstance(out, Tensor) else type(out)(tuple(map(restored, out)))


def _max_pool(
    call: Call,
    function: Any,
    order: list[int],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Tensor | None:
    """With one window over all of the last dimension."""
    dims = 1 if function.__name__ == "max_pool1d" else 2
    window = (1, input.shape[-1])[-dims:]
    if not (_equal(kernel_size, window) and (stride is None or _equal(stride, window))):
        return None
    is_plain = _equal(padding, (0,) * dims) and _equal(dilation, (1,) * dims) and ceil_mode is False
    fits = is_plain and input.dim() == dims + 2 and return_indices is False
    return _pooled(call, order, input) if fits else None


def _adaptive_max_pool(
    call: Call, function: Any, order: list[int], input: Tensor, output_size: Any, return_indices: Any = False
) -> Tensor | None:
    fits = input.dim() == 3 and _equal(output_size, (1,)) and return_indices is False
    return _pooled(call, order, input) if fits else None


def _pooled(call: Call, order: list[int], x: Tensor) -> Tensor | None:
    """Of several NaNs, a pool gives the gradient to another one than `max` does."""
    if not (x.is_contiguous() and order[-1] == 1):
        return None
    values = _reduction(call, torch.max, order, x, -1, True).values
    return values if has_finite_sum(values.detach()) else None


def _softmax(
    call: Call,
    function: Any,
    order: list[int],
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    *,
    _stacklevel: Any = 3,
) -> Tensor | None:
    if type(dim) is not int or dtype is not None or (at := _place(dim, order)) is None:
        return None
    return _from_rows(call(torch.softmax, _to_rows(input, order), at), order)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    "batch_norm": _batch_norm,
    **dict.fromkeys(("cat", "concat"), _cat),
    **dict.fromkeys(("sum", "mean", "max", "min", "amax", "amin"), _reduction),
    **dict.fromkeys(("max_pool1d", "max_pool2d"), _max_pool),
    "adaptive_max_pool1d": _adaptive_max_pool,
    "softmax": _softmax,
}
