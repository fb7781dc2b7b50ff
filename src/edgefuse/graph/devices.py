"""Decides which devices run the Triton back end."""

import contextlib
from collections.abc import Iterator

import torch

from edgefuse.core import internals, settings

GPUS = ("cuda",)


def is_gpu(device: torch.device) -> bool:
    return device.type in GPUS


def uses_triton(device: torch.device) -> bool:
    """With EDGEFUSE_BACKEND=triton the CPU does too, which is how that back end is tested without a GPU."""
    return device.type in GPUS or (device.type == "cpu" and settings.backend() == "triton")


@contextlib.contextmanager
def cacheable() -> Iterator[None]:
    """A context for making tensors that we cache: free of the caller's inference mode, autograd and `torch.func`."""
    with torch.inference_mode(False), torch.no_grad(), internals.without_functorch():
        yield
