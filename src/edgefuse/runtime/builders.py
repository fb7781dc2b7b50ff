"""Graph builders: functions of literals that return a graph of the IR. The ops and the fast paths define them.

A builder's inputs have no widths or types. It runs once, and its graph is typed and cut into kernels once for each
combination of widths and types that it meets.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVarTuple

import torch
from torch import Tensor

from edgefuse.ir.expressions import Expr, Input, inputs_of, rewrite, walk
from edgefuse.passes.fusion import fuse

Literals = TypeVarTuple("Literals")

_BUILDERS: dict[str, Callable[..., Expr]] = {}


class GraphCall(NamedTuple):
    """A builder and its arguments. `torch.compile` can trace and cache this, but not the graph itself."""

    builder: str
    arguments: tuple[Any, ...]


class _InputType(NamedTuple):
    width: int
    dtype: torch.dtype
    is_differentiated: bool


def graph_builder(build: Callable[[*Literals], Expr]) -> Callable[[*Literals], GraphCall]:
    """Calling the decorated function gives what `executors.run` takes."""
    name = f"{build.__module__}.{build.__name__}"
    _BUILDERS[name] = build

    def call(*arguments: *Literals) -> GraphCall:
        return GraphCall(name, arguments)

    return call


def steps_for(call: GraphCall, tensors: Mapping[str, Tensor]) -> tuple[Expr, ...]:
    """The graph's kernels and matrix products for these tensors, in order. The last one gives the result."""
    has_autograd = torch.is_grad_enabled()
    types = []
    for each in _inputs(call):
        tensor = tensors[each.name]
        width = operator.index(tensor.shape[-1]) if each.wide else 1
        types.append(_InputType(width, tensor.dtype, has_autograd and tensor.requires_grad))
    return _steps(call, tuple(types))


@functools.cache
def graph_of(call: GraphCall) -> Expr:
    return _BUILDERS[call.builder](*call.arguments)


@functools.cache
def _inputs(call: GraphCall) -> list[Input]:
    return inputs_of(graph_of(call))


@functools.cache
def _steps(call: GraphCall, types: tuple[_InputType, ...]) -> tuple[Expr, ...]:
    typed: dict[Expr, Expr] = {}
    differentiated = set()
    for each, kind in zip(_inputs(call), types, strict=True):
        typed[each] = replace(each, width=kind.width, dtype=str(kind.dtype).removeprefix("torch."))
        if kind.is_differentiated:
            differentiated.add(typed[each])
    fused = fuse(rewrite(graph_of(call), typed.get), differentiated)
    return tuple(expr for expr in walk(fused) if not isinstance(expr, Input))
