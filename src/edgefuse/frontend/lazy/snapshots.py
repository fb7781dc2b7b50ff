"""Real tensors as leaves of the graph.

A lazy value is evaluated later than the op that built it, and nothing reports a write to a real tensor in between.
So a leaf holds a copy, and equal edge data shares one.
"""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.views import NoRule
from edgefuse.graph.content import Owned, fingerprint
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import Data
from edgefuse.runtime.executors import executor_for, varies
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values

_MAX_EXACT_INTEGER = 1 << 24  # in float32

# The copies that some value still reads, by content. Every layer of a model gets the same `edge_attr`.
_in_use: weakref.WeakValueDictionary[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class EdgeLeaf:
    expr: Expr  # the distinct values of each row
    strides: tuple[int, ...]  # at which the tensor's other dimensions read them


def edge_leaf(row_set: RowSet, tensor: Tensor, edges_at: int, read_at_once: bool) -> EdgeLeaf:
    """With `read_at_once`, the caller evaluates the value before any other code runs, and needs no copy."""
    if not (holds_plain_values(tensor) and tensor.device == row_set.device) or tensor.is_complex():
        raise NoRule
    rows = tensor.detach().movedim(edges_at, 0)
    distinct = rows[(slice(None), *(slice(None if stride else 1) for stride in rows.stride()[1:]))]
    strides = torch.empty(distinct.shape[1:], device="meta").expand(rows.shape[1:]).stride()
    if rows.stride(0) == 0:
        return EdgeLeaf(shared_leaf(row_set, distinct[0]), strides)
    flat = distinct.reshape(len(rows), math.prod(distinct.shape[1:]))
    if flat.dtype not in DTYPES:
        flat = _float_copy(flat)
    elif not read_at_once:
        flat = (
            _copy_of_data(row_set, flat)
            if row_set.is_in_forward() and not varies(tensor)
            else _float_copy(flat)
        )
    return EdgeLeaf(Data(flat, Domain.EDGE), strides)


def shared_leaf(row_set: RowSet, tensor: Tensor) -> Expr:
    is_near = tensor.device == row_set.device or (tensor.is_cpu and not tensor.dim())  # as torch allows
    if not (holds_plain_values(tensor) and is_near) or tensor.is_complex():
        raise NoRule
    return Data(_float_copy(tensor.detach().reshape(1, -1)).to(row_set.device), Domain.SHARED)


def _copy_of_data(row_set: RowSet, flat: Tensor) -> Tensor:
    """For values that are not learned, and so are likely to come again."""
    if isinstance(row_set, EdgeSet) and flat.shape[1] == 1 and flat.dtype in (torch.float32, torch.float64):
        # Fixed weights come back at every step, and one copy serves them all.
        return row_set.topology.memo.recent(fingerprint(flat[:, 0]), lambda: Owned.copy_of(flat)).tensor()
    return _shared_copy(flat)


def for_backward(edge_data: Tensor) -> Tensor:
    """A copy of [edges, width] for a kernel whose backward reads it, so that the caller may change the original."""
    if not torch.is_grad_enabled():
        return edge_data
    if executor_for().records_ops or not holds_plain_values(edge_data):
        return edge_data.clone()
    return _float_copy(edge_data) if edge_data.requires_grad else _shared_copy(edge_data)


def _shared_copy(flat: Tensor) -> Tensor:
    return shared_copy(flat) if torch.is_grad_enabled() else _float_copy(flat)


def shared_copy(flat: Tensor) -> Tensor:
    """A copy of a matrix, or the one that was made of equal values and is still in use."""
    if flat.shape[1] <= NARROW or not flat.is_contiguous():
        return _float_copy(flat)
    content = fingerprint(flat.view(-1)), flat.shape, flat.device
    if (storage := _in_use.get(content)) is not None:
        return flat.new_empty(0).set_(storage).view(flat.shape)
    copy = _float_copy(flat)
    _in_use[content] = copy.untyped_storage()
    return copy


def _float_copy(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.dtype in DTYPES else torch.float32
    if not (tensor.is_floating_point() or tensor.element_size() <= 2 or _is_exact_as_float(tensor)):
        raise NoRule
    if tensor.is_cpu and tensor.nbytes >= memory.MIN_RECYCLED_BYTES and not executor_for().records_ops:
        return memory.result(tuple(tensor.shape), dtype).copy_(tensor)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _is_exact_as_float(integers: Tensor) -> bool:
    return integers.dtype.is_signed and bool(integers.abs().max() <= _MAX_EXACT_INTEGER)
