"""`rematerialise()`: recompute named layers in backward, in place of keeping what they saved."""

import difflib
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from edgefuse.core import internals
from edgefuse.profiler.replay import Replay

M = TypeVar("M", bound=nn.Module)
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class Rematerialised(nn.Module):
    """Wraps a layer and shares its dicts of parameters and children, so every parameter keeps its name.

    The layer itself is untouched, since a hook or a replaced method would cost it its fast path.
    """

    def __init__(self, layer: nn.Module) -> None:
        vars(self).update(vars(nn.Module()))
        vars(self).update(
            {name: vars(layer)[name] for name in _SHARED}, _rematerialised=layer, training=layer.training
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._rematerialised
        if not torch.is_grad_enabled():
            return layer(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(lambda *given: layer(*given, **kwargs), *args, use_reentrant=False)
        if any(map(nn.parameter.is_lazy, (*layer.parameters(), *layer.buffers()))):
            return layer(*args, **kwargs)  # making its weights draws numbers, which a second run would not
        replay = Replay(layer)
        with set_checkpoint_early_stop(False):
            return checkpoint(
                lambda *given: replay.checked(layer(*given, **kwargs)),
                *args,
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), replay),
            )

    def __getattr__(self, name: str) -> Any:
        if "_rematerialised" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_rematerialised"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        if name == "training" or name not in vars(self):
            setattr(vars(self)["_rematerialised"], name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._rematerialised[index]

    def __len__(self) -> int:
        return len(self._rematerialised)

    def __bool__(self) -> bool:
        return bool(self._rematerialised)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._rematerialised.named_modules(*args, **kwargs)

    def apply(self, fn: Any) -> Any:
        self._rematerialised.apply(fn)
        return self

    def train(self, mode: bool = True) -> Any:
        self.training = self._rematerialised.train(mode).training
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._rematerialised._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._rematerialised.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rematerialised._load_from_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Rematerialised({self._rematerialised!r})"


def rematerialise(model: M, *names: str) -> M:
    """Make the named layers of `model` keep only their inputs, and run again in backward. Returns `model`.

    Names are those of `model.named_modules()`. Results, random draws, running statistics and the keys of
    `state_dict()` stay as they were.
    """
    internals.REMATERIALISING.require()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    layers = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if name}
    if not names:
        raise ValueError(f"name the layers to rematerialise, such as {next(iter(layers), 'conv1')!r}")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"each layer's name is an argument of its own, but one is {name!r}")
        if name not in layers:
            near = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, layers, 1))
            raise ValueError(f"{type(model).__name__} has no layer {name!r}{near}")
        if type(layers[name]).forward is nn.Module.forward:
            raise ValueError(
                f"{name!r} is a {type(layers[name]).__name__}, which is never called; name its members"
            )
    for name in dict.fromkeys(names):
        parent, _, own = name.rpartition(".")
        table = model.get_submodule(parent)._modules
        if not isinstance(table[own], Rematerialised):
            table[own] = Rematerialised(layers[name])
    return model
