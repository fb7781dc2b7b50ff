"""Sends each ATen op on a lazy tensor to a view, a rule or, failing those, to real tensors."""

import contextlib
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core import internals, watch
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy import barriers, batches, cells, channel_ops, deferral, joined_rows, ops, pieces
from edgefuse.frontend.lazy.edge_sets import RowSet, blame
from edgefuse.frontend.lazy.reordered import is_deferred_copy
from edgefuse.frontend.lazy.row_blocks import blocks_of
from edgefuse.frontend.lazy.tensor import (
    Lazy,
    adopt,
    awaits_stage,
    expr_of,
    from_expr,
    from_rows,
    is_deferred,
    is_pending,
    layout_of,
    materialise,
    readable,
    spans_cell,
    view_like,
)
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import for_aten
from edgefuse.ir.expressions import ZERO
from edgefuse.passes.columns import column
from edgefuse.runtime import pooled
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.torch_state import (
    active_transform,
    as_outside_dispatch,
    holds_plain_values,
    is_composite,
    run_parts,
)

_VIEWS = {
    *("alias", "detach", "view", "_unsafe_view", "_reshape_alias", "expand", "squeeze", "unsqueeze"),
    *("t", "transpose", "permute", "slice", "select", "split", "split_with_sizes", "unbind"),
}
_VIEWS_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_SPLITS = ("CatBackward0", "StackBackward0")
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
        # A view is of its base's kind in any mode, but what is detached in normal mode may be written to.
        is_writable = name == "detach" and not torch.is_inference_mode_enabled()
        with torch.inference_mode(first.is_inference() and not is_writable):
            views = map_tensors(lambda like: view_like(first.cell, like), layouts)
        if name in ("permute", "transpose"):
            return channel_ops.with_channels_last(views, node)
        is_part = name in ("slice", "select") and _is_split_gradient(first, node)
        return _with_own_cell(views, first) if is_part else views
    if isinstance(first, Lazy) and name == "empty_like" and _is_in_formula(first, node, kwargs):
        return from_expr(first.cell.row_set, column(ZERO, 0, first.cell.width), first.shape[1:], first.dtype)
    if isinstance(first, Lazy) and (name in _FACTORIES or (name in _LOOK_ALIKES and first.is_contiguous())):
        like = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
        if name == "new_zeros" and _is_large_result(like, args[1], kwargs):
            return memory.empty(tuple(args[1]), like.dtype).zero_()
        return op(like, *args[1:], **kwargs)
    if is_composite(op):
        return run_parts(op, args, kwargs)
    if (out := _on_channels(op, name, args, kwargs, node)) is not None:
        return out
    given = args
    if any(map(pieces.may_be_piece, _operands(args))) and _only_reads(op):
        args = map_tensors(pieces.with_own_rows, args, Lazy)
    operands = _operands(args)
    pending = [each for each in operands if is_pending(each)]
    has_rows = pending and all(tensor.dim() for tensor in pending)
    if has_rows and "out" not in kwargs and not any(map(_has_no_strides, operands)):
        lead = max(pending, key=_claim_to_lead) if len(pending) > 1 else pending[0]
        row_set = lead.cell.row_set
        is_forward = row_set.is_in_forward()
        if (is_forward or _may_take_lazy_gradients(node)) and _gains(name, args, pending):
            try:
                out = _joined(name, args, node) if name in pieces.JOINS and not is_forward else None
                out = _apply(lead, op, name, args, kwargs) if out is None else out
            except NoRule:
                if is_forward and row_set.is_staged and _is_elementwise_without_rule(op):
                    return _lazy_again(row_set, _on_real_tensors(op, given, kwargs))
            else:
                if not is_forward and torch.is_grad_enabled():
                    _keep_gradients_real(row_set, operands)
                return out
    return _on_real_tensors(op, given, kwargs)


def _on_channels(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], node: Any) -> Tensor | None:
    """For operands with their channels first. Without a rule, it makes the copies that were deferred."""
    operands = _operands(args)
    lead = next(filter(channel_ops.is_channels_first, operands), None)
    if lead is not None and not (active_transform() or any(map(_has_no_strides, operands))):
        is_final = _may_take_lazy_gradients(node) and not torch.is_grad_enabled()
        if lead.cell.row_set.is_in_forward() or is_final:
            with contextlib.suppress(NoRule):
                return channel_ops.apply(lead, op, name, args, kwargs)
    for copy in filter(is_deferred_copy, operands):
        materialise(copy, lambda: blame(op))
    return None


@functools.cache
def _is_elementwise_without_rule(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return torch.Tag.pointwise in op.tags and _only_reads(op) and not (for_aten(name) or name == "clone")


def _lazy_again(row_set: RowSet, out: Any) -> Any:
    """For the result of an op such as `acos`, so that the ops after it fuse."""
    is_plain = type(out) is Tensor and out.dtype == torch.float32 and out.is_contiguous()
    if not (is_plain and out.shape[:1] == (row_set.count,) and out.numel() and cells.has_own_storage(out)):
        return out
    return from_rows(out, row_set.caller) if deferral.can_hand_out(out) else out


def _operands(args: Sequence[Any]) -> Sequence[Any]:
    return args[0] if args and isinstance(args[0], list | tuple) else args


def _joined(name: str, args: Sequence[Any], node: Any) -> Tensor | None:
    with cells.lock:
        return pieces.joined(name, args) if pieces.follows_gather(node) else None


def _is_split_gradient(whole: Lazy, node: Any) -> bool:
    """Whether backward is handing each part of a concatenation its gradient, which nothing will write to."""
    is_final = node is not None and node.name() in _SPLITS and not torch.is_grad_enabled()
    return is_final and awaits_stage(whole) and not whole.cell.is_stored()


def _with_own_cell(part: Lazy, whole: Lazy) -> Lazy:
    """Should it have to be stored, the other parts are then not computed with it."""
    row_set = part.cell.row_set
    with cells.lock, contextlib.suppress(NoRule):
        if blocks_of(part.cell.expr):
            return pieces.with_own_rows(part)
        if spans_cell(whole) and part.shape[:1] == whole.shape[:1] and part.dim() == whole.dim():
            return from_expr(row_set, expr_of(row_set, part), part.shape[1:], part.dtype)
        return pieces.run_of_rows(part)
    return part


def _is_large_result(like: Tensor, shape: Sequence[int], options: dict[str, Any]) -> bool:
    """A scatter begins with such zeros, and on small pages they would take longer than the sum."""
    plain = {"dtype": like.dtype, "device": like.device, "layout": torch.strided, "pin_memory": False}
    is_plain = like.is_cpu and all(value in (None, plain[name]) for name, value in options.items())
    is_recorded = executor_for().records_ops or watch.sharded_jobs
    if is_recorded or not (is_plain and pooled.may_write_in_place()) or min(shape, default=0) <= 0:
        return False
    return math.prod(shape) * like.element_size() >= memory.MIN_RECYCLED_BYTES


def _has_no_strides(operand: object) -> bool:
    is_real = isinstance(operand, Tensor) and not isinstance(operand, Lazy)
    return is_real and (operand.layout != torch.strided or operand.is_nested)  # type: ignore[attr-defined]


def _is_in_formula(like: Lazy, node: Any, kwargs: dict[str, Any]) -> bool:
    """In a derivative that will be differentiated, torch computes `1 - x` as `empty_like(x).fill_(1).sub_(x)`."""
    is_recorded = node is not None and torch.is_grad_enabled() and _may_take_lazy_gradients(node)
    is_alike = kwargs.get("dtype") in (None, like.dtype) and kwargs.get("device") in (None, like.device)
    return is_recorded and is_alike and is_deferred(like) and spans_cell(like) and like.cell.width > 1


def _claim_to_lead(tensor: Lazy) -> tuple[int, bool]:
    """The result gets this operand's rows. A stored one fits in anywhere, and so has the least claim."""
    return tensor.cell.row_set.count, not tensor.cell.is_stored()


def _gains(name: str, args: Sequence[Any], pending: list[Lazy]) -> bool:
    """Small tensors that are stored already have nothing to save, so laziness ends with them, unless they grow."""
    if not any(tensor.cell.row_set.is_staged for tensor in pending):
        return True
    width = _grown_width(name, args, pending[0])
    is_worth = name == "slice_backward" or any(
        deferral.is_large(tensor.cell.row_set.count, max(_broadcast_width(tensor), width))
        or not tensor.cell.is_stored()
        for tensor in pending
    )
    return is_worth and not active_transform()


def _grown_width(name: str, args: Sequence[Any], lazy: Lazy) -> int:
    """That of a product, or of a column that is broadcast, as distances are over a radial basis. Otherwise 0."""
    shapes = [each.shape for each in args if isinstance(each, Tensor) and each.dim()]
    if name in ("mm", "addmm", "bmm") and shapes:
        return int(shapes[-1][-1] * (shapes[0][1:2].numel() if name == "bmm" else 1))
    is_column = lazy.dim() > 1 and lazy.shape[-1] == 1
    return max((shape[-1] for shape in shapes), default=0) if is_column else 0


def _broadcast_width(tensor: Lazy) -> int:
    return max(tensor.cell.width, tensor.numel() // max(tensor.cell.row_set.count, 1))


def _apply(lead: Lazy, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    row_set = lead.cell.row_set
    if not row_set.may_stage:
        return ops.apply(row_set, op, name, args, kwargs)
    with cells.lock:
        if name in ("add", "add_") and not row_set.is_in_forward() and _are_transposed(args):
            out = ops.apply(
                row_set, op, name, [each.t() for each in args], kwargs
            )  # two gradients of one weight
            return args[0] if name == "add_" else out.t()
        if _joins_rows(name, args, lead):
            return joined_rows.join(row_set, args[0], stack=name == "stack")
        if batches.leading_dims(lead, row_set.count) > 1 and name not in ("mm", "addmm", "bmm"):
            return batches.apply(row_set, lead, op, name, args, kwargs)
        return ops.apply(row_set, op, name, args, kwargs)


def _joins_rows(name: str, args: Sequence[Any], part: Lazy) -> bool:
    if name not in ("cat", "stack"):
        return False
    return len(args) < 2 or args[1] in (0, -part.dim() - (name == "stack"))


def _are_transposed(args: Sequence[Any]) -> bool:
    return all(is_pending(each) and each.dim() == 2 and each.stride() == (1, len(each)) for each in args)


def _may_take_lazy_gradients(node: Any) -> bool:
    """A custom function's backward gets none, since it could return one as the gradient of a real tensor."""
    return getattr(node, "_forward_cls", Lazy).__module__.startswith("edgefuse.")


def _keep_gradients_real(row_set: RowSet, operands: Sequence[Any]) -> None:
    """For a backward that will be differentiated. Torch's formulas do not pass `boundary`, which sets barriers."""
    for operand in operands:
        if isinstance(operand, Tensor) and not isinstance(operand, Lazy) and operand.requires_grad:
            if row_set.may_stage and row_set.count not in operand.shape:
                continue  # it is a weight, which forward saved from behind its barrier
            weakref.finalize(row_set, operand.register_hook(_real_gradient).remove)


@torch.utils.hooks.unserializable_hook
def _real_gradient(gradient: Tensor) -> Tensor:
    return barriers.to_plain(gradient)


def _on_real_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _only_reads(op) and any(map(is_deferred, tensors_in(args))):
        lent = map_tensors(lambda tensor: readable(tensor, lambda: blame(op)), (args, kwargs), Lazy)
        with as_outside_dispatch(op):
            out = op(*lent[0], **lent[1])
        if not _may_alias(tensors_in(out), tensors_in(lent)):
            return out
        del lent, out
    stand_ins: dict[int, tuple[Lazy, Tensor, object]] = {}

    def stand_in(tensor: Lazy) -> Tensor:
        if id(tensor) not in stand_ins:
            real = materialise(tensor, lambda: blame(op))
            stand_ins[id(tensor)] = tensor, real, _geometry(real)
        return stand_ins[id(tensor)][1]

    real_args, real_kwargs = map_tensors(stand_in, (args, kwargs), Lazy)
    with as_outside_dispatch(op):
        out = op(*real_args, **real_kwargs)
    if not op._schema.is_mutable:
        return out
    _count_writes_to_lists(op, args)
    for tensor, real, before in stand_ins.values():
        if _geometry(real) != before:  # as by `resize_`, `set_` or `out=`
            adopt(tensor, real)
    originals = {id(real): tensor for tensor, real, _ in stand_ins.values()}
    return map_tensors(lambda result: originals.get(id(result), result), out)


def _count_writes_to_lists(op: Any, args: Sequence[Any]) -> None:
    """A `_foreach` op raises versions in its kernel, which saw only stand-ins. Autograd would miss the write."""
    for formal, given in zip(op._schema.arguments, args, strict=False):
        if isinstance(given, list | tuple) and formal.alias_info is not None and formal.alias_info.is_write:
            for tensor in given:
                if isinstance(tensor, Lazy) and not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)


@functools.cache
def _only_reads(op: Any) -> bool:
    schema = op._schema
    return (
        op.namespace == "aten"
        and not schema.is_mutable
        and not any(each.alias_info for each in schema.returns)
    )


def _may_alias(results: list[Tensor], arguments: list[Tensor]) -> bool:
    """Some ops return their argument's memory although their schema does not say so, as `sparse_coo_tensor` does."""
    if any(each.layout != torch.strided or each.is_nested for each in results):
        return True
    given = {each.untyped_storage()._cdata for each in arguments if holds_plain_values(each)}
    return any(each.untyped_storage()._cdata in given for each in results if holds_plain_values(each))


def _geometry(tensor: Tensor) -> object:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
