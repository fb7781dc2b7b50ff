"""What must hold for a call to leave the stock path. Each failed check says why."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch_geometric.nn import Linear
from torch_geometric.nn.aggr import (
    MaxAggregation,
    MeanAggregation,
    MinAggregation,
    MultiAggregation,
    SumAggregation,
)

from edgefuse.core import compat, internals
from edgefuse.core.decisions import Caller, Cause
from edgefuse.core.trees import tensors_in
from edgefuse.graph.devices import is_gpu
from edgefuse.pyg import checkpoints, replacements
from edgefuse.runtime import cpu, gpu
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

LAYER_METHODS = (
    "forward",
    "propagate",
    "message",
    "aggregate",
    "message_and_aggregate",
    "update",
    "edge_updater",
    "edge_update",
)

REDUCTIONS = {SumAggregation: "sum", MeanAggregation: "mean", MaxAggregation: "max", MinAggregation: "min"}


class Unsupported(Exception):
    """Run the stock code. Raised only before the call has had any effect that stock's would not.

    It takes the reason for the report, and then a `Cause` if the profiler can say how to remove it.
    """

    def __str__(self) -> str:
        return self.args[0] if self.args else ""

    @property
    def cause(self) -> Cause | None:
        return self.args[1] if len(self.args) > 1 else None


@compat.constant_when_compiled  # which the compiler runs as it is, and does not trace
def _has_stock(kind: type, method: str) -> bool:
    return replacements.is_stock_code(getattr(kind, method))


def is_stock_method(module: Any, method: str) -> bool:
    if method not in vars(module):
        return _has_stock(type(module), method)
    bound = vars(module)[method]
    return (
        executor_for().sees_values
        and replacements.is_stock_code(bound)
        and getattr(bound, "__self__", None) is module
    )


def has_hooks(module: Any) -> bool:
    """Having been compiled counts too."""
    state = vars(module)
    return any(state[name] for name in internals.MODULE_HOOKS) or module._compiled_call_impl is not None


def is_untouched(module: Any) -> bool:
    """Whether calling `module` does nothing but run the forward that its class came with."""
    return not has_hooks(module) and is_stock_method(module, "forward")


def is_plain_linear(module: Any) -> bool:
    """Whether `module` is only a product with its weight. A lazy one has a hook until its first call."""
    return (
        type(module) in (Linear, torch.nn.Linear)
        and is_untouched(module)
        and holds_plain_values(module.weight)
        and replacements.is_linear_stock(type(module))
    )


def check_untraced() -> None:
    if watcher := active_transform():
        raise Unsupported(watcher)


def check_kernels(caller: Caller, arguments: Any) -> None:
    reason = cpu.obstacle() or checkpoints.pinned(caller, caller.compile_failure)
    if reason and executor_for(*tensors_in(arguments)).may_run_stock:
        raise Unsupported(
            reason, Cause.COMPILE_FAILURE if caller.compile_failure or cpu.compile_error() else None
        )


def check_edges_unwatched(layer: Any) -> None:
    """Whoever looks at the messages gets real tensors."""
    if layer.explain and not is_stock_method(layer, "explain_message"):
        raise Unsupported("an explainer watches its messages through a replaced method", Cause.EXPLAINER)
    if any(vars(layer)[name] for name in internals.LAYER_HOOKS):
        raise Unsupported("it has message-passing hooks", Cause.HOOKS)


def check_layer(layer: Any) -> None:
    if layer.explain:
        raise Unsupported("an explainer is masking its edges", Cause.EXPLAINER)
    for method in LAYER_METHODS:
        if not is_stock_method(layer, method):
            raise Unsupported(f"its {method} method was replaced")
    if replaced := replacements.found_for(type(layer)):
        raise Unsupported(replaced)
    if not is_untouched(layer):
        raise Unsupported("it has hooks, or was compiled")
    _check_no_global_hooks()


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{name}") for name in internals.MODULE_HOOKS)


def _check_no_global_hooks() -> None:
    if has_global_hooks():
        raise Unsupported("hooks are registered for all modules")


def check_call(caller: Caller, arguments: Any) -> None:
    """What `layer_calls.py` asks before any fast path, for a module that does not come through it."""
    check_untraced()
    if reason := checkpoints.refusal() or replacements.foreign_mode():
        raise Unsupported(reason)
    check_kernels(caller, arguments)
    _check_no_global_hooks()


def is_dense(tensor: Any) -> bool:
    """Whether it is a plain tensor, or one that the executor takes as such: sharded, or lazy."""
    return isinstance(tensor, Tensor) and (holds_plain_values(tensor) or executor_for(tensor).accepts(tensor))


def check_tensor(tensor: Any, name: str) -> None:
    if not is_dense(tensor):
        kind = tensor.layout if type(tensor) is Tensor else type(tensor).__name__
        raise Unsupported(f"{name} is not a plain dense tensor ({kind})")
    if reason := device_refusal(tensor):
        raise Unsupported(f"{name} is on {tensor.device.type}: {reason}")


def device_refusal(tensor: Tensor) -> str | None:
    if tensor.is_cpu:
        return None
    if not is_gpu(tensor.device):
        return "there are kernels only for the CPU and CUDA"
    executor = executor_for(tensor)
    if not (executor.sees_values and executor.holds_all_rows):
        return "compiled and sharded layers have kernels only for the CPU"
    return gpu.refusal(tensor.device)


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def check_features(x: Any, node_dim: int = -2) -> None:
    check_tensor(x, "x")
    if x.dtype not in DTYPES:
        raise Unsupported(f"x is {x.dtype}")
    if x.dim() < 2 or node_dim not in (-2, x.dim() - 2):
        raise Unsupported(f"x has {x.dim()} dimensions, with nodes in dimension {node_dim}")


class FeatureInfo(NamedTuple):
    """All that the preparation of a layer's edges may know of its features."""

    shape: torch.Size  # of the sources' features
    targets: int | None  # how many have features
    dtype: torch.dtype
    device: torch.device
    holds_all_rows: bool
    is_finite: Callable[[], bool]  # which reads them all


def info_of(sources: Tensor, targets: Tensor | None, node_dim: int = -2) -> FeatureInfo:
    count = None if targets is None else targets.shape[node_dim]
    is_whole = executor_for(sources).holds_all_rows
    return FeatureInfo(
        sources.shape, count, sources.dtype, sources.device, is_whole, lambda: is_finite(sources)
    )


class Features(NamedTuple):
    sources: Tensor
    targets: Tensor | None
    info: FeatureInfo


def bipartite_features(layer: Any, x: Any) -> Features:
    """From a layer's `x`, which is one tensor for both ends of the edges, or a pair."""
    if isinstance(x, Tensor):
        x = (x, x)
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise Unsupported(f"x is {type(x).__name__}, not a tensor or a pair")
    check_features(x[0], layer.node_dim)
    if x[1] is not None and x[1] is not x[0]:
        check_features(x[1], layer.node_dim)
    return Features(x[0], x[1], info_of(x[0], x[1], layer.node_dim))


def reductions(layer: Any) -> list[str]:
    """The layer's aggregation: one reduction, or those that a MultiAggregation combines."""
    module = layer.aggr_module
    parts = list(module.aggrs) if type(module) is MultiAggregation else [module]
    if len(parts) > 1 and layer.decomposed_layers > 1:
        raise Unsupported("it combines its aggregations chunk by chunk")
    for part in parts:
        if type(part) not in REDUCTIONS:
            raise Unsupported(f"there is no kernel for {type(part).__name__}")
    if not all(map(is_untouched, {module, *parts})):
        raise Unsupported("its aggregation has hooks")
    return [REDUCTIONS[type(part)] for part in parts]


def only_reduction(layer: Any, allowed: tuple[str, ...] = ("sum", "mean", "max", "min")) -> str:
    names = reductions(layer)
    if len(names) > 1 or names[0] not in allowed:
        raise Unsupported(f"its fast path takes one aggregation, of {', '.join(allowed)}")
    return names[0]
