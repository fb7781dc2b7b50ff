"""`rematerialise()`: recompute named layers in backward, in place of keeping what they saved."""

import difflib
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from edgefuse.core import internals
from edgefuse.core.trees import tensors_in
from edgefuse.runtime.torch_state import holds_plain_values

M = TypeVar("M", bound=nn.Module)
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_MAX_COPIED_ELEMENTS = 1 << 20  # a larger buffer is data, such as a graph
_SAMPLED_ELEMENTS = 4099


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
        replay = _Replay(layer)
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


def _generators(layer: nn.Module) -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """The getter and setter of each generator's state. Torch's checkpoint restores its global ones itself."""
    yield from ((random.getstate, random.setstate), (np.random.get_state, np.random.set_state))
    for module in layer.modules():
        for each in vars(module).values():
            if isinstance(each, torch.Generator):
                yield each.get_state, each.set_state


class _Replay:
    """A snapshot taken before the first run. Inside its `with` block, the layer is as that run found it.

    Otherwise BatchNorm would count each batch twice, and `functional_call` would have put other weights back.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._name = type(layer).__name__
        self._entries: list[tuple[Any, str, Any]] = []  # a dict, a key in it, and the value
        self._buffers: list[tuple[Any, str, Tensor, int]] = []  # with the version at which it may be shared
        for module in layer.modules():
            self._entries += [(module._parameters, *item) for item in module._parameters.items()]
            self._entries.append((vars(module), "training", module.training))
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.numel() <= _MAX_COPIED_ELEMENTS:
                    self._buffers.append((module._buffers, name, buffer.clone(), -1))
                elif buffer is not None and not buffer.is_inference():
                    self._buffers.append((module._buffers, name, buffer, buffer._version))
        self._states = [(get, put, get()) for get, put in _generators(layer)]
        self._samples: list[Tensor] | None = None

    def __enter__(self) -> None:
        self._undo = ExitStack()
        buffers = [
            (table, name, buffer if buffer._version == version else buffer.clone())
            for table, name, buffer, version in self._buffers
        ]
        for table, name, value in (*self._entries, *buffers):
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = value
        for get, put, state in self._states:
            self._undo.callback(put, get())
            put(state)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def checked(self, result: Any) -> Any:
        """Keeps a sample of the first result, and compares later ones with it."""
        outputs = (x for x in tensors_in(result) if x.requires_grad)
        flat = (x.detach().reshape(-1) for x in outputs if holds_plain_values(x) and x.numel())
        samples = [x[:: len(x) // _SAMPLED_ELEMENTS | 1].clone() for x in flat]
        if self._samples is None:
            self._samples = samples
        elif len(samples) != len(self._samples) or not all(map(_agree, samples, self._samples)):
            raise RuntimeError(
                f"a rematerialised {self._name} gave another result on its second run, so its gradients would be "
                "wrong; it keeps state or a random generator that we cannot restore, so do not rematerialise it"
            )
        return result


def _agree(second: Tensor, first: Tensor) -> bool:
    """A device's atomic sums round differently each time."""
    margin = 64 * torch.finfo(first.dtype).eps * float(first.abs().nan_to_num(0, 0).max())
    return first.shape == second.shape and torch.allclose(first, second, 0, margin, equal_nan=True)
