"""FLOP counts of torch's dense and sparse products, for `torch_ops`. A multiply-add counts as two."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.profiler.recording.work import Gather, Kind, Work, distinct_bytes, parts

_MIN_FLOPS_TO_SAMPLE_DENSITY = 1e8
# The position of the two matrices among the arguments.
_FIRST_OPERAND = {
    **dict.fromkeys(
        ("mm", "bmm", "mv", "dot", "_int_mm", "_sparse_mm_reduce_impl", "_sparse_sparse_matmul"), 0
    ),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation", "_sparse_addmm"), 1),
}


def count(
    work: Work, stem: str, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Tensor]
) -> bool:
    """Completes `work`, if the op is a product."""
    if stem in _FIRST_OPERAND:
        if _FIRST_OPERAND[stem] and kwargs.get("beta") == 0:
            work.read -= distinct_bytes(args[0])
        _multiply(work, *args[_FIRST_OPERAND[stem] :][:2])
    elif stem == "sparse_sampled_addmm":
        _sparse(work, args[0], args[1].shape[-1], args[1].element_size())
    elif stem == "_sparse_mm_reduce_impl_backward":
        _sparse(work, args[0], args[1].shape[-1], args[1].element_size())
        work.flops *= sum(args[-1])
        work.read -= 0 if args[-1][0] else distinct_bytes(args[2])
    elif stem.startswith("_scaled_dot_product") and "attention" in stem:
        work.count_as(Kind.PRODUCT, _attention(stem, args, kwargs))
    elif stem in _OTHERS:
        work.count_as(Kind.PRODUCT, _OTHERS[stem](args, outputs))
    else:
        return False
    work.flops *= 4 if outputs and outputs[0].is_complex() else 1
    return True


def _multiply(work: Work, left: Tensor, right: Tensor) -> None:
    rows = math.prod(left.shape[:-1])
    depth = left.shape[-1]
    width = right.shape[-1] if right.dim() > 1 else 1
    if left.layout is not torch.strided and right.layout is not torch.strided:
        in_rows = torch.bincount(right.to_sparse_coo()._indices()[0], minlength=depth)
        work.count_as(Kind.TORCH_SPARSE, 2 * int(in_rows[left.to_sparse_coo()._indices()[1]].sum()))
    elif left.layout is not torch.strided:
        _sparse(work, left, width, right.element_size())
    elif right.layout is not torch.strided:
        _sparse(work, right, rows, left.element_size())
        work.gather = None
    else:
        work.count_as(Kind.PRODUCT, 2 * rows * depth * width)
        work.shape = (rows, depth, width)
        larger = max(left, right, key=Tensor.numel)
        is_input_data = larger.dim() == 2 and larger.is_cpu and not larger.requires_grad
        if is_input_data and work.flops > _MIN_FLOPS_TO_SAMPLE_DENSITY:
            tall = larger if larger.stride(1) == 1 else larger.t()
            sample = tall[:: -(-len(tall) // 16)]
            work.density = int(sample.count_nonzero()) / sample.numel()


def _sparse(work: Work, matrix: Tensor, width: int, item_bytes: int) -> None:
    *_, ids, values = parts(matrix)
    work.count_as(Kind.TORCH_SPARSE, 2 * values.numel() * width)
    work.shape = (max(matrix.shape[-2:]), values.numel(), width)
    if matrix.is_cpu and matrix.dim() == 2 and values.dim() == 1:
        work.gather = Gather(ids[-1] if ids.dim() == 2 else ids, width * item_bytes)


def _attention(stem: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    backward = stem.endswith("backward")
    query, key, value = args[backward:][:3]
    queries = query.shape[-2]
    keys = key.shape[-2]
    pairs = queries * keys
    if kwargs.get("is_causal") or _is_causal(stem, args):
        pairs = min(queries, keys) * (min(queries, keys) + 1) // 2 + max(queries - keys, 0) * keys
    depth = 3 * query.shape[-1] + 2 * value.shape[-1] if backward else query.shape[-1] + value.shape[-1]
    return 2 * math.prod(query.shape[:-2]) * pairs * depth


def _is_causal(stem: str, args: tuple[Any, ...]) -> bool:
    names = [each.name for each in getattr(torch.ops.aten, stem).default._schema.arguments]
    return bool(dict(zip(names, args, strict=False)).get("is_causal"))


def _convolution(x: Tensor, weight: Tensor, out: Tensor, transposed: bool) -> float:
    return 2 * (x if transposed else out).numel() * math.prod(weight.shape[1:])


def _tokens(x: Tensor) -> list[int]:
    return [len(part) for part in x.unbind()] if x.is_nested else [x.shape[-2]] * math.prod(x.shape[:-2])


def _encoder(x: Tensor, width: int, *weights: Tensor) -> float:
    return sum(2 * n * sum(weight.numel() for weight in weights) + 4 * n * n * width for n in _tokens(x))


def _recurrent(args: tuple[Any, ...], _: object) -> float:
    return 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())


_OTHERS: dict[str, Callable[[tuple[Any, ...], list[Tensor]], float]] = {
    "convolution": lambda a, out: _convolution(a[0], a[1], out[0], a[6]),
    "convolution_backward": lambda a, _: _convolution(a[1], a[2], a[0], a[7]) * sum(a[-1][:2]),
    "mkldnn_rnn_layer": _recurrent,
    "mkldnn_rnn_layer_backward": lambda a, out: 2 * _recurrent(a, out),
    "_native_multi_head_attention": lambda a, _: _encoder(a[0], a[3], a[5], a[7]),
    "_transformer_encoder_layer_fwd": lambda a, _: _encoder(a[0], a[1], a[3], a[5], a[14], a[16]),
}
