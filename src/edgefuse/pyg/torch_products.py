"""Sends torch's products of a sparse matrix to our kernels, as hand-written GCNs call them. See `installation.py`.

The functions stay the objects that they are, for the reason that `jit/builtin_calls.py` gives. A product of
dense tensors runs no Python here.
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
from edgefuse.pyg import break_even, bypass, graph_functions, own_code, tensor_filters
from edgefuse.runtime import cpu
from edgefuse.runtime.torch_state import saved_tensor_hooks

# These give a sparse matrix a dense gradient, at its zeros too. That of `torch.sparse.mm` has the matrix's pattern.
_GENERAL = (torch.spmm, torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)
_FUNCTIONS = (torch.sparse.mm, *_GENERAL)


def install(undo: ExitStack) -> None:
    if cpu.compile_error():
        return
    not_dense = tensor_filters.not_dense()
    with contextlib.suppress(CompileError):
        for function in _FUNCTIONS:
            undo.callback(builtin_calls.route(function, _handler(function), not_dense))


@functools.cache
def _handler(function: Callable[..., Any]) -> Callable[..., Any]:
    stock = builtin_calls.unrouted(function)
    is_general = function in _GENERAL
    name = "sparse @ dense" if is_general else "torch.sparse.mm"

    @torch.compiler.disable
    def product(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and _may_gain(is_general, *args):
            try:
                return graph_functions.sparse_product(name, lambda matrix, x, _: stock(matrix, x), *args)
            except GraphError:
                if args[0].layout != torch.sparse_coo:  # torch checks only those, and may crash on others
                    raise
        return stock(*args, **kwargs)

    return product


def _may_gain(is_general: bool, matrix: Any, x: Any) -> bool:
    if type(matrix) is not Tensor or not break_even.is_sparse_matrix(matrix):
        return False
    if not (type(x) in (Tensor, torch.nn.Parameter) or is_deferred(x)) or x.layout is not torch.strided:
        return False
    if not (matrix.is_cpu and x.dim() == 2 and x.dtype in (torch.float32, torch.float64)):
        return False
    if matrix.requires_grad and (is_general or matrix.layout == torch.sparse_csc):
        return False
    has_backward = (x.requires_grad or matrix.requires_grad) and torch.is_grad_enabled()
    # With CSR, only torch's backward is slow enough to repay preparing a matrix that is used once.
    if matrix.layout == torch.sparse_csr and not has_backward:
        return False
    if torch.jit.is_tracing() or break_even.is_tiny_product(matrix, x, parts=1 if has_backward else 2):
        return False
    return not (own_code.is_stock() or bypass.obstacle()) and saved_tensor_hooks() is None
