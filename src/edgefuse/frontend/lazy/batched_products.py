"""`bmm` on lazy tensors, to which `einsum` and `matmul` come too: a small product for each row or head."""

import contextlib

import torch
from torch import Tensor

from edgefuse.frontend.lazy import gathered_weights, products, within_rows
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.views import NoRule


def product(row_set: RowSet, left: Tensor, right: Tensor, *other: object) -> Tensor:
    if other or not (left.dim() == right.dim() == 3 and left.dtype == right.dtype == torch.float32):
        raise NoRule
    batch, height, depth = left.shape
    width = right.shape[2]
    if right.shape[:2] != (batch, depth) or left.device != right.device or 0 in (left.numel(), width):
        raise NoRule
    if batch == 1:  # as `einsum` writes a plain product
        return products.product(row_set, left.squeeze(0), right.squeeze(0)).unsqueeze(0)
    if sorted((height, depth, width))[:2] == [1, 1]:
        return _elementwise(row_set, left, right)
    if batch != row_set.count:
        return _on_members(row_set, left, right)
    with contextlib.suppress(NoRule):
        if depth == 1:
            return gathered_weights.outer_products(row_set, left.squeeze(2), right.squeeze(1))
        return gathered_weights.product(left, right)
    return within_rows.small_product(row_set, left, right)


def _elementwise(row_set: RowSet, left: Tensor, right: Tensor) -> Tensor:
    """A dot product, or a vector times a number, as its gradients are."""
    batch, height, depth = left.shape
    heads, rest = divmod(batch, row_set.count)
    if rest or (heads > 1 and not row_set.may_stage):  # a real operand would then have no barrier
        raise NoRule
    one, other = (_vectors(each, heads) for each in (left, right))
    out = one * other
    return (out.sum(-1) if depth > 1 else out).contiguous().view(batch, height, right.shape[2])


def _on_members(row_set: RowSet, left: Tensor, right: Tensor) -> Tensor:
    """The dot products of each group's members with one vector, and the two products that are their gradients."""
    batch, height, depth = left.shape
    width = right.shape[2]
    if not row_set.may_stage:
        raise NoRule
    if batch * height == row_set.count and width == 1:
        out = (left * right.mT).sum(2)
    elif batch * height == row_set.count and depth == 1:
        out = left * right
    elif batch * depth == row_set.count and width == 1:
        out = (left.mT * right).sum(1)
    else:
        raise NoRule
    return out.contiguous().view(batch, height, width)


def _vectors(matrices: Tensor, heads: int) -> Tensor:
    """Matrices of one row or one column, as [rows, length] or [rows, heads, length]."""
    vectors = matrices.squeeze(1 if matrices.shape[1] == 1 else 2)
    return vectors.unflatten(0, (-1, heads)) if heads > 1 else vectors
