"""Which tensors take the GPU's path."""

import contextlib
from collections.abc import Iterator

import torch

from edgefuse.core import internals, settings

GPUS = ("cuda",)


def is_gpu(device: torch.device) -> bool:
    return device.type in GPUS


def uses_triton(device: torch.device) -> bool:
    """Forced, the CPU's tensors go the same way, which is how that way is tested without a GPU."""
    return device.type in GPUS or (device.type == "cpu" and settings.backend() == "triton")


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For tensors that we keep, which must bear no trace of the mode that they were made in."""
    with torch.inference_mode(False), torch.no_grad(), internals.without_functorch():
        yield
