"""The private ops through which torch.compile reaches the kernels.

Winners are found in an op on any device. The compiler may compute a value twice with different rounding, and a test
for equality would then lose its winner.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions.scatter import dispatch
from edgefuse.extensions.scatter.arguments import resized

_library = torch.library.Library("edgefuse", "FRAGMENT")


def _define(schema: str, function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    name = schema.partition("(")[0]
    _library.define(f"{schema} -> Tensor")
    _library.impl(name, lambda *arguments: function(*arguments).contiguous(), "CompositeExplicitAutograd")
    torch.library.register_fake(f"edgefuse::{name}", fake, lib=_library)


def _segments(src: Tensor, indptr: Tensor, dim: int) -> list[int]:
    return resized(src, dim, torch.sym_max(indptr.size(-1) - 1, 0))


_define(
    "scatter_winners(Tensor src, Tensor index, int dim, SymInt size, str reduce, bool is_infinite)",
    lambda src, index, dim, size, reduce, is_infinite: dispatch.extreme(
        src, index, dim, size, reduce, True, is_infinite
    )[1],
    lambda src, index, dim, size, *_: index.new_empty(resized(src, dim, size)),
)
_define(
    "segment_winners(Tensor src, Tensor indptr, int dim, str reduce)",
    lambda src, indptr, dim, reduce: dispatch.segment_extreme(src, indptr, dim, reduce, True)[1],
    lambda src, indptr, dim, _: indptr.new_empty(_segments(src, indptr, dim)),
)
_define(
    "segment_total(Tensor src, Tensor indptr, int dim, str reduce)",
    dispatch.segment_total,
    lambda src, indptr, dim, _: src.new_empty(_segments(src, indptr, dim)),
)
_define(
    "spread(Tensor src, Tensor indptr, int dim, SymInt length, str reduce)",
    dispatch.spread,
    lambda src, indptr, dim, length, _: src.new_empty(resized(src, dim, length)),
)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, indptr, ctx.dim, *_, ctx.reduce = inputs
    ctx.length = src.size(ctx.dim)
    ctx.save_for_backward(indptr)


def _segment_total_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (indptr,) = ctx.saved_tensors
    return torch.ops.edgefuse.spread(gradient, indptr, ctx.dim, ctx.length, ctx.reduce), None, None, None


def _spread_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (indptr,) = ctx.saved_tensors
    return torch.ops.edgefuse.segment_total(gradient, indptr, ctx.dim, ctx.reduce), None, None, None, None


for _name, _backward in (("segment_total", _segment_total_backward), ("spread", _spread_backward)):
    torch.library.register_autograd(f"edgefuse::{_name}", _backward, setup_context=_setup, lib=_library)
