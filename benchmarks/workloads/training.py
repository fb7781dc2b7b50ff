"""The training loop that the groups of workloads share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Step = Callable[[], float]  # trains on one batch, and returns the loss
Workload = tuple[Step, nn.Module]  # the module is what torch.compile is given

_device = torch.device("cpu")


def use(device: torch.device) -> None:
    """Every workload trains there from now on."""
    global _device
    _device = device


def placed(value: Any) -> Any:
    """A tensor, a model, a batch or a tuple of them, on the device that trains."""
    return tuple(map(placed, value)) if isinstance(value, tuple) else value.to(_device)


def training(model: nn.Module, optimiser: Optimizer, compute_loss: Callable[[], Tensor]) -> Workload:
    placed(model)

    def step() -> float:
        model.train()
        optimiser.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step, model


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    """The batches of one epoch after another. Unlike `itertools.cycle`, it loads each of them anew."""
    while True:
        for batch in loader:
            yield placed(batch)
