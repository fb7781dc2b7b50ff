"""What `patch()` puts in place: each tries our path, and otherwise runs stock and logs why."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from edgefuse.core import decisions
from edgefuse.lazy.entry import lendable, realise
from edgefuse.lazy.tensor import Lazy
from edgefuse.pyg import attention, guards, layers, visit
from edgefuse.pyg.callers import caller_for, caller_named
from edgefuse.pyg.guards import Unsupported

FAST_PATHS = layers.FAST_PATHS | attention.FAST_PATHS

active = False  # set by `patch`; a wrapper that someone kept after `unpatch` runs stock


@torch.compiler.assume_constant_result  # so this runs once, while the compiler traces
def _log_traced(name: str) -> bool:
    caller_named(f"{name} under torch.compile or torch.export").fell_back("they trace the stock code")
    return True


def layer_call(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _log_traced(type(self).__name__)
            return stock(self, *args, **kwargs)
        if not active or any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values())):
            return stock(self, *args, **kwargs)
        return _call_layer(stock, self, args, kwargs)

    return __call__


@torch.compiler.disable
def _call_layer(stock: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    caller, is_lazy = caller_for(layer), False
    with decisions.calling(caller):
        try:
            guards.check_untraced()
            guards.check_edges_unwatched(layer)
            is_lazy = True
            out, method = _fast_path(layer, args, kwargs)
        except Unsupported as refusal:
            reason = str(refusal)
        else:
            caller.ran(method)
            return out
        borrowable = lendable(tree_leaves((args, kwargs))) if is_lazy else frozenset()
        return _run_own_code(visit.Visit(layer, caller, reason, is_lazy, borrowable), stock, args, kwargs)


def _run_own_code(
    call: visit.Visit, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    token = visit.current.set(call)
    try:
        out = stock(call.layer, *args, **kwargs)
        return (
            tree_map_only(Lazy, realise, out)
            if call.routes and tree_any_only(Lazy, lambda _: True, out)
            else out
        )
    finally:
        visit.current.reset(token)
        call.close()
        if method := call.method():
            call.caller.ran(method)
        else:
            was_real = call.routes and type(call.layer) not in FAST_PATHS
            call.caller.fell_back("its messages were real when it reduced them" if was_real else call.reason)


def _fast_path(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str]:
    path = FAST_PATHS.get(type(layer))
    if path is None:
        raise Unsupported(
            "it has no fast path, and gathers no plain floating-point [nodes, ...] tensor on the CPU"
        )
    guards.check_layer(layer)
    try:
        return path(layer, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise Unsupported("the arguments do not fit its forward") from None


def gather(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def _index_select_safe(self: Any, src: Tensor, index: Tensor) -> Tensor:
        call = visit.current.get()
        rows = call.lazy_rows(src, index) if call is not None and call.layer is self else None
        return stock(self, src, index) if rows is None else rows

    return _index_select_safe


def function(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours(stock, ...)` in place of `stock(...)`, except for compilers and TorchScript."""
    untraced = torch.compiler.disable(lambda args, kwargs: ours(stock, *args, **kwargs))

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (
            stock(*args, **kwargs) if torch.compiler.is_compiling() or not active else untraced(args, kwargs)
        )

    def template(*args: Any, **kwargs: Any) -> Any:
        return choose(args, kwargs)

    # TorchScript compiles the stock source, but looks its names up in the globals of the function it was given.
    wrapper = types.FunctionType(template.__code__, stock.__globals__, closure=template.__closure__)
    return functools.update_wrapper(wrapper, stock)
