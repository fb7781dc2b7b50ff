"""The eager executor's matrix products. A fixed rule chooses between our dense kernel and torch's."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import products
from edgefuse.backends.cpu.products import Projection
from edgefuse.core import settings
from edgefuse.core.errors import CompileError
from edgefuse.graph.indices import as_array
from edgefuse.ir.break_even import skipping_zeros_pays
from edgefuse.jit.target import host
from edgefuse.runtime import pooled
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import wanted_gradients
from edgefuse.runtime.torch_state import (
    active_transform,
    has_finite_sum,
    has_history,
    holds_plain_values,
    without_autocast,
)

MIN_MULTIPLY_ADDS = 1 << 21  # below which torch's call is cheaper than ours
MIN_SPARSE_FEATURES = 128  # for an input to be treated as a bag of words
_MAX_DENSITY_OF_WORDS = 1 / 8  # up to which skipping zeros beats torch's product with a large weight
MIN_ROWS = 512
_LARGE_WEIGHT_ELEMENTS = 1 << 17  # a larger one leaves the cache while it is packed
_MIN_ROWS_FOR_LARGE_WEIGHT = 8192  # fewer do not repay that, unless `outruns_torch`
_SAMPLED_ROWS = 32
_TORCH_LINEAR = torch.ops.aten.linear.default  # the program may have replaced `F.linear`


class _Options(NamedTuple):
    inputs: int
    sparse: bool = False
    residual: float = 0.0
    ready: list[Tensor] | None = None  # the only result, if it is computed already; forward takes it out


def project(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    """For each projection, its bias plus the sum of `x @ weight.T` over the inputs.

    Several inputs make one product, and projections of one width read them once, in backward too.
    """
    if is_bfloat16_autocast() and _are_all_cast(inputs, projections):
        if _is_faster_in_float32(inputs, projections):
            return _project_rounded(inputs, projections)
        if any(map(pooled.gains, inputs)):
            return _project_in_bfloat16(inputs, projections)
    if inputs[0].dim() > 2 and (rows := _as_rows(inputs)) and _suits(rows, projections):
        return [out.unflatten(0, inputs[0].shape[:-1]) for out in project(rows, projections)]
    if _suits(inputs, projections):
        flat = [tensor for weights, bias in projections for tensor in (*weights, bias)]
        try:
            return _Project.apply(_Options(len(inputs), _is_sparse(inputs, projections)), *inputs, *flat)
        except CompileError:
            pass  # the sparse kernel warns of it
    return project_with_torch(inputs, projections)


def _as_rows(batches: Sequence[Tensor]) -> list[Tensor] | None:
    """Views of [..., nodes, features] as matrices, if they are all contiguous and have the same rows."""
    rows = batches[0].shape[:-1]
    fit = all(holds_plain_values(x) and x.shape[:-1] == rows and x.is_contiguous() for x in batches)
    return [x.flatten(0, -2) for x in batches] if fit else None


def project_apart(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor] | None:
    """`x @ weight.T` for equally wide weights, in one pass over x. It is None if our kernels do not suit them.

    Each product is a node of its own to autograd, so backward never reaches the weight of one that is not used.
    """
    projections = [([weight], None) for weight in weights]
    if not _suits([x], projections):
        return None
    options = _Options(1, _is_sparse([x], projections))
    try:
        results = products.multiply([x], projections, options.sparse)
    except CompileError:
        return None
    pairs = zip(weights, results, strict=True)
    return [_Project.apply(options._replace(ready=[out]), x, weight, None)[0] for weight, out in pairs]


def project_words(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """As torch's `linear` of a bag of words, or None if our kernels do not suit it or could not skip its zeros."""
    projections = [([weight], bias)]
    if _suits([x], projections) and products.can_skip_zeros(len(weight)):
        with contextlib.suppress(CompileError):
            return _Project.apply(_Options(1, _is_sparse([x], projections)), x, weight, bias)[0]
    return None


def project_with_residual(x: Tensor, weight: Tensor, residual: float) -> Tensor | None:
    """`x @ weight.T + residual * x` in one pass, or None if our kernels do not suit it."""
    if _suits([x], [([weight], None)]) and len(weight) == x.shape[1]:
        try:
            return _Project.apply(_Options(1, residual=residual), x, weight, None)[0]
        except CompileError:
            pass
    return None


def project_with_torch(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    outputs = []
    for weights, bias in projections:
        out = _TORCH_LINEAR(inputs[0], weights[0], bias)
        for x, weight in zip(inputs[1:], weights[1:], strict=True):
            out = out + _TORCH_LINEAR(x, weight)
        outputs.append(out)
    return outputs


def is_bfloat16_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def _are_all_cast(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> bool:
    """Whether autocast would cast all of them to bfloat16."""
    parameters = [each for weights, bias in projections for each in (*weights, bias) if each is not None]
    return all(
        holds_plain_values(each) and each.is_cpu and each.dtype in (torch.float32, torch.bfloat16)
        for each in (*inputs, *parameters)
    )


def _is_faster_in_float32(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> bool:
    """Without the CPU's instructions, torch's product in bfloat16 takes several times as long."""
    weights = sum(weight.numel() for own, _ in projections for weight in own)
    is_large = inputs[0].shape[:-1].numel() * weights >= MIN_MULTIPLY_ADDS
    return is_large and has_fast_kernels() and host().emulates_bfloat16


def _rounded(x: Tensor) -> Tensor:
    return pooled.cast(pooled.cast(x, torch.bfloat16), torch.float32)


def _project_rounded(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Autocast's arithmetic in float32: the factors and the result are rounded to bfloat16, and the sums are not."""
    rounded = [
        (list(map(_rounded, weights)), None if bias is None else _rounded(bias))
        for weights, bias in projections
    ]
    with torch.autocast("cpu", enabled=False):
        return [pooled.cast(out, torch.bfloat16) for out in project(list(map(_rounded, inputs)), rounded)]


def _project_in_bfloat16(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Autocast's own steps, in recycled memory."""
    inputs = [pooled.cast(x, torch.bfloat16) for x in inputs]
    outputs = []
    for weights, bias in projections:
        out = pooled.linear(inputs[0], weights[0].bfloat16(), None if bias is None else bias.bfloat16())
        for x, weight in zip(inputs[1:], weights[1:], strict=True):
            out = pooled.add(out, pooled.linear(x, weight.bfloat16()))
        outputs.append(out)
    return outputs


def is_plain_float32(tensor: Tensor) -> bool:
    return (
        holds_plain_values(tensor)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and not tensor.data_ptr() % 4
    )


def _suits(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> bool:
    """Also the last check of shapes before generated code."""
    if any(x.dim() != 2 or x.shape[0] != inputs[0].shape[0] for x in inputs) or inputs[0].shape[0] < MIN_ROWS:
        return False
    elements = 0
    has_large_weight = False
    for weights, bias in projections:
        width = weights[0].shape[:1]
        for x, weight in zip(inputs, weights, strict=True):
            if weight.shape != (*width, x.shape[1]) or not weight.numel() or not is_plain_float32(weight):
                return False
            has_large_weight |= weight.numel() > _LARGE_WEIGHT_ELEMENTS
            elements += max(width[0], 8) * max(x.shape[1], 8)
        if bias is not None and not (bias.shape == width and is_plain_float32(bias)):
            return False
    if elements * inputs[0].shape[0] < MIN_MULTIPLY_ADDS or not all(map(is_plain_float32, inputs)):
        return False
    if torch.is_autocast_enabled("cpu") or settings.backend() == "reference" or not has_fast_kernels():
        return False
    repays_packing = not has_large_weight or inputs[0].shape[0] >= _MIN_ROWS_FOR_LARGE_WEIGHT
    return repays_packing or outruns_torch() or (len(inputs) == 1 and is_bag_of_words(inputs[0]))


def has_fast_kernels() -> bool:
    """The products were written for these instruction sets."""
    try:
        return {"avx2", "fma"} <= host().features or host().vector_name == "NEON"
    except CompileError:
        return False


def outruns_torch() -> bool:
    """Whether our products have twice the peak of torch's. MKL uses AVX2 on AMD's CPUs, even on those with AVX-512."""
    if not (torch.backends.mkl.is_available() and has_fast_kernels()):
        return False
    return host().cpu.startswith("znver") and host().multiplier_bytes == 64


def _density(x: Tensor) -> float | None:
    """The share of nonzeros in a sample of its rows, if it could be a program's input features."""
    if x.shape[0] < MIN_ROWS or x.shape[1] < MIN_SPARSE_FEATURES or has_history(x):
        return None
    sample = as_array(x[:: x.shape[0] // _SAMPLED_ROWS]) != 0
    return np.count_nonzero(sample) / sample.size


def is_bag_of_words(x: Tensor) -> bool:
    """For a matrix. The answer chooses between our product and torch's, so it depends on the values alone."""
    density = _density(x) if is_plain_float32(x) else None
    return density is not None and density <= _MAX_DENSITY_OF_WORDS


def _is_sparse(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> bool:
    """Whether to skip the input's zeros. That changes no bit, so the answer may depend on the CPU.

    Zero times infinity is NaN, so the weights must be finite.
    """
    weights = [own[0] for own, _ in projections]
    if len(inputs) > 1 or (density := _density(inputs[0])) is None:
        return False
    pays = skipping_zeros_pays(density, list(map(len, weights)), host().multiplier_bytes)
    return pays and all(map(has_finite_sum, weights))


def _of_one_width(widths: dict[int, int]) -> Iterable[list[int]]:
    groups: dict[int, list[int]] = {}
    for key, width in widths.items():
        groups.setdefault(width, []).append(key)
    return groups.values()


def _input_gradient(gradients: list[Tensor], weights: list[Tensor], residual: float, ours: bool) -> Tensor:
    if ours:
        return products.multiply(gradients, [([weight.t() for weight in weights], None)], False, residual)[0]
    transposed = [([weight.t() for weight in weights], None)]
    if torch.is_grad_enabled() and not active_transform() and _suits(gradients, transposed):
        total = project(gradients, transposed)[0]  # as for forces, so that its own backward is ours too
    else:
        total = functools.reduce(torch.add, map(torch.matmul, gradients, weights))
    return total + residual * gradients[0] if residual else total


@on_graph
class _Project(torch.autograd.Function):
    """Takes the inputs, then each projection's weights and bias."""

    @staticmethod
    def forward(ctx: Any, options: _Options, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.options = options
        count = options.inputs
        wanted = ctx.needs_input_grad[1:]
        ctx.starts = range(count, len(tensors), count + 1)
        ctx.set_materialize_grads(False)
        # Only what torch would save, so that the same tensors may be changed in place.
        saved: list[Tensor | None] = [None] * len(tensors)
        for start in ctx.starts:
            for i in range(count):
                saved[i] = tensors[i] if wanted[start + i] else saved[i]
                saved[start + i] = tensors[start + i] if wanted[i] else None
        ctx.save_for_backward(*saved)
        ctx.shapes = [each if each is None else each.shape for each in saved]
        made: dict[int, Tensor] = {}
        for starts in _of_one_width({start: tensors[start].shape[0] for start in ctx.starts}):
            projections = [(tensors[start : start + count], tensors[start + count]) for start in starts]
            if options.ready:
                results = [options.ready.pop()]
            else:
                results = products.multiply(tensors[:count], projections, options.sparse, options.residual)
            made.update(zip(starts, results, strict=True))
        outputs = tuple(made[start] for start in ctx.starts)
        fixed = (not any(wanted[:count] + wanted[start : start + count + 1]) for start in ctx.starts)
        ctx.mark_non_differentiable(*itertools.compress(outputs, fixed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = wanted_gradients(ctx)[1:]
        if not any(wanted):
            return None, *[None] * len(wanted)
        saved = ctx.saved_tensors
        count = ctx.options.inputs
        given = {start: each for start, each in zip(ctx.starts, gradients, strict=True) if each is not None}
        ours = not (torch.is_grad_enabled() or active_transform()) and all(
            map(is_plain_float32, given.values())
        )
        # A hook, or a write to `.data`, may have put other tensors in their place.
        ours = ours and all(
            each is None or (each.shape == shape and is_plain_float32(each))
            for each, shape in zip(saved, ctx.shapes, strict=True)
        )
        found: list[Tensor | None] = [None] * len(saved)
        with without_autocast():
            for i in range(count):
                if wanted[i] and given:
                    weights = [saved[start + i] for start in given]
                    found[i] = _input_gradient(list(given.values()), weights, ctx.options.residual, ours)
            sums: dict[int, Tensor] = {}
            for i in range(count):
                widths = {start: each.shape[1] for start, each in given.items() if wanted[start + i]}
                for starts in _of_one_width(widths):
                    alike = [given[start] for start in starts]
                    if ours:
                        pairs = products.weight_gradient(
                            alike, saved[i], ctx.options.sparse and all(map(has_finite_sum, alike))
                        )
                        for start, pair in zip(starts, pairs, strict=True):
                            found[start + i], sums[start] = pair
                    else:
                        for start in starts:
                            found[start + i] = given[start].t() @ saved[i]
            for start, gradient in given.items():
                if wanted[start + count]:
                    if start not in sums:
                        sums[start] = products.column_sums(gradient) if ours else gradient.sum(0)
                    found[start + count] = sums[start]
        return None, *found
