"""Each layer's entry in the decision log. It is kept beside the layer, so copies hold nothing of ours."""

import weakref
from typing import Any

import torch

from edgefuse.core.call_sites import running_modules
from edgefuse.core.decisions import Caller
from edgefuse.frontend.lazy.demand import Demand, demand_on

_callers: dict[int, Caller] = {}  # by identity, since a layer may define its own equality


def caller_for(layer: Any) -> Caller:
    caller = _callers.get(id(layer))
    if caller is None:
        channels = [getattr(layer, name, None) for name in ("in_channels", "out_channels")]
        kind = type(layer).__name__ + ("" if None in channels else f"({channels[0]}, {channels[1]})")
        caller = _callers[id(layer)] = Caller(_path_to(layer) or kind, kind)
        weakref.finalize(layer, _callers.pop, id(layer), None)
    return caller


def demand_of(layer: Any) -> Demand:
    """What the program has read of the layer's results, in the present mode."""
    return demand_on(caller_for(layer), (layer.training, torch.is_grad_enabled()))


def _path_to(layer: Any) -> str | None:
    """Such as "Net.conv1": the layer's name in the outermost running module that holds it."""
    for model in reversed(running_modules()):
        for name, module in model.named_modules():
            if module is layer and name:
                return f"{type(vars(model).get('_rematerialised', model)).__name__}.{name}"
    return None
