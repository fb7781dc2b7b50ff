"""A stage's results in plain torch, with each value between them made whole. It also serves float64 and few rows."""

import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.ir.elementwise import OPS
from edgefuse.ir.expressions import Apply, Const, Expr, FeatureSum, walk
from edgefuse.ir.primitives import (
    Columns,
    ColumnSum,
    Concat,
    Data,
    FeatureMax,
    Mask,
    MatMul,
    Outer,
    Repeat,
    Scatter,
    Shuffle,
)


def evaluate(count: int, roots: list[Expr]) -> list[Tensor]:
    """A result may be a view, also of a leaf."""
    values: dict[Expr, Tensor] = {}
    with torch.autocast("cpu", enabled=False):
        for node in walk(*roots):
            dtype = getattr(torch, node.arithmetic)
            operands = [values[operand].to(dtype) for operand in node.operands]
            value = _value(node.materialised or node, operands, count)
            values[node] = value.to(getattr(torch, node.rounded_to)) if node.rounded_to else value
    return [values[root] for root in roots]


def _value(node: Expr, operands: list[Tensor], count: int) -> Tensor:
    match node:
        case Data(table, _, index):
            return table if index is None else table.index_select(0, index.tensor())
        case Mask(words, positions):
            return bit_masks.unpack(bit_masks.select(words, positions, 1), node.width)
        case Const(number):
            return torch.full((1, 1), number, dtype=torch.float64, device="cpu")
        case Apply(op):
            return (OPS[op].reference or getattr(torch.ops.aten, op))(*operands).expand(-1, node.width)
        case FeatureSum(operand, heads):  # a batch of gradients cannot be unflattened
            return operands[0].reshape(len(operands[0]), heads, operand.width // heads).sum(2)
        case FeatureMax(_, heads):
            return operands[0].unflatten(1, (heads, -1)).amax(2)
        case Repeat(operand, width):
            return operands[0].repeat_interleave(width // operand.width, 1)
        case Columns(_, start, width):
            return operands[0][:, start : start + width]
        case Shuffle(_, columns):
            return operands[0][:, list(columns)]
        case Concat():
            rows = max(map(len, operands))
            return torch.cat([part.expand(rows, -1) for part in operands], 1)
        case MatMul():
            return operands[0] @ operands[1]
        case ColumnSum(squares=squares):
            rows_of_sum = operands[0].double().expand(count, -1)
            return (rows_of_sum.square() if squares else rows_of_sum).sum(0, keepdim=True)
        case Outer():
            return operands[0].expand(count, -1).t() @ operands[1].expand(count, -1)
        case Scatter():
            return _scatter(node, [message.expand(count, -1) for message in operands])
    return operands[0]  # a rounding


def _scatter(node: Scatter, messages: list[Tensor]) -> Tensor:
    zeros = messages[0].new_zeros(node.rows, messages[0].shape[1])
    if node.how == "sum":
        for message, index in zip(messages, node.indices, strict=True):
            zeros.index_add_(0, index.tensor(), message)
        return zeros
    (message,) = messages
    index = node.indices[0].tensor()
    spread = index[:, None].expand_as(message)
    best = zeros.scatter_reduce(0, spread, message, f"a{node.how}", include_self=False)
    wins = (message == best.index_select(0, index)) | message.isnan()
    return torch.cat([best, zeros.index_add(0, index, wins.to(zeros.dtype))], 1)
