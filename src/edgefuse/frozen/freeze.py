"""`freeze()`: records a model, optimises its graph, and checks the plan against the model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import decisions, internals, watch
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy.tensor import Lazy, materialise
from edgefuse.frontend.views import NoRule
from edgefuse.frozen.capture.recorder import Recorder
from edgefuse.frozen.plan import Plan
from edgefuse.frozen.steps import PlanGraph
from edgefuse.graph.indices import as_array
from edgefuse.pyg.patch import patch
from edgefuse.runtime import torch_state
from edgefuse.tuning.controls import configure

_TOLERANCE = 1e-3  # of the result's largest value: far above rounding, and far below a missed op


def freeze(model: Callable[..., Tensor], x: Any, /, *args: Any, **kwargs: Any) -> Plan:
    """A plan for which `plan(x)` is `model(x, *args, **kwargs)`, for any `x` of this shape.

    The model is in eval mode, and `x` is float32 on the CPU with a row for each node, or a PyG `Data` that holds
    it. The weights, the graph and all other arguments are copied into the plan. An op that a plan lacks, or code
    that looks at values which depend on `x`, is a ValueError that names the op and the module.
    """
    internals.FREEZING.require()
    model = getattr(model, "_orig_mod", model)
    features = x if isinstance(x, Tensor) else getattr(x, "x", x)
    is_in_data = features is not x
    features, args, kwargs = map_tensors(materialise, (features, args, kwargs), Lazy)
    _check_arguments(model, features)
    _check_apart(features, tensors_in((args, kwargs)))

    def run(values: Tensor) -> Any:
        given: Any = copy.copy(x) if is_in_data else values
        if given is not values:
            given.x = values
        return model(given, *args, **kwargs)

    with _plain_modes():
        sample = features.detach().clone(memory_format=torch.contiguous_format)
        plan = Plan(_capture(model, run, sample.clone()))
        generator = torch.Generator(device="cpu").manual_seed(0)
        noise = torch.rand(sample.shape, generator=generator, dtype=torch.float32, device="cpu")
        other = sample.roll(1, 0).mul_(2).add_(noise, alpha=float(sample.abs().mean()) or 1)
        for name, values in (("x", sample), ("other features", other)):
            _compare(plan(values), run(values), name)
    return plan


def _check_arguments(model: object, x: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, but is {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        for name in (name for name, module in model.named_modules() if module.training):
            raise ValueError(
                f"{f'{type(model).__name__}.{name}'.rstrip('.')} is in training mode; call model.eval() first"
            )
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


def _capture(model: object, run: Callable[[Tensor], Any], x: Tensor) -> PlanGraph:
    recorder = Recorder(model, x, int(x.count_nonzero()) / x.numel() or 1.0)
    token = watch.recorder.set(recorder)
    try:
        with recorder.escapes, recorder:
            out = run(x)
    finally:
        watch.recorder.reset(token)
    if recorder.refused is not None:
        raise recorder.refused
    with recorder.recording("the result"):
        if not isinstance(out, Tensor) or out.dtype != torch.float32:
            kind = getattr(out, "dtype", type(out).__name__)
            raise NoRule(f"it must be one float32 tensor, but is {kind}; freeze a function that returns one")
        if not recorder.is_from_input(out):
            raise NoRule("it does not depend on x; a layer with cached=True may have kept its features")
        recorder.build.origin = recorder.build.origin._replace(op="copy")
        return recorder.build.graph(recorder.storages.read(out), tuple(out.shape))


def _compare(ours: Tensor, theirs: Any, name: str) -> None:
    if isinstance(theirs, Tensor) and theirs.shape == ours.shape:
        finite = theirs.isfinite()
        gap = float((ours - theirs).where(finite, 0).abs().max())
        if (
            torch.equal(ours.isfinite(), finite)
            and gap <= _TOLERANCE * float(theirs.where(finite, 0).abs().max()) + 1e-6
        ):
            return
    else:
        gap = float("inf")
    raise ValueError(
        f"on {name}, the plan differs from the model by {gap:.3g}; the model may keep state between calls "
        "(cached=True does for some layers), or compute outside torch"
    )
