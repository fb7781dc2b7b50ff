"""Puts a wrapper on the `__call__` of each typed module, where TorchScript does not look."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch_geometric.nn import HeteroConv, HeteroDictLinear, HeteroLinear

from edgefuse.core import overrides
from edgefuse.pyg import checkpoints, layer_calls, replacements
from edgefuse.pyg.typed import hetero_conv, linears, sizes, to_hetero


class _Hook(NamedTuple):
    """Both take a module, and the positional and the named arguments of its call."""

    pays: Callable[..., bool]
    attempt: Callable[..., Any]  # gives the result, or NotImplemented to run stock


_HOOKS: dict[type, _Hook] = {
    HeteroLinear: _Hook(sizes.by_row_pays, linears.attempt_by_row),
    HeteroDictLinear: _Hook(sizes.by_key_pays, linears.attempt_by_key),
    HeteroConv: _Hook(hetero_conv.pays, hetero_conv.attempt),
    GraphModule: _Hook(to_hetero.pays, to_hetero.attempt),
}


def install(undo: ExitStack) -> None:
    for kind in _HOOKS:
        wrapper = _wrapper(kind)
        if vars(kind).get("__call__", wrapper) is wrapper:  # anyone else's is left to do what it does
            overrides.override(undo, kind, "__call__", wrapper)


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(kind: Any) -> Callable[..., Any]:
    pays = _HOOKS[kind].pays
    attempt = torch.compiler.disable(_HOOKS[kind].attempt)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_eager = layer_calls.active and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        # While torch.fx traces, it has replaced the call of all modules.
        if is_eager and pays(self, args, kwargs) and replacements.is_stock_code(torch.nn.Module.__call__):
            result = NotImplemented if checkpoints.first_ran_lazy(self) else attempt(self, args, kwargs)
            if result is not NotImplemented:
                return result
        return super(kind, self).__call__(*args, **kwargs)

    replacements.calls_over_stock.add(__call__)
    return __call__
