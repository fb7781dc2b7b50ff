"""FLOP and byte counts of torch's ops, for the recorder. Bytes are those that must move with a perfect cache."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.profiler.recording import products
from edgefuse.profiler.recording.work import MAX_FEATURE_WIDTH, Gather, Kind, Work, distinct_bytes, dtype_name
from edgefuse.runtime import torch_state

_MIN_GATHERED_ROWS = 1 << 14
_VIEW = Work(Kind.VIEW)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FREE = _names(
    "empty empty_like empty_strided new_empty new_empty_strided resize set detach _unsafe_view _local_scalar_dense "
    "_record_function_enter_new _record_function_exit _nnz is_coalesced _coalesced is_same_size is_pinned "
    "_sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor resize_as unsafe_split _lazy_clone"
)
_RANDOM = _names(
    "bernoulli normal uniform random exponential randn rand randint randperm randn_like rand_like randint_like"
)
_FILLS = _names(
    "zeros ones full arange zeros_like ones_like full_like new_zeros new_ones new_full fill zero copy _foreach_zero"
)
_MOVES = _names("clone _to_copy cat stack constant_pad_nd repeat slice_backward select_backward flip roll")
_GATHERS = _names("index_select gather index embedding take _embedding_bag _embedding_bag_forward_only")
_SCATTERS = _names(
    "scatter scatter_add scatter_reduce index_add index_reduce index_put _index_put_impl index_copy index_fill"
)
# The argument that an op takes for its shape alone, or of which it reads a value a row.
_UNREAD = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), 0),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward", "max_pool2d_with_indices_backward"), 1),
    **dict.fromkeys(("avg_pool2d_backward", "_adaptive_avg_pool2d_backward"), 1),
}
# Roughly the fewest that each op needs. Any other op counts one.
_FLOPS_PER_ELEMENT = {
    name: count
    for count, names in (
        (2, "addcmul addcdiv lerp mse_loss _foreach_addcmul _foreach_addcdiv _foreach_lerp"),
        (2, "leaky_relu leaky_relu_backward hardtanh_backward"),
        (6, "native_layer_norm native_batch_norm native_group_norm _native_batch_norm_legit"),
        (6, "_softmax_backward_data"),
        (10, "native_layer_norm_backward native_batch_norm_backward native_group_norm_backward"),
        (16, "exp expm1 log log1p sin cos _softmax _log_softmax _log_softmax_backward_data"),
        (16, "sigmoid silu silu_backward elu elu_backward softplus_backward"),
        (24, "tanh erf gelu gelu_backward softplus"),
    )
    for name in names.split()
}
_COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}


@dataclass(frozen=True)
class Op:
    name: str
    count: Callable[[tuple[Any, ...], dict[str, Any], Any], Work]  # from the arguments and the result
    composite: bool


@functools.cache
def describe(op: Any) -> Op:
    if not isinstance(op, torch_state.Op):  # a higher-order op
        return Op(op.__name__, functools.partial(_dense, "", (), False), False)
    name = op._schema.name.partition("::")[2]
    stem = name.removesuffix("_")
    composite = torch_state.is_composite(op)
    if op.namespace in ("c10d", "_c10d_functional"):
        return Op(name.strip("_"), functools.partial(_collective, name), False)
    if stem in _FREE or torch.Tag.inplace_view in op.tags or (op.is_view and not composite):
        return Op(name, lambda *_: _VIEW, False)
    changed = tuple(
        each.name if each.kwarg_only else at
        for at, each in enumerate(op._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    )
    plain = {tag.name for tag in op.tags} & {"pointwise", "reduction"} or stem.startswith("_foreach")
    known = bool(plain) or stem in _FLOPS_PER_ELEMENT or stem in _UNREAD
    return Op(name, functools.partial(_dense, stem, changed, known), composite)


def _dense(
    stem: str,
    changed: tuple[int | str, ...],
    known: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
) -> Work:
    inputs = tensors_in(args)
    inputs += [x for name, value in kwargs.items() if name not in changed for x in tensors_in(value)]
    updated = [x for at in changed if isinstance(at, int) and at < len(args) for x in tensors_in(args[at])]
    outputs = tensors_in(out) or updated
    if not (tensors := inputs + outputs) or tensors[-1].is_meta:
        return _VIEW
    sizes = {id(tensor): distinct_bytes(tensor) for tensor in inputs}
    unread = tensors_in(_unread_arguments(stem, args, bool(changed)))
    read = sum(sizes.values()) - sum(sizes[id(tensor)] for tensor in unread)
    written = sum(map(distinct_bytes, outputs))
    lengths = {n for x in tensors if not x.is_nested for n in x.shape}
    typed = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
    work = Work(Kind.OTHER, 0, read, written, 0, dtype_name(typed.dtype), str(typed.device))
    work.rows = max(lengths, default=0)
    work.widths = frozenset(n for n in lengths if n <= MAX_FEATURE_WIDTH)
    if stem in _RANDOM:
        work.kind = Kind.RANDOM
    elif stem in _GATHERS:
        _gather(work, stem, inputs, sizes[id(inputs[0])])
    elif stem in _SCATTERS:
        _scatter(work, stem, args, inputs, bool(changed))
    elif stem in ("add", "sub") and changed == (0,) and _is_sparse_into_dense(inputs):
        work.count_as(Kind.SCATTER, inputs[-1]._values().numel())
        _count_in_place(work, inputs[0], work.flops)
    elif not products.count(work, stem, args, kwargs, outputs) and stem not in _FILLS and stem not in _MOVES:
        many = stem.startswith(("_foreach", "_fused"))
        elements = sum(x.numel() for x in outputs) if many else max(map(_stored_elements, tensors))
        work.flops = 0 if stem in _UNREAD else elements * _FLOPS_PER_ELEMENT.get(stem, 1)
        work.is_guess = not known
    work.working_set = (
        max(work.read, work.written) if updated and stem not in _FILLS else work.read + work.written
    )
    return work


def _unread_arguments(stem: str, args: tuple[Any, ...], in_place: bool) -> tuple[Any, ...]:
    if stem in _FILLS or (stem in _RANDOM and (in_place or stem.endswith("like"))):
        return args[:1]
    return args[_UNREAD[stem] :][:1] if stem in _UNREAD else ()


def _is_sparse_into_dense(inputs: list[Tensor]) -> bool:
    return inputs[-1].is_sparse and not inputs[0].is_sparse


def _stored_elements(tensor: Tensor) -> int:
    return distinct_bytes(tensor) // tensor.element_size()


def _note_rows(work: Work, table: Tensor, index: Tensor, elements: float) -> None:
    """The shape of a gather or scatter of so many elements, and the order of the rows if it moves whole ones."""
    width = int(elements / max(len(index), 1))
    work.shape = (len(table), len(index), width)
    # An index that is broadcast along the features moves whole rows.
    whole_rows = width == math.prod(table.shape[1:]) and not any(index.stride()[1:])
    usable = index.is_cpu and index.dtype in (torch.int32, torch.int64)
    if whole_rows and usable and len(index) >= _MIN_GATHERED_ROWS:
        ids = index.as_strided(index.shape[:1], index.stride()[:1])
        work.gather = Gather(ids, width * table.element_size())


def _gather(work: Work, stem: str, inputs: list[Tensor], table_bytes: int) -> None:
    table = inputs[0]
    index = inputs[-1] if stem == "index" else inputs[1]
    if table.layout is not torch.strided or not table.dim() or not index.dim():
        return
    bag = stem.startswith("_embedding_bag")
    moved = index.numel() * math.prod(table.shape[1:]) * table.element_size() if bag else work.written
    work.count_as(Kind.GATHER, moved / table.element_size() if bag else 0)
    work.read += min(table_bytes, moved) - table_bytes
    _note_rows(work, table, index, moved / table.element_size())


def _count_in_place(work: Work, table: Tensor, elements: float) -> None:
    """Only so many elements of `table` are changed in place."""
    whole = distinct_bytes(table)
    work.written = min(whole, elements * table.element_size())
    work.read += work.written - whole


def _scattered_elements(stem: str, args: tuple[Any, ...]) -> int:
    table = args[0]
    if "index_put" not in stem:
        dim, index = args[1:3]
        per_index = 1 if stem.startswith("scatter") else table.numel() // max(table.shape[dim], 1)
        return index.numel() * per_index
    shapes = []
    rest = list(table.shape)
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is None:
            rest = [*rest[1:], rest[0]]
        else:
            shapes.append((int(index.count_nonzero()),) if is_mask else index.shape)
            rest = rest[index.dim() if is_mask else 1 :]
    return math.prod(np.broadcast_shapes(*shapes)) * math.prod(rest)


def _scatter(work: Work, stem: str, args: tuple[Any, ...], inputs: list[Tensor], in_place: bool) -> None:
    table = inputs[0]
    index = inputs[1]
    values = inputs[-1]
    if values.layout is not torch.strided or not (table.dim() and index.dim()):
        return
    work.count_as(Kind.SCATTER, _scattered_elements(stem, args))
    if len(inputs) > 2 and values is not table:
        work.read -= max(distinct_bytes(values) - work.flops * values.element_size(), 0)
    if in_place:
        _count_in_place(work, table, work.flops)
    _note_rows(work, table, index, work.flops)


def _collective(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Work:
    """Its size is that of its largest buffer, or list of buffers."""
    plain = name.replace("_", "")
    kind = next((kind for part, kind in _COLLECTIVES.items() if part in plain), "point_to_point")
    sends_nothing = "barrier" in plain or "wait" in plain
    size = 0 if sends_nothing else max(sum(map(distinct_bytes, tensors_in(each))) for each in args)
    boxed = (each for each in args if isinstance(each, torch.ScriptObject))
    group = next((each for each in boxed if str(each._type()).endswith("ProcessGroup")), None)
    workers = (
        torch.distributed.get_world_size()
        if group is None
        else torch.distributed.ProcessGroup.unbox(group).size()
    )
    return Work(Kind.COLLECTIVE, read=size, working_set=size, collective=kind, workers=workers)
