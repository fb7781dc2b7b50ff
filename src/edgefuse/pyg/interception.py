"""The wrappers that `patch()` puts on PyG's gather, aggregations and functions. They stay invisible to TorchScript."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.ownership import owned_if_large
from edgefuse.pyg import checkpoints, layer_calls, own_code, replacements
from edgefuse.pyg.own_code import PLAIN_STOCK, innermost


def wrap_check_input(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`propagate` and `edge_updater` begin with this method, which sees both ends of their edges."""

    def check_input(layer: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        size = stock(layer, edge_index, *args, **kwargs)
        if (call := own_code.current()) and call.layer is layer:
            call.begin_propagate(edge_index)
        return size

    return (
        _scripted_as(stock, check_input, in_layers_only=True) if replacements.is_stock_code(stock) else stock
    )


def wrap_gather(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For the one step of a gather that neither TorchScript nor `torch.compile` reads."""
    if not replacements.is_stock_code(stock):
        return stock

    def _index_select_safe(self: Any, src: Tensor, index: Tensor) -> Tensor:
        call = None if innermost.get() is PLAIN_STOCK else own_code.current()
        rows = call.lazy_rows(src, index) if call is not None and call.layer is self else None
        return stock(self, src, index) if rows is None else rows

    replacements.gathers_over_stock.add(_index_select_safe)
    return _index_select_safe


def wrap_aggregation(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For `Aggregation.__call__`. In a layer that runs its own code, a large result goes on as a lazy tensor."""

    def aggregate(*args: Any, **kwargs: Any) -> Any:
        call = own_code.current()
        box = [stock(*args, **kwargs)]
        return owned_if_large(box) if call is not None and call.is_lazy else box[0]

    return _scripted_as(stock, aggregate, in_layers_only=True)


def wrap_function(
    stock: Callable[..., Any], ours: Callable[..., Any], in_layers_only: bool
) -> Callable[..., Any]:
    """`ours(stock, ...)` in place of `stock(...)`, except for compilers and TorchScript."""

    @torch.compiler.disable
    def untraced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return stock(*args, **kwargs) if checkpoints.refusal() else ours(stock, *args, **kwargs)

    def choose(*args: Any, **kwargs: Any) -> Any:
        if not layer_calls.active or own_code.is_stock():
            return stock(*args, **kwargs)
        if in_layers_only and own_code.current() is None:
            return stock(*args, **kwargs)
        return untraced(args, kwargs)

    return _scripted_as(stock, choose, in_layers_only)


def _scripted_as(
    stock: Callable[..., Any], ours: Callable[..., Any], in_layers_only: bool
) -> Callable[..., Any]:
    """TorchScript compiles the stock source, but looks its names up in the globals of the function it was given.

    So the wrapper has stock's globals, and finds what it needs in its closure.
    """
    is_compiling = torch.compiler.is_compiling
    running = innermost
    plain_stock = PLAIN_STOCK

    def template(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (in_layers_only and running.get() is plain_stock):
            return stock(*args, **kwargs)
        return ours(*args, **kwargs)

    wrapper = types.FunctionType(template.__code__, stock.__globals__, closure=template.__closure__)
    return functools.update_wrapper(wrapper, stock)
