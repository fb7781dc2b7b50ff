"""The private ops through which torch.compile reaches the kernels.

Winners are found in an op on any device. The compiler may compute a value twice with different rounding, and a test
for equality would then lose its winner.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions.library import operator
from edgefuse.extensions.scatter import dispatch
from edgefuse.extensions.scatter.arguments import resized
from edgefuse.extensions.scatter.runner import Reduction

_REDUCTION = "Tensor src, Tensor index, int dim, SymInt size, str kind, str reduce"


def _fake_values(src: Tensor, index: Tensor, dim: int, size: int, *_: Any) -> Tensor:
    return src.new_empty(resized(src, dim, size))


@operator(f"({_REDUCTION}, bool is_infinite) -> Tensor", lambda *arguments: _fake_values(*arguments).long())
def winners(
    src: Tensor, index: Tensor, dim: int, size: int, kind: str, reduce: str, is_infinite: bool
) -> Tensor:
    if kind == "segment":
        return dispatch.segment_extreme(src, index, dim, size, reduce, True)[1].contiguous()
    return dispatch.extreme(src, index, dim, size, reduce, True, is_infinite)[1].contiguous()


@operator(f"({_REDUCTION}) -> Tensor", _fake_values)
def by_pointers(*arguments: Any) -> Tensor:
    return dispatch.by_pointers(*arguments).contiguous()


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, indptr, dim, _, kind, reduce = inputs
    ctx.transpose = (dim, src.size(dim), Reduction(kind, reduce).transposed().kind, reduce)
    ctx.save_for_backward(indptr)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return by_pointers(gradient, *ctx.saved_tensors, *ctx.transpose), None, None, None, None, None


torch.library.register_autograd("edgefuse::by_pointers", _backward, setup_context=_setup)
