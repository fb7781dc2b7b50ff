"""A layer's Linear modules: run as one product where nobody could tell, and before or after its aggregation.

The order changes rounding, so it follows a fixed rule on shapes and never a timer or the grad mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.ir.break_even import MULTIPLY_ADDS_AN_EDGE_FEATURE
from edgefuse.ops.aggregate import Adjacency
from edgefuse.pyg.preconditions import is_autocast, is_plain_linear
from edgefuse.runtime import pooled
from edgefuse.runtime.executors import executor_for, is_finite, is_positive
from edgefuse.runtime.matmul import is_bfloat16_autocast


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`."""
    return executor_for(x).project([x], [([weight], bias)])[0]


def is_autocast_of_float32(*parameters: Tensor) -> bool:
    """Whether these float32 parameters are under the CPU's bfloat16 autocast.

    A product may then stay in float32, which has the same range and more digits, where that is the faster.
    """
    are_float32 = all(each.is_cpu and each.dtype == torch.float32 for each in parameters)
    return not executor_for().records_ops and are_float32 and is_bfloat16_autocast()


def exact_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, but in float32 where `is_autocast_of_float32`. Backward may then need x itself, and not a cast."""
    if not is_autocast_of_float32(weight):
        return linear(x, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return linear(pooled.cast(x, torch.float32), weight.clone(), bias)  # stock lets the weight change


def each_of(x: Tensor, *modules: Any) -> list[Tensor]:
    """[module(x) for module in modules]"""
    if not all(is_plain_linear(module) for module in modules):
        return [module(x) for module in modules]
    return list(executor_for(x).project([x], [([module.weight], module.bias) for module in modules]))


def applied(module: Any, x: Tensor) -> Tensor:
    return each_of(x, module)[0]


def both_ends(x: Tensor, of_x: list[Any], y: Tensor, of_y: list[Any]) -> list[Tensor]:
    return each_of(x, *of_x, *of_y) if x is y else each_of(x, *of_x) + each_of(y, *of_y)


def summed(first: Any, x: Tensor, second: Any, y: Tensor) -> Tensor:
    """first(x) + second(y)"""
    if is_plain_linear(first) and is_plain_linear(second) and second.bias is None:
        return executor_for(x, y).project([x, y], [([first.weight, second.weight], first.bias)])[0]
    return first(x) + second(y)


def _commutes(adjacency: Adjacency, x: Tensor, projection: Any, reductions: list[str]) -> bool:
    """Whether both orders are equally accurate. Half precision rounds and overflows between the two steps."""
    return (
        reductions in (["sum"], ["mean"])
        and is_plain_linear(projection)
        and x.dtype in (torch.float32, torch.float64)
        and x.dtype == projection.weight.dtype == adjacency.result_dtype(x.dtype)
    )


def is_cheaper_first(weight: Tensor, sources: int, targets: int, edges: int) -> bool:
    """Whether to project first. A tie aggregates first: on input features that needs no sparse backward."""
    outputs, inputs = weight.shape
    if sources == targets:
        return outputs < inputs
    sparse = (edges + targets) * MULTIPLY_ADDS_AN_EDGE_FEATURE
    return (sparse + sources * inputs) * outputs < (sparse + targets * outputs) * inputs


def _is_cheaper_first(adjacency: Adjacency, projection: Any) -> bool:
    graph = adjacency.topology
    return is_cheaper_first(projection.weight, graph.num_sources, graph.num_targets, graph.num_edges)


def values_commute(adjacency: Adjacency, *tensors: Tensor) -> bool:
    """The two orders spread a NaN or an infinity differently, so only finite values may change order."""
    if not executor_for().sees_values:
        return adjacency.positive
    weights = is_positive(adjacency.weight) if isinstance(adjacency.weight, Tensor) else adjacency.positive
    if tensors and not tensors[0].is_cpu:  # one wait for them all
        tensors = (torch.stack([tensor.detach().sum() for tensor in tensors]),)
    return weights and all(map(is_finite, tensors))


def may_project_late(adjacency: Adjacency, x: Tensor, projection: Any, reductions: list[str]) -> bool:
    """For a layer that projects first in stock: whether to aggregate first instead."""
    if not _commutes(adjacency, x, projection, reductions) or projection.bias is not None:
        return False
    outputs, inputs = projection.weight.shape
    # Under autocast the late product stays in float32, which is stock's type only if the edges' weights have it.
    if is_autocast(x) and not (adjacency.dtype == x.dtype and is_autocast_of_float32(projection.weight)):
        return False
    # At equal widths a GPU would have to wait for the check of values, and autocast gathers half the bytes.
    wins_ties = x.is_cpu and not is_autocast(x)
    gains = not _is_cheaper_first(adjacency, projection) and (wins_ties or outputs > inputs)
    return gains and values_commute(adjacency, x, projection.weight)


def project_early(
    adjacency: Adjacency,
    x: Tensor,
    projection: Any,
    reductions: list[str],
    x_is_saved: bool,
    root: Any = None,
) -> Sequence[Tensor] | None:
    """`x` times the projection's weight, for a layer that projects last in stock; None to keep stock's order.

    With a `root`, a second result is `x` times its weight, plus the projection's bias.

    Stock holds on to a gathered copy, and its caller may change x in place. Unless `x_is_saved`
    by stock for another reason, backward gets a copy here too.
    """
    if not (
        _commutes(adjacency, x, projection, reductions)
        and _is_cheaper_first(adjacency, projection)
        and x.numel()
        and not is_autocast(x)
    ):
        return None
    # A NaN in a row that no edge reads would reach the weight's gradient. With a root, stock's gradients get it too.
    if root is None and not executor_for().sees_values:
        return None
    if not x_is_saved and projection.weight.requires_grad and torch.is_grad_enabled():
        x = x.clone() if executor_for().records_ops else pooled.clone(x)
    own = [] if root is None else [([root.weight], projection.bias)]
    projected = executor_for(x).project([x], [([projection.weight], None), *own])
    return projected if values_commute(adjacency, projected[0]) else None
