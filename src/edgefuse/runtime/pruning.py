"""Lets our autograd functions, like torch's own ops, leave out gradients that nobody asked for or that never came."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor

from edgefuse.core import internals

_Function = TypeVar("_Function", bound=type[torch.autograd.Function])


def wanted_gradients(ctx: Any) -> tuple[bool, ...]:
    """In backward, `ctx.needs_input_grad` less the inputs that lead to nothing that this pass was asked for.

    Such are the weights in `autograd.grad(energy, positions)`.
    """
    needed: tuple[bool, ...] = ctx.needs_input_grad
    if internals.PRUNING.obstacle or internals.is_whole_backward():
        return needed
    if internals.current_autograd_node() is not ctx:  # the engine can tell only of its own graph
        return needed
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple([is_needed and _is_asked_for(next(nodes)) for is_needed in needed])


def _is_asked_for(node: Any) -> bool:
    try:
        return bool(internals.will_execute_node(node))
    except RuntimeError:  # for a leaf among the inputs of `autograd.grad`
        return True


def none_for_none(function: _Function) -> _Function:
    """Its backward gives no gradient if it gets none, as from a custom function that returned None.

    By default it would get zeros, and an optimiser would then decay a parameter that stock's leaves alone.
    """
    forward: Any = function.forward
    backward: Any = function.backward

    @functools.wraps(forward)
    def forward_without_zeros(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        out = forward(ctx, *args)
        if type(out) is tuple:
            ctx.result_forms = [(each.shape, each.dtype, each.device) for each in out]
        return out

    @functools.wraps(backward)
    def backward_if_given(ctx: Any, *gradients: Tensor | None) -> Any:
        if all(each is None for each in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return backward(
            ctx, *(gradients if len(gradients) == 1 else _with_zeros(gradients, ctx.result_forms))
        )

    function.forward = staticmethod(forward_without_zeros)  # type: ignore[method-assign]
    function.backward = staticmethod(backward_if_given)  # type: ignore[method-assign]
    return function


def _with_zeros(gradients: tuple[Tensor | None, ...], forms: list[Any]) -> list[Tensor]:
    return [
        torch.zeros(shape, dtype=dtype, device=device) if each is None else each
        for each, (shape, dtype, device) in zip(gradients, forms, strict=True)
    ]
