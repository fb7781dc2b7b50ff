"""The training loop that the groups of workloads share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Step = Callable[[], float]  # trains on one batch, and returns the loss
Workload = tuple[Step, nn.Module]  # the module is what torch.compile is given


def training(model: nn.Module, optimiser: Optimizer, compute_loss: Callable[[], Tensor]) -> Workload:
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
        for batch in loader:  # noqa: UP028, since a training loop too holds one batch while it loads the next
            yield batch
