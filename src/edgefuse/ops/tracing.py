"""When torch is recording or transforming the program, generated code would be invisible to it."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


def active_transform() -> str | None:
    """What is watching this call, if anything. `torch.compile` must be ruled out before."""
    if torch.jit.is_tracing():
        return "torch.jit.trace is recording"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if torch._C._len_torch_dispatch_stack():
        return "a torch dispatch mode is active"
    return None


def holds_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor's memory is all there is to it."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor())
        and not (_functorch.is_functorch_wrapped_tensor(tensor) or _functorch.is_legacy_batchedtensor(tensor))
    )
