"""Lets a rematerialised layer repeat its first run exactly, and checks that it did."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgefuse.core.trees import tensors_in
from edgefuse.runtime.torch_state import holds_plain_values

_MAX_COPIED_ELEMENTS = 1 << 20  # a larger buffer is data, such as a graph
_SAMPLED_ELEMENTS = 4099
_Setter = Callable[[Any], object]


def _generators(layer: nn.Module) -> Iterator[tuple[Callable[[], Any], _Setter]]:
    """The getter and setter of each generator's state. Torch's checkpoint restores its global ones itself."""
    yield from ((random.getstate, random.setstate), (np.random.get_state, np.random.set_state))
    for module in layer.modules():
        for each in vars(module).values():
            if isinstance(each, torch.Generator):
                yield each.get_state, each.set_state


class Replay:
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
        self._undo = contextlib.ExitStack()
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
