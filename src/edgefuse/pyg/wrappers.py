"""What `patch()` puts in place: each tries our path, and otherwise runs stock and logs why."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from edgefuse.core import decisions
from edgefuse.ops.aggregate import REDUCTIONS, aggregate
from edgefuse.pyg import edges, guards
from edgefuse.pyg.callers import caller_for, caller_named
from edgefuse.pyg.guards import Unsupported
from edgefuse.pyg.layers import FAST_PATHS
from edgefuse.pyg.recognition import adjacency_of

active = False  # set by `patch`; a wrapper that someone kept after `unpatch` runs stock


@dataclass
class _StockCall:
    """A layer that runs its own code, whose sparse products may still be ours."""

    reason: str
    products: int = 0


_stock_call: ContextVar[_StockCall | None] = ContextVar("edgefuse stock call", default=None)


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
    caller = caller_for(layer)
    with decisions.calling(caller):
        try:
            out, method = _fast_path(layer, args, kwargs)
        except Unsupported as refusal:
            call = _StockCall(str(refusal))
        else:
            caller.ran(method)
            return out
        token = _stock_call.set(call)
        try:
            return stock(layer, *args, **kwargs)
        finally:
            _stock_call.reset(token)
            if call.products:
                caller.ran("its own code, with its sparse products on our kernels")
            else:
                caller.fell_back(call.reason)


def _fast_path(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, str]:
    path = FAST_PATHS.get(type(layer))
    if path is None:
        base = next((kind for kind in FAST_PATHS if isinstance(layer, kind)), None)
        raise Unsupported(
            f"it is a subclass of {base.__name__}" if base else "this kind of layer has no fast path"
        )
    guards.check_untraced()
    guards.check_layer(layer)
    try:
        return path(layer, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise Unsupported("the arguments do not fit its forward") from None


def sparse_product(stock: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """Wraps PyG's `spmm` or torch-sparse's, which have one signature."""

    @functools.wraps(stock)
    def spmm(src: Any, other: Tensor, reduce: str = "sum") -> Tensor:
        if not torch.compiler.is_compiling() and active:
            out = _multiply(name, src, other, "sum" if reduce == "add" else reduce)
            if out is not None:
                return out
        return stock(src, other, reduce)

    spmm.__prepare_scriptable__ = lambda: stock  # type: ignore[attr-defined]
    return spmm


@torch.compiler.disable
def _multiply(name: str, matrix: Any, x: Any, reduce: str) -> Tensor | None:
    call = _stock_call.get()
    caller = decisions.current() if call else caller_named(name)
    assert caller is not None
    try:
        guards.check_untraced()
        guards.check_features(x)
        if reduce not in REDUCTIONS or not (edges.is_sparse(matrix) or type(matrix) is EdgeIndex):
            raise Unsupported(f"a {reduce} over a {type(matrix).__name__}")
        describe = edges.for_sorted_product if type(matrix) is EdgeIndex else edges.for_product
        adjacency = adjacency_of(describe(matrix, x, reduce), x)
    except Unsupported as refusal:
        if call:
            call.reason = str(refusal)
        else:
            caller.fell_back(str(refusal))
        return None
    with decisions.calling(caller):
        out = aggregate(adjacency, x, reduce)
    if call:
        call.products += 1
    else:
        caller.ran("called directly")
    return out
