"""Functions on a lazy `[rows, heads, features]` tensor, written in ops that stay lazy. `decompositions.py` calls them.

The heads may as well be the components of vectors in space, or a model's layers.
"""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy import cells, deferral, within_rows
from edgefuse.frontend.lazy.members import Call
from edgefuse.frontend.lazy.tensor import Lazy, are_float32, is_permuted, spans_cell
from edgefuse.frontend.views import NoRule
from edgefuse.passes.columns import MAX_UNROLLED_PRODUCT

_DOT_WITH_EACH_HEAD = re.compile(r"(\w)(\w)(\w),\2\3->\1\2")
_MAX_HEADS = 16  # each is a product of its own, with the Python that one takes


def _has_heads(input: Any) -> bool:
    """Whether each row of a lazy tensor is several vectors, and there are enough rows to repay several ops."""
    if not (are_float32(input) and input.dim() == 3 and spans_cell(input) and min(input.shape) > 1):
        return False
    return deferral.is_large_from_table(len(input), input.cell.width)


def _is_within_rows(input: Any, dim: Any) -> bool:
    return _has_heads(input) and type(dim) is int and dim in (1, 2, -1, -2)


def dot_with_each_head(call: Call, equation: str, *operands: Any) -> Tensor | None:
    """Each head's dot product with its own vector, as attention scores are."""
    found = _DOT_WITH_EACH_HEAD.fullmatch(equation)
    if not (found and len(set(found.groups())) == 3 and len(operands) == 2 and are_float32(*operands)):
        return None
    rows, vectors = operands
    if rows.dim() != 3 or rows.shape[1:] != vectors.shape or min(rows.shape) < 2:
        return None
    scores = call(torch.mul, rows, vectors).sum(2)
    return scores.t().contiguous().t()  # as torch lays them out, which decides dropout's mask


def linear(call: Call, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """On each of a row's heads, or of its vectors in space. With few results, it costs less to store the input."""
    if not (isinstance(input, Lazy) and input.dim() == 3):
        return None
    rows: Any = input.mT if is_permuted(input) else input  # code that keeps x, y and z last transposes them
    if not (spans_cell(rows) and are_float32(rows, weight, *([] if bias is None else [bias]))):
        return None
    if weight.shape[1:] != input.shape[2:]:
        return None
    if not (2 <= input.shape[1] <= _MAX_HEADS and len(weight) > MAX_UNROLLED_PRODUCT):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    matrix = weight.t()
    out = torch.stack([call(torch.mm, head, matrix) for head in input.unbind(1)], 1)
    return out if bias is None else call(torch.add, out, bias)


def layer_norm(
    call: Call, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor | None:
    parameters = [each for each in (weight, bias) if each is not None]
    if not (_has_heads(input) and are_float32(input, *parameters) and type(eps) is float):
        return None
    if any(shape != input.shape[2:] for shape in (normalized_shape, *(each.shape for each in parameters))):
        return None
    centred = call(torch.sub, input, call(torch.mean, input, 2, True))
    out = centred * (call(torch.mean, centred * centred, 2, True) + eps).rsqrt()
    out = out if weight is None else call(torch.mul, out, weight)
    return out if bias is None else call(torch.add, out, bias)


def largest(input: Any, dim: Any) -> Tensor | None:
    """For softmax to subtract."""
    with cells.lock, contextlib.suppress(NoRule):
        return within_rows.largest(input, dim) if _is_within_rows(input, dim) else None
    return None


def extreme(how: str, call: Call, input: Any, dim: Any = None, keepdim: Any = False) -> Any:
    """`max` or `min` with its indices, as jumping knowledge takes it. The first of several ties gets the gradient."""
    if not (_is_within_rows(input, dim) and type(keepdim) is bool and input.shape[dim] <= _MAX_HEADS):
        return None
    count = input.shape[dim]
    places = torch.arange(count, dtype=torch.float32, device=input.device).view(count, *[1] * (2 - dim % 3))
    try:
        with cells.lock:
            first = within_rows.first_extreme(how, input, places, dim)
    except NoRule:
        return None
    indices = (first if keepdim else first.squeeze(dim)).long()
    best = call(torch.sum, call(torch.where, first == places, input, 0.0), dim, keepdim)
    return getattr(torch.return_types, how)((best, indices))
