"""`rematerialise()`: recompute named layers in backward, in place of keeping what they saved."""

import difflib
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

M = TypeVar("M", bound=nn.Module)
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_LARGEST_COPY = 1 << 20  # elements; a larger buffer is data, such as a graph


class Rematerialised(nn.Module):
    """Stands in for a layer and shares its tables, so every parameter keeps its name.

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
        options: dict[str, Any] = {}
        if next(layer.buffers(), None) is not None and not torch.compiler.is_compiling():
            options["context_fn"] = lambda: (nullcontext(), _Buffers(layer))
        return checkpoint(lambda *given: layer(*given, **kwargs), *args, use_reentrant=False, **options)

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


class _Buffers:
    """The second run works on the buffers as the first found them, or BatchNorm would count each batch twice."""

    def __init__(self, layer: nn.Module) -> None:
        self._before = [
            (module._buffers, name, buffer.clone())
            for module in layer.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_COPY
        ]

    def __enter__(self) -> None:
        self._real: list[Tensor | None] = [table[name] for table, name, _ in self._before]
        for table, name, copy in self._before:
            table[name] = copy.clone()

    def __exit__(self, *exception: object) -> None:
        for (table, name, _), real in zip(self._before, self._real, strict=True):
            table[name] = real


def rematerialise(model: M, *names: str) -> M:
    """Make the named layers of `model` keep only their inputs, and run again in backward. Returns `model`.

    Names are those of `model.named_modules()`. Results, random draws, running statistics and the keys of
    `state_dict()` stay as they were.
    """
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
        if not isinstance(layers[name], Rematerialised):
            model.get_submodule(parent)._modules[own] = Rematerialised(layers[name])
    return model
