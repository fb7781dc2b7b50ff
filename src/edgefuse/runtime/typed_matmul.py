"""The eager executor's product by edge type: out[target] = the sum of scale * x[source] @ weight[type] over its edges.

Our kernels sum the edges of a relation before they multiply, in backward too. That spreads a NaN or an infinity in
another way than a layer's own code, so they take only finite values. A backward pass that meets others, or that is
itself differentiated, goes through the layer's *formula*: the same product in plain torch, in the layer's own order.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.cpu import typed_products
from edgefuse.core import settings
from edgefuse.core.errors import CompileError
from edgefuse.graph.content import unwrapped
from edgefuse.graph.relations import Relations
from edgefuse.runtime import pooled
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.matmul import has_fast_kernels, is_plain_float32
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none, wanted_gradients
from edgefuse.runtime.torch_state import active_transform, has_finite_sum, without_autocast

Formula = Callable[[Relations, Tensor, Tensor], Tensor]  # takes x and the weight


class EdgeTensors(NamedTuple):
    sources: Tensor
    targets: Tensor
    types: Tensor
    scales: Tensor  # a column

    @classmethod
    def of(cls, relations: Relations) -> "EdgeTensors":
        *indices, scales = (unwrapped(each.copy()) for each in relations.edges() if each is not None)
        sources, targets, types = (each.long() for each in indices)
        return cls(sources, targets, types, scales.unsqueeze(1))


def _each_relation(
    relations: Relations, x: Tensor, weight: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Its scaled messages, their targets, and its weight."""
    edges = EdgeTensors.of(relations)
    counts = relations.edge_counts().tolist()
    messages = x.index_select(0, edges.sources) * edges.scales
    return zip(messages.split(counts), edges.targets.split(counts), weight.unbind(), strict=True)


def _by_blocks(rows: Tensor, blocks: Tensor) -> Tensor:
    return torch.einsum("abc,bcd->abd", rows.unflatten(1, blocks.shape[:2]), blocks).flatten(1)


def relation_by_relation(relations: Relations, x: Tensor, weight: Tensor) -> Tensor:
    """The formula of a layer that multiplies each relation's sums, at all targets."""
    zeros = x.new_zeros(relations.sizes.targets, x.shape[1])
    products = (
        _by_blocks(zeros.index_add(0, targets, messages), blocks)
        for messages, targets, blocks in _each_relation(relations, x, weight)
    )
    return sum(products, next(products))


def edge_by_edge(relations: Relations, x: Tensor, weight: Tensor) -> Tensor:
    """The formula of a layer that multiplies each edge's message."""
    messages, targets, blocks = zip(*_each_relation(relations, x, weight), strict=True)
    products = torch.cat(list(map(_by_blocks, messages, blocks)))
    return x.new_zeros(relations.sizes.targets, products.shape[1]).index_add(0, torch.cat(targets), products)


def obstacle(*tensors: Tensor) -> str:
    """Why the kernels cannot take these features and weights, or ""."""
    executor = executor_for(*tensors)
    if executor.records_ops or not (executor.sees_values and executor.holds_all_rows):
        return "products by type are not compiled, frozen or sharded"
    if not all(map(is_plain_float32, tensors)):
        return "products by type take only plain float32 tensors on the CPU"
    if settings.backend() not in ("auto", "cpu"):
        return f"EDGEFUSE_BACKEND is {settings.backend()}, which has no product by type"
    return "" if has_fast_kernels() else "this CPU has no kernels for matrix products"


def typed_product(
    relations: Relations,
    x: Tensor,
    weight: Tensor,
    formula: Formula,
    offset: Tensor | None,
    snapshot: bool,
) -> Tensor | None:
    """The product plus `offset`, or None if that or the weight is not finite. Raises CompileError.

    `weight` is [relations, blocks, depth, width]. With `snapshot`, backward works from a copy of x, which may then be
    changed in place.
    """
    if not has_finite_sum(weight):
        return None
    x = for_backward(x, weight) if snapshot else x
    out = _TypedProduct.apply(relations, formula, x, weight, None, offset)
    return out if has_finite_sum(out) else None


def row_product(relations: Relations, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product plus each type's row of `bias`, for unscaled edges of which no two share a type and an end.

    Nothing is then summed before it is multiplied, so any values will do. Raises CompileError.
    """
    return _TypedProduct.apply(relations, None, x, weight, bias, None)


def for_backward(x: Tensor, weight: Tensor) -> Tensor:
    """A copy, if the weight's gradient will need x."""
    return pooled.clone(x) if weight.requires_grad and torch.is_grad_enabled() else x


@on_graph
@none_for_none
class _TypedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        relations: Relations,
        formula: Formula | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offset: Tensor | None,
    ) -> Tensor:
        ctx.relations = relations
        ctx.formula = formula
        ctx.shapes = (x.shape, weight.shape)
        ctx.is_transposed = weight.stride(3) > weight.stride(2)
        wants_x, wants_weight = ctx.needs_input_grad[2:4]
        # Only what torch would save, so that the same tensors may be changed in place.
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        return typed_products.multiply(relations.pairs, x, weight, bias, offset)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = wanted_gradients(ctx)[2:]
        if not any(wanted):
            return (None,) * 6
        saved = ctx.saved_tensors
        with without_autocast():
            found = _on_kernels(ctx, wanted, gradient, *saved) or _by_formula(ctx, wanted, gradient, saved)
        return None, None, *found, gradient if wanted[3] else None


def _on_kernels(
    ctx: Any, wanted: tuple[bool, ...], gradient: Tensor, x: Any, weight: Any
) -> list[Tensor | None] | None:
    """The gradients of x, the weight and the bias, if the kernels may compute them."""
    given = [each for each in (gradient, x, weight) if each is not None]  # a hook may have replaced them
    if torch.is_grad_enabled() or active_transform() or not all(map(is_plain_float32, given)):
        return None
    if ctx.formula is not None and not has_finite_sum(gradient):
        return None
    relations = ctx.relations
    blocks = ctx.shapes[1][1]
    wants_x, wants_weight, wants_bias = wanted[:3]
    found: list[Tensor | None] = [None] * 3
    try:
        if wants_x:
            found[0] = typed_products.multiply(relations.transposed(), gradient, weight.mT)
        if (
            wants_weight and ctx.is_transposed
        ):  # in the weight's own layout, so that autograd need not copy it
            found[1] = typed_products.weight_gradient(relations.transposed(), gradient, x, blocks).mT
        elif wants_weight:
            found[1] = typed_products.weight_gradient(relations.pairs, x, gradient, blocks)
        if wants_bias:
            ones = gradient.new_ones(1).expand(relations.sizes.sources, 1)
            found[2] = typed_products.weight_gradient(relations.pairs, ones, gradient, 1).flatten(1)
    except CompileError:
        return None
    return found


def _by_formula(
    ctx: Any, wanted: tuple[bool, ...], gradient: Tensor, saved: tuple[Tensor | None, ...]
) -> list[Tensor | None]:
    is_recorded = torch.is_grad_enabled()
    found: list[Tensor | None] = [None] * 3
    with torch.enable_grad():
        factors = list(map(_factor, saved, ctx.shapes, wanted))
        asked = [at for at in range(2) if wanted[at]]
        if asked:
            out = (ctx.formula or edge_by_edge)(ctx.relations, *factors)
            gradients = torch.autograd.grad(
                out, [factors[at] for at in asked], gradient, create_graph=is_recorded
            )
            for at, each in zip(asked, gradients, strict=True):
                found[at] = each
    if wanted[2]:
        edges = EdgeTensors.of(ctx.relations)
        zeros = torch.zeros(ctx.shapes[1][0], gradient.shape[1], dtype=gradient.dtype, device="cpu")
        found[2] = zeros.index_add(0, edges.types, gradient.index_select(0, edges.targets))
    return found


def _factor(saved: Tensor | None, shape: torch.Size, is_wanted: bool) -> Tensor:
    """A node of its own, since x may itself follow from the weight. No gradient reads a factor that was not saved."""
    factor = torch.zeros(shape, dtype=torch.float32, device="cpu") if saved is None else saved.view_as(saved)
    return factor.requires_grad_() if is_wanted and not factor.requires_grad else factor
