"""The hooks by which a gather from a real tensor, or its scatter, starts a lazy one. See `installation.py`.

None of them changes what `Tensor.__getitem__` or `torch.gather` is, since tensor subclasses, modes and compilers
know an op by that object.
"""

import contextlib
import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import decisions, internals
from edgefuse.core.errors import CompileError
from edgefuse.core.overrides import override
from edgefuse.frontend.lazy import deferral, demand, indexing, scatters, tables
from edgefuse.jit import builtin_calls, subscripts
from edgefuse.pyg import own_code, replacements, tensor_filters
from edgefuse.pyg.own_code import StockCall, innermost
from edgefuse.runtime import cpu, stages
from edgefuse.runtime.torch_state import holds_plain_values

_COMPILED_TENSOR: Any = Tensor.__base__
_PLAIN = (Tensor, torch.nn.Parameter)
_MIN_SCATTERED_COLUMNS = 64


def _may_start(x: object) -> bool:
    """Our own code gathers too, and needs real tensors. It runs in a layer's fast path, or behind a lazy tensor."""
    if type(x) not in _PLAIN or not (deferral.is_patched and internals.subclass_functions_are_on()):
        return False
    call = own_code.current()
    return call.is_lazy if call else decisions.current() is None


def _is_long(index: object, columns: int = 1) -> bool:
    """The first test, which spares small calls all the others."""
    return (
        type(index) is Tensor
        and index.is_cpu
        and not torch.jit.is_tracing()
        and type(count := index.numel()) is int
        and count >= columns * stages.MIN_ROWS
    )


@torch.compiler.disable
def _subscript(x: Tensor, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    is_long = type(innermost.get()) is not StockCall and any(
        _is_long(part) or (indexing.is_array_index(part) and not torch.jit.is_tracing()) for part in parts
    )
    rows = indexing.subscript(x, key) if is_long and _may_start(x) else None
    return _COMPILED_TENSOR.__getitem__(x, key) if rows is None else rows


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(
    stock: Callable[..., Any], lazily: Callable[..., Tensor | None], columns: int = 1
) -> Callable[..., Any]:
    """`lazily` is asked only about a call whose index would fill a stage's fewest rows with so many columns."""
    untraced = torch.compiler.disable(lazily)
    is_long = _is_long if columns == 1 else functools.partial(_is_long, columns=columns)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or type(innermost.get()) is StockCall:
            return stock(*args, **kwargs)
        if args and any(map(is_long, (*args[1:], *kwargs.values()))):
            with contextlib.suppress(TypeError):  # stock raises its own error for such arguments
                if _may_start(args[0]) and (rows := untraced(*args, **kwargs)) is not None:
                    return rows
        return stock(*args, **kwargs)

    replacements.gathers_over_stock.add(wrapper)
    return wrapper


@functools.cache
def _handler(name: str) -> Callable[..., Any]:
    """For the calls of `torch.NAME`."""
    stock = builtin_calls.unrouted(getattr(internals.compiled_functions, name))

    def call_torch(*args: Any, **kwargs: Any) -> Any:
        """A mode is put aside while it handles a call, so the call that it makes in turn would not notice it."""
        is_watched = internals.function_modes() and type(args[0] if args else None) in _PLAIN
        return own_code.run_stock(stock, *args, **kwargs) if is_watched else stock(*args, **kwargs)

    return torch.compiler.disable(_wrapper(call_torch, getattr(indexing, name)))


class _InstanceMethod:
    """Takes the place of a method for plain tensors. On the class, and on subclasses, it is still torch's."""

    def __init__(self, stock: Any, wrapper: Callable[..., Any], kinds: tuple[type, ...] = _PLAIN) -> None:
        self._stock = stock
        self._wrapper = wrapper
        self._kinds = kinds

    def __get__(self, tensor: Any, owner: type) -> Any:
        if type(tensor) in self._kinds:
            return MethodType(self._wrapper, tensor)
        return self._stock.__get__(tensor, owner)


def _releasing(kind: type, name: str) -> _InstanceMethod:
    """For a method that may grow a table whose memory a batch shares."""
    stock = getattr(kind, name)

    def resize(resized: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (kind is not Tensor or holds_plain_values(resized)):
            tables.release(resized.untyped_storage() if kind is Tensor else resized)
        return stock(resized, *args, **kwargs)

    return _InstanceMethod(stock, resize, _PLAIN if kind is Tensor else (kind,))


def _fusing(name: str, lazily: Callable[..., Tensor | None], columns: int = 1) -> _InstanceMethod:
    stock = getattr(_COMPILED_TENSOR, name)
    return _InstanceMethod(stock, _wrapper(stock, lazily, columns))


_METHODS: dict[tuple[type, str], _InstanceMethod] = {
    **{(Tensor, name): _fusing(name, getattr(indexing, name)) for name in indexing.GATHERS},
    **{
        (Tensor, name): _fusing(
            name, functools.partial(scatters.reduction_of_real, name), _MIN_SCATTERED_COLUMNS
        )
        for name in ("scatter_reduce", "scatter_reduce_")
    },
    **{
        place: _releasing(*place)
        for place in ((Tensor, "resize_"), (Tensor, "resize_as_"), (torch.UntypedStorage, "resize_"))
    },
}


def install(undo: ExitStack) -> None:
    if internals.STAGES.obstacle or cpu.compile_error():
        return
    is_long = tensor_filters.at_least(stages.MIN_ROWS)
    or_array = is_long._replace(always=np.ndarray)
    with contextlib.suppress(CompileError):
        for kind in _PLAIN:
            undo.callback(subscripts.route(kind, _COMPILED_TENSOR, _subscript, or_array))
        for name in ("embedding", *indexing.GATHERS):
            function = getattr(internals.compiled_functions, name)
            undo.callback(builtin_calls.route(function, _handler(name), is_long, first=1))
    for (owner, name), method in _METHODS.items():
        if name not in vars(owner):  # or the program has replaced it
            override(undo, owner, name, method)
    undo.callback(tables.release_all)
    undo.callback(demand.forget_all)
    deferral.is_patched = True
    undo.callback(setattr, deferral, "is_patched", False)
