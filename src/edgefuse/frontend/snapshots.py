"""Real tensors as leaves of terms.

A term is evaluated later than the op that built it, and nothing reports a write to a real tensor in between.
So a leaf holds a copy, and equal edge data shares one.
"""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.frontend import terms
from edgefuse.frontend.route import NotLazy, Route
from edgefuse.frontend.terms import NARROW, Term
from edgefuse.graph.content import Owned, fingerprint
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values, is_freezing, varies

_LARGEST_EXACT_INTEGER = 1 << 24  # in float32

# The copies that some term still reads, by content. Every layer of a model gets the same `edge_attr`.
_in_use: weakref.WeakValueDictionary[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class EdgeLeaf:
    term: Term  # the distinct values of each row
    strides: tuple[int, ...]  # at which the tensor's other dimensions read them


def edge_leaf(route: Route, tensor: Tensor, edges_at: int, read_at_once: bool) -> EdgeLeaf:
    """With `read_at_once`, the caller evaluates the term before any other code runs, and needs no copy."""
    if not (holds_plain_values(tensor) and tensor.device == route.device) or tensor.is_complex():
        raise NotLazy
    rows = tensor.detach().movedim(edges_at, 0)
    distinct = rows[(slice(None), *(slice(None if stride else 1) for stride in rows.stride()[1:]))]
    strides = torch.empty(distinct.shape[1:], device="meta").expand(rows.shape[1:]).stride()
    if rows.stride(0) == 0:
        return EdgeLeaf(shared_leaf(route, distinct[0]), strides)
    flat = distinct.reshape(len(rows), math.prod(distinct.shape[1:]))
    if flat.dtype not in DTYPES:
        flat = _float_copy(flat)
    elif not read_at_once:
        flat = _copy_of_data(route, flat) if route.is_open and not varies(tensor) else _float_copy(flat)
    return EdgeLeaf(terms.leaf(Domain.EDGE, flat), strides)


def shared_leaf(route: Route, tensor: Tensor) -> Term:
    is_near = tensor.device == route.device or (tensor.is_cpu and not tensor.dim())  # as torch allows
    if not (holds_plain_values(tensor) and is_near) or tensor.is_complex():
        raise NotLazy
    return terms.leaf(Domain.SHARED, _float_copy(tensor.detach().reshape(1, -1)).to(route.device))


def _copy_of_data(route: Route, flat: Tensor) -> Tensor:
    """For values that are not learned, and so are likely to come again."""
    if flat.shape[1] == 1 and flat.dtype in (torch.float32, torch.float64):
        # Fixed weights come back at every step, and one copy serves them all.
        return route.topology.memo.recent(fingerprint(flat[:, 0]), lambda: Owned.copy_of(flat)).tensor()
    if flat.shape[1] <= NARROW or not (flat.is_contiguous() and torch.is_grad_enabled()):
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
        raise NotLazy
    if tensor.is_cpu and tensor.nbytes >= memory.FEWEST_RECYCLED and not is_freezing():
        return memory.empty(tuple(tensor.shape), dtype).copy_(tensor)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _is_exact_as_float(integers: Tensor) -> bool:
    return integers.dtype.is_signed and bool(integers.abs().max() <= _LARGEST_EXACT_INTEGER)
