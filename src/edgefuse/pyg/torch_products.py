"""Sends `torch.sparse.mm` and `torch.spmm` to our kernels, as hand-written GCNs call them. See `installation.py`.

The functions stay the objects that they are, for the reason that `jit/builtin_calls.py` gives.
"""

import contextlib
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.core.errors import CompileError, GraphError
from edgefuse.frontend.lazy.tensor import is_deferred
from edgefuse.jit import builtin_calls
from edgefuse.pyg import break_even, bypass, graph_functions, own_code
from edgefuse.runtime import cpu
from edgefuse.runtime.torch_state import saved_tensor_hooks

_FUNCTIONS = {"torch.sparse.mm": torch.sparse.mm, "torch.spmm": torch.spmm}


def install(undo: ExitStack) -> None:
    if cpu.compile_error():
        return
    with contextlib.suppress(CompileError):
        for name, function in _FUNCTIONS.items():
            undo.callback(builtin_calls.route(function, _handler(name)))


@functools.cache
def _handler(name: str) -> Callable[..., Any]:
    stock = _FUNCTIONS[name].__call__

    @torch.compiler.disable
    def product(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and _may_gain(*args):
            try:
                return graph_functions.sparse_product(name, lambda matrix, x, _: stock(matrix, x), *args)
            except GraphError:
                if args[0].layout != torch.sparse_coo:  # torch checks only those, and may crash on others
                    raise
        return stock(*args, **kwargs)

    return product


def _may_gain(matrix: Any, x: Any) -> bool:
    """A matrix that needs a gradient is left to torch, whose own has a layout and a pattern to match."""
    if type(matrix) is not Tensor or matrix.layout not in (torch.sparse_coo, torch.sparse_csr):
        return False
    if not (type(x) in (Tensor, torch.nn.Parameter) or is_deferred(x)) or x.layout is not torch.strided:
        return False
    if not (matrix.is_cpu and x.dtype in (torch.float32, torch.float64)) or matrix.requires_grad:
        return False
    # With CSR, only torch's backward is slow enough to repay preparing a matrix that is used once.
    if matrix.layout == torch.sparse_csr and not (x.requires_grad and torch.is_grad_enabled()):
        return False
    if torch.jit.is_tracing() or break_even.is_tiny_product(matrix, x):
        return False
    return not (own_code.is_stock() or bypass.obstacle()) and saved_tensor_hooks() is None
