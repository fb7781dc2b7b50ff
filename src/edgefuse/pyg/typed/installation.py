"""Puts a wrapper on the `__call__` of each typed module, where TorchScript does not look."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx import GraphModule
from torch_geometric.nn import HeteroConv, HeteroDictLinear, HeteroLinear

from edgefuse.core import overrides
from edgefuse.pyg import layer_calls, replacements
from edgefuse.pyg.typed import hetero_conv, linears, to_hetero

# Takes a module and the arguments of its call. It returns the result, or NotImplemented to run stock.
Attempt = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_ATTEMPTS: dict[type, Attempt] = {
    HeteroLinear: linears.attempt_by_row,
    HeteroDictLinear: linears.attempt_by_key,
    HeteroConv: hetero_conv.attempt,
    GraphModule: to_hetero.attempt,
}


def install(undo: ExitStack) -> None:
    for kind in _ATTEMPTS:
        wrapper = _wrapper(kind)
        if vars(kind).get("__call__", wrapper) is wrapper:  # anyone else's is left to do what it does
            overrides.override(undo, kind, "__call__", wrapper)


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(kind: Any) -> Callable[..., Any]:
    attempt = torch.compiler.disable(_ATTEMPTS[kind])

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # While torch.fx traces, it has replaced the call of all modules.
        is_eager = layer_calls.active and not torch.compiler.is_compiling()
        if is_eager and replacements.is_stock_code(torch.nn.Module.__call__):
            result = attempt(self, args, kwargs)
            if result is not NotImplemented:
                return result
        return super(kind, self).__call__(*args, **kwargs)

    replacements.calls_over_stock.add(__call__)
    return __call__
