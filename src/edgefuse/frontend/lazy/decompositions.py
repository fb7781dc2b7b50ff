"""Functions whose own ops, or whose backward, would store a lazy tensor, written in ops that stay lazy.

They run above autograd, which then differentiates the parts. Each takes the function's own arguments, and returns
None where torch should run the call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import heads, joined_rows, means, members, pieces, scatters
from edgefuse.frontend.lazy.members import Call
from edgefuse.frontend.lazy.tensor import are_float32, awaits_stage, layout_of, spans_cell
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks


def apply(call: Call, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """A checkpoint must save the same tensors twice, perhaps once unpatched."""
    if saved_tensor_hooks() is not None or active_transform() or torch.is_autocast_enabled("cpu"):
        return None
    return if_arguments_fit(RULES[name], call, *args, **kwargs)


def if_arguments_fit(rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """None if they do not, so that torch runs the call or raises its own error."""
    try:
        return rule(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        return None


def _bilinear(call: Call, input1: Any, input2: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """With one result for each row, it is a Linear and a dot product."""
    if not are_float32(input1, input2, weight, *([] if bias is None else [bias])):
        return None
    are_rows = input1.dim() == input2.dim() == 2 and len(input1) == len(input2)
    if not are_rows or weight.shape != (1, input1.shape[1], input2.shape[1]):
        return None
    if bias is not None and bias.shape != (1,):
        return None
    out = call(torch.mul, call(torch.mm, input1, weight[0]), input2).sum(1, keepdim=True)
    return out if bias is None else call(torch.add, out, bias)


def _bmm(call: Call, input: Any, mat2: Any) -> Tensor | None:
    return members.weighted_sum(call, input, mat2) if isinstance(mat2, Tensor) and mat2.dim() == 3 else None


def _einsum(call: Call, equation: Any, *operands: Any) -> Tensor | None:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if type(equation) is not str:
        return None
    equation = equation.replace(" ", "")
    out = members.einsum(call, equation, *operands)
    return heads.dot_with_each_head(call, equation, *operands) if out is None else out


def _extreme(how: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Any:
    return members.extreme(how, call, input, dim, keepdim) or heads.extreme(how, call, input, dim, keepdim)


def _glu(call: Call, input: Any, dim: Any = -1) -> Tensor | None:
    if not (are_float32(input) and input.dim() == 2 and dim in (1, -1) and input.shape[1] % 2 == 0):
        return None
    values, gates = input.chunk(2, 1)
    return values * gates.sigmoid()


def _softmax(
    call: Call, input: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: Any = 3
) -> Tensor | None:
    """Over the members of a group, or along one of the two dimensions of a row."""
    if dtype is not None:
        return None
    if members.are_wide_members(input, dim):
        peak: Tensor | None = call(torch.amax, input.detach(), dim, True)
    elif (peak := heads.largest(input, dim)) is None:
        return None
    weights = call(torch.sub, input, peak).exp()
    return call(torch.div, weights, call(torch.sum, weights, dim, True))


def _log_sigmoid(call: Call, input: Any) -> Tensor | None:
    return torch.ops.aten.softplus(input, -1) if are_float32(input) else None


def _matmul(call: Call, input: Any, other: Any) -> Tensor | None:
    out = members.weighted_sum(call, input, other)
    return _with_columns(call, input, other) if out is None else out


def _with_columns(call: Call, input: Any, mat2: Any) -> Tensor | None:
    """`weight @ rows.t()`, as code writes a Linear that keeps a column for each edge."""
    if not (awaits_stage(mat2) and mat2.dim() == 2 and holds_plain_values(input) and input.dim() == 2):
        return None
    rows: Any = mat2.t()
    if not (are_float32(rows, input) and spans_cell(rows) and not rows.cell.is_stored()):
        return None
    if not 0 < len(input) < input.shape[1] == rows.shape[1]:
        return None
    out = call(torch.mm, rows, input.t())
    return internals.unsafe_view(out.t().contiguous(), (len(input), len(rows)))


def _pad(call: Call, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor | None:
    """With zeros, before and after a matrix's columns."""
    is_plain = mode == "constant" and type(value) in (int, float, type(None)) and not value
    if not (is_plain and are_float32(input) and input.dim() == 2 and isinstance(pad, list | tuple)):
        return None
    if len(pad) != 2 or not all(type(columns) is int and columns >= 0 for columns in pad):
        return None
    zero = input.new_zeros(())
    parts = (zero.expand(len(input), pad[0]), input, zero.expand(len(input), pad[1]))
    return torch.cat([part for part in parts if part.shape[1]], 1)


def _set_masked(call: Call, input: Any, mask: Any, value: Any) -> Tensor | None:
    """`x[mask] = number`, with a mask of the elements or of the rows."""
    if not (are_float32(input) and spans_cell(input) and type(value) in (int, float)):
        return None
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.is_cpu and mask.dim()):
        return None
    if mask.shape != input.shape[: mask.dim()] or input.cell.is_stored():
        return None
    return call(Tensor.masked_fill_, input, mask[(..., *[None] * (input.dim() - mask.dim()))], value)


def _side_by_side(method: str, call: Call, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """For a method that would copy `z[edge_index.t()]`, whose ends lie one after the other in memory."""
    if not (pieces.is_gather(input) and input.dim() == 3 and 2 <= input.shape[1] <= pieces.MAX_PIECES):
        return None
    ends = input.transpose(0, 1)
    if input.is_contiguous() or not ends.is_contiguous():
        return None
    layout = layout_of(input)
    result = getattr(layout, method)(*args, **kwargs)
    if result is layout or result._base is layout._base:  # it copies nothing
        return None
    return internals.unsafe_view(torch.stack(ends.unbind(), 1), result.shape)


def _total(how: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Tensor | None:
    if dim is None and keepdim is False:
        return means.total(how, call, input)
    return _reduction(how, call, input, dim, keepdim)


def _reduction(name: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Tensor | None:
    out = joined_rows.reduce_stack(name, call, input, dim, keepdim)
    return members.reduce(name.removeprefix("a"), call, input, dim, keepdim) if out is None else out


def _norm(
    call: Call,
    input: Any,
    p: Any = "fro",
    dim: Any = None,
    keepdim: Any = False,
    out: Any = None,
    dtype: Any = None,
) -> Tensor | None:
    is_plain = out is None and dtype is None and type(p) in (str, int, float) and p in ("fro", 1, 2)
    return joined_rows.reduce_stack("norm", call, input, dim, keepdim, p) if is_plain else None


RULES: dict[str, Callable[..., Tensor | None]] = {
    "bilinear": _bilinear,
    "einsum": _einsum,
    "glu": _glu,
    "linear": heads.linear,
    **{name: functools.partial(_side_by_side, name) for name in ("contiguous", "flatten", "reshape")},
    "log_sigmoid": _log_sigmoid,
    "pad": _pad,
    **means.LOSSES,
    **{name: functools.partial(_total, name) for name in ("sum", "mean")},
    **{name: functools.partial(_reduction, name) for name in ("amax", "amin")},
    "norm": _norm,
    "__setitem__": _set_masked,
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    "prod": members.product,
    "segment_reduce": lambda _, *args, **kwargs: if_arguments_fit(scatters.segment_reduce, *args, **kwargs),
    "softmax": _softmax,
    "layer_norm": heads.layer_norm,
    **dict.fromkeys(("matmul", "__matmul__"), _matmul),
    "mm": _with_columns,
    "bmm": _bmm,
}
