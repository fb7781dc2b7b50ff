"""Sends each ATen op on a lazy tensor to a view, a rule or, failing those, to real tensors."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.trees import map_tensors
from edgefuse.frontend.lazy import ends, ops
from edgefuse.frontend.lazy.edge_sets import EdgeSet, blame
from edgefuse.frontend.lazy.tensor import Lazy, adopt, is_pending, layout_of, materialise
from edgefuse.frontend.views import NoRule
from edgefuse.runtime.torch_state import flags_honoured, is_composite, run_parts

_VIEWS = {
    *("alias", "detach", "view", "_unsafe_view", "_reshape_alias", "expand", "squeeze", "unsqueeze"),
    *("t", "transpose", "permute", "slice", "select", "split", "split_with_sizes", "unbind"),
}
_VIEWS_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_FACTORIES = {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
_LOOK_ALIKES = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"}


def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    first = args[0] if args else None
    node = internals.current_autograd_node()
    if isinstance(first, Lazy) and name in _VIEWS_IN_PLACE:
        like = op(layout_of(first), *args[1:], **kwargs)
        with internals.without_torch_dispatch():
            return first.as_strided_(like.shape, like.stride(), like.storage_offset())
    if op.namespace != "aten" or (node is not None and node.name().endswith("AccumulateGrad")):
        return _on_real_tensors(op, args, kwargs)
    if isinstance(first, Lazy) and name in _VIEWS and op is not torch.ops.aten.view.dtype:
        layouts = op(layout_of(first), *args[1:], **kwargs)
        with torch.inference_mode(first.is_inference()):  # a view is of its base's kind, in any mode
            return map_tensors(lambda like: Lazy(first.cell, like), layouts)
    if isinstance(first, Lazy) and (name in _FACTORIES or (name in _LOOK_ALIKES and first.is_contiguous())):
        like = torch.empty(first.shape, dtype=first.dtype, device="meta")
        return op(like, *args[1:], **kwargs | {"device": kwargs.get("device") or first.device})
    if is_composite(op):
        return run_parts(op, args, kwargs)
    operands = first if isinstance(first, list | tuple) else args
    pending = list(filter(is_pending, operands))
    if pending and all(tensor.dim() for tensor in pending) and "out" not in kwargs:
        edges = pending[0].cell.edges
        is_forward = edges.is_in_forward()
        if is_forward or _may_take_lazy_gradients(node):
            try:
                out = ops.apply(edges, op, name, args, kwargs)
            except NoRule:
                pass
            else:
                if not is_forward and torch.is_grad_enabled():
                    _keep_gradients_real(edges, operands)
                return out
    return _on_real_tensors(op, args, kwargs)


def _may_take_lazy_gradients(node: Any) -> bool:
    """A custom function's backward gets none, since it could return one as the gradient of a real tensor."""
    return getattr(node, "_forward_cls", Lazy).__module__.startswith("edgefuse.")


def _keep_gradients_real(edges: EdgeSet, operands: Sequence[Any]) -> None:
    """For a backward that will be differentiated. Torch's formulas do not pass `boundary`, which sets barriers."""
    for operand in operands:
        if isinstance(operand, Tensor) and not isinstance(operand, Lazy) and operand.requires_grad:
            weakref.finalize(edges, operand.register_hook(_real_gradient).remove)


@torch.utils.hooks.unserializable_hook
def _real_gradient(gradient: Tensor) -> Tensor:
    return ends.to_plain(gradient)


def _on_real_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    stand_ins: dict[int, tuple[Lazy, Tensor, object]] = {}

    def stand_in(tensor: Lazy) -> Tensor:
        if id(tensor) not in stand_ins:
            real = materialise(tensor, lambda: blame(op))
            stand_ins[id(tensor)] = tensor, real, _geometry(real)
        return stand_ins[id(tensor)][1]

    real_args, real_kwargs = map_tensors(stand_in, (args, kwargs), Lazy)
    with flags_honoured():
        out = op(*real_args, **real_kwargs)
    if not op._schema.is_mutable:
        return out
    for tensor, real, before in stand_ins.values():
        if _geometry(real) != before:  # as by `resize_`, `set_` or `out=`
            adopt(tensor, real)
    originals = {id(real): tensor for tensor, real, _ in stand_ins.values()}
    return map_tensors(lambda result: originals.get(id(result), result), out)


def _geometry(tensor: Tensor) -> object:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
