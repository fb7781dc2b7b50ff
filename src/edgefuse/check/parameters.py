"""Names a script's modules and parameters alike in every run, compares their gradients, and keeps them in step.

After each backward pass, the other sides go on with stock's gradients. So every step starts from the same weights, and
an optimiser such as Adam, which blows a gradient's rounding up to a whole update, has nothing to amplify.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from edgefuse.check import readings
from edgefuse.check.readings import Ledger, Reading
from edgefuse.check.records import Kind, Observation

_NUDGE = 1e-6  # about eight units in the last place of a float32
_NUDGE_IN_LOW_PRECISION = 2.0**-7
# Some gradients are zero but for rounding, such as that of a bias before a batch norm. So each element counts as being
# at least this share of the typical one in the step.
_FLOOR_SHARE = 0.01
_NO_GRADIENT = Reading(np.zeros(0), "absent")
_LOOSE = "a tensor of shape"


class Parameters:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._counts = Counter[str]()
        self.module_names = WeakIdKeyDictionary()
        self._names = WeakIdKeyDictionary()
        self._nudged = WeakIdKeyDictionary()
        self._digests = WeakIdKeyDictionary()  # of each gradient as it was last left
        self._random = torch.Generator(device="cpu").manual_seed(0)
        self.has_low_precision = False

    def _numbered(self, owner: object) -> str:
        name = type(owner).__name__
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def add_model(self, model: torch.nn.Module) -> None:
        """What is known already keeps its name."""
        if model not in self.module_names:
            self.module_names[model] = self._numbered(model)
        root = self.module_names[model]
        for path, module in model.named_modules(prefix=root):
            self.module_names.setdefault(module, path)
        for path, parameter in model.named_parameters(prefix=root):
            self._names.setdefault(parameter, path)
            self.has_low_precision |= parameter.dtype in (torch.float16, torch.bfloat16)

    def of_optimiser(self, optimiser: Any) -> dict[str, Tensor]:
        listed = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        if unknown := [(at, each) for at, each in enumerate(listed) if each not in self._names]:
            owner = self._numbered(optimiser)
            for at, parameter in unknown:
                self._names[parameter] = f"parameter {at} of {owner}"
        return {self._names[each]: each for each in listed if readings.can_read(each)}

    def behind(self, losses: Iterable[Tensor]) -> dict[str, Tensor]:
        """Every known parameter, and the other leaves of these losses, which only their contents can identify."""
        found = {name: each for each, name in list(self._names.items()) if readings.can_read(each)}
        loose: dict[str, list[Tensor]] = {}
        for leaf in _leaves(losses):
            if leaf not in self._names and readings.can_read(leaf):
                loose.setdefault(f"{_LOOSE} {list(leaf.shape)} ({_digest(leaf)})", []).append(leaf)
        return found | {name: alike[0] for name, alike in loose.items() if len(alike) == 1}

    def compare_gradients(self, parameters: dict[str, Tensor], step: int, only_changed: bool = False) -> None:
        if only_changed:
            parameters = {
                name: each
                for name, each in parameters.items()
                if self._digests.get(each) != _digest(each.grad)
            }
        found = {
            name: _NO_GRADIENT if each.grad is None else readings.whole(each.grad)
            for name, each in parameters.items()
            if each.requires_grad
        }
        floor = _FLOOR_SHARE * readings.root_mean_square([each.values for each in found.values()])
        for name, reading in found.items():
            parameter = parameters[name]
            layer = name.rpartition(".")[0] or None
            observation = self._ledger.numbered(Observation(Kind.GRADIENT, name, step, layer=layer))
            stocks = self._ledger.add(observation, reading, floor)
            if stocks is not None and parameter.grad is not None:
                _overwrite_gradient(parameter, torch.from_numpy(stocks))
            self._digests[parameter] = _digest(parameter.grad)

    def nudge(self, is_low_precision: bool) -> None:
        """Each parameter once. It then gets the same updates as stock's, and so stays that close."""
        size = _NUDGE_IN_LOW_PRECISION if is_low_precision else _NUDGE
        for parameter in list(self._names):
            is_dense = readings.can_read(parameter) and parameter.layout is torch.strided
            if parameter not in self._nudged and is_dense and parameter.is_floating_point():
                self._nudged[parameter] = True
                noise = torch.randn(parameter.shape, generator=self._random, device="cpu")
                factors = (1 + size * noise).to(parameter.device)
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data.copy_(parameter.data * factors)


def _digest(tensor: Tensor | None) -> str | None:
    return (
        None
        if tensor is None
        else xxhash.xxh32_hexdigest(np.ascontiguousarray(readings.array_of(tensor)).data)
    )


def _overwrite_gradient(parameter: Tensor, values: Tensor) -> None:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse:
        gradient = parameter.grad = gradient.coalesce()
    target = gradient.data if gradient.layout is torch.strided else gradient.detach().values()
    target = torch.view_as_real(target) if target.is_complex() else target
    target.copy_(values.view(target.shape))


def _leaves(losses: Iterable[Tensor]) -> list[Tensor]:
    waiting: list[Any] = [loss.grad_fn for loss in losses]
    seen = set()
    leaves = []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves
