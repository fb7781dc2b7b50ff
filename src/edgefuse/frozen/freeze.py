"""`freeze()`: records a model, optimises its graph, and checks the plan against the model."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import decisions, internals
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy.tensor import Lazy, materialise
from edgefuse.frozen.capture.builder import FixedBuilder
from edgefuse.frozen.capture.recorder import Recorder
from edgefuse.frozen.dynamic.capture import capture
from edgefuse.frozen.dynamic.examples import Sample
from edgefuse.frozen.dynamic.inputs import is_data
from edgefuse.frozen.dynamic.plan import DynamicPlan
from edgefuse.frozen.plan import Plan
from edgefuse.frozen.results import flatten
from edgefuse.frozen.steps import PlanGraph
from edgefuse.graph.indices import as_array
from edgefuse.pyg.patch import patch
from edgefuse.runtime import torch_state
from edgefuse.tuning.controls import configure

_TOLERANCE = 1e-3  # of the result's largest value: far above rounding, and far below a missed op
_PROBE_TOLERANCE = 1e-2  # since a probe's rows repeat, and their differences are rounding
_KEEPS_STATE = (
    "the model may keep state between calls (cached=True does for some layers), or compute outside torch"
)
_KEEPS_STATE_OR_BRANCHES = "the model may branch on a number of rows, keep state, or compute outside torch"


@overload
def freeze(
    model: Callable[..., Any], x: Any, /, *args: Any, dynamic: Literal[False] = False, **kwargs: Any
) -> Plan: ...
@overload
def freeze(
    model: Callable[..., Any], /, *args: Any, dynamic: Literal[True], **kwargs: Any
) -> DynamicPlan: ...
def freeze(model: Callable[..., Any], /, *args: Any, dynamic: bool = False, **kwargs: Any) -> Any:
    """A `Plan` for which `plan(x)` is `model(x, *rest, **kwargs)`, for any `x` of the first argument's shape.

    The model is in eval mode, and `x` is float32 on the CPU with a row for each node, or a PyG `Data` that holds
    it. The weights, the graph and all other arguments are copied into the plan. The result may be tensors in
    tuples, lists and dictionaries. An op that a plan lacks, or code that looks at values which depend on `x`, is a
    ValueError that names the op and the module.

    With `dynamic=True` it is a `DynamicPlan`. Every tensor among the arguments is then an input, whose number of
    rows may differ from call to call.
    """
    internals.FREEZING.require()
    model = getattr(model, "_orig_mod", model)
    _check_model(model)
    return _dynamic_plan(model, args, kwargs) if dynamic else _fixed_plan(model, args, kwargs)


def _dynamic_plan(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> DynamicPlan:
    with _plain_modes():
        sample = Sample(model, args, kwargs)
        # First, so that a fault of the sample itself gives the model's own error.
        expected = sample.run(
            [each.clone() if is_data(each) else map_tensors(_copied, each) for each in sample.arguments]
        )
        plan = DynamicPlan(capture(model, sample))
        _compare(plan(*sample.arguments), expected, "the sample", _KEEPS_STATE_OR_BRANCHES)
        other = sample.changed(_with_other_features)
        _compare(plan(*other), sample.run(other), "other features", _KEEPS_STATE_OR_BRANCHES)
        for name, arguments in sample.probes():
            try:
                both = (plan(*arguments), sample.run(arguments))
            except Exception:  # it is no request that the two can serve
                continue
            _compare(*both, name, _KEEPS_STATE_OR_BRANCHES, _PROBE_TOLERANCE)
    return plan


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _with_other_features(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.dtype == torch.float32):
        return _copied(value)
    noise = torch.rand(
        value.shape, generator=torch.Generator("cpu").manual_seed(0), dtype=value.dtype, device="cpu"
    )
    return value.roll(1, 0).mul_(2).add_(noise, alpha=float(value.abs().mean()) or 1)


def _fixed_plan(model: Callable[..., Any], given: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    if not given:
        raise TypeError("freeze takes the model, and then its features x by position")
    x, *args = given
    features = x if isinstance(x, Tensor) else getattr(x, "x", x)
    is_in_data = features is not x
    features, args, kwargs = map_tensors(materialise, (features, args, kwargs), Lazy)
    _check_features(features)
    _check_apart(features, tensors_in((args, kwargs)))

    def run(values: Tensor) -> Any:
        given: Any = copy.copy(x) if is_in_data else values
        if given is not values:
            given.x = values
        return model(given, *args, **kwargs)

    with _plain_modes():
        sample = features.detach().clone(memory_format=torch.contiguous_format)
        plan = Plan(_fixed_graph(model, run, sample.clone()))
        for name, values in (("x", sample), ("other features", _with_other_features(sample))):
            _compare(plan(values), run(values), name)
    return plan


def _check_model(model: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, but is {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        for name in (name for name, module in model.named_modules() if module.training):
            raise ValueError(
                f"{f'{type(model).__name__}.{name}'.rstrip('.')} is in training mode; call model.eval() first"
            )


def _check_features(x: object) -> None:
    if not isinstance(x, Tensor) or not torch_state.holds_plain_values(x):
        raise TypeError(
            f"x must be a dense tensor of features, but is {x.layout if isinstance(x, Tensor) else type(x).__name__}"
        )
    if x.dtype != torch.float32 or not x.is_cpu:
        raise TypeError(
            f"a plan computes in float32 on the CPU, but x is {x.dtype} on {x.device}; convert it and the model"
        )
    if not x.dim() or not x.numel():
        raise ValueError(f"x must have a row for each node, but has shape {list(x.shape)}")
    if not bool(x.isfinite().all()):
        raise ValueError(
            "x holds a NaN or an infinity, so the plan could not be checked; freeze with finite features"
        )


def _check_apart(x: Tensor, others: list[Tensor]) -> None:
    for other in others:
        if torch_state.holds_plain_values(other) and _overlap(x, other):
            raise ValueError(
                "another argument is x or a view of it, and would keep these values in every run; freeze a "
                "function such as `lambda x: model(x, x, edge_index)`, or pass a clone if it is meant to stay"
            )


def _overlap(x: Tensor, other: Tensor) -> bool:
    comparable = other.is_cpu and other.dtype == x.dtype
    return comparable and np.shares_memory(as_array(x), as_array(other))


@contextmanager
def _plain_modes() -> Iterator[None]:
    with (
        patch(),
        configure(tune=False),
        decisions.unlogged(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def _fixed_graph(model: object, run: Callable[[Tensor], Any], x: Tensor) -> PlanGraph:
    build = FixedBuilder(tuple(x.shape), int(x.count_nonzero()) / x.numel() or 1.0)
    recorder = Recorder(model, build)
    recorder.storages.fill(x, build.input)
    return build.graph(*recorder.results_of(lambda: run(x)))


def _gap(ours: Tensor, theirs: Tensor, tolerance: float) -> float:
    """0 if it is within the tolerance. A dynamic plan keeps a dimension of one row, which `squeeze()` would drop."""
    ours = ours.squeeze()
    theirs = theirs.squeeze()
    if theirs.shape != ours.shape or not torch.equal(ours.isfinite(), finite := theirs.isfinite()):
        return math.inf
    if not ours.numel():
        return 0
    gap = float((ours - theirs).where(finite, 0).abs().max())
    return 0 if gap <= tolerance * float(theirs.where(finite, 0).abs().max()) + 1e-6 else gap


def _compare(
    ours: Any, theirs: Any, name: str, cause: str = _KEEPS_STATE, tolerance: float = _TOLERANCE
) -> None:
    tensors: tuple[list[Tensor], list[Tensor]] = ([], [])
    is_alike = flatten(ours, tensors[0]) == flatten(theirs, tensors[1])
    if gap := max(map(functools.partial(_gap, tolerance=tolerance), *tensors)) if is_alike else math.inf:
        raise ValueError(f"on {name}, the plan differs from the model by {gap:.3g}; {cause}")
