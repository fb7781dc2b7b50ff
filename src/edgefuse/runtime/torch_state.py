"""Checks that decide whether a call may leave torch's own ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from edgefuse.core import compat, internals
from edgefuse.core.watch import tape

# The types of `torch.ops.aten.add` and of one of its overloads, which have no public names.
OpPacket, Op = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)


def is_freezing() -> bool:
    return not torch.compiler.is_compiling() and tape.get() is not None


def is_followed(tensor: Tensor) -> bool:
    """Whether it depends on the input of a plan that is being frozen, so that no choice may rest on its values."""
    return is_freezing() and tape.get().follows(tensor)


def varies(tensor: Tensor) -> bool:
    """Whether the next call will bring other values, so that these are not worth remembering."""
    return tensor.requires_grad or is_followed(tensor)


def active_transform() -> str | None:
    """What is watching this call, if anything. `torch.compile` must be ruled out before."""
    if internals.KERNELS.obstacle:  # then there is no telling
        return internals.KERNELS.obstacle
    if torch.jit.is_tracing():
        return "torch.jit.trace is recording"
    if internals.functorch_is_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if any(mode.is_infra_mode() for mode in internals.dispatch_modes()):
        return "torch is tracing with fake or proxy tensors"
    return None


def saved_tensor_hooks() -> compat.SavedTensorHooks | None:
    """The innermost pair of pack and unpack hooks, such as a checkpoint's. It may be `UNIDENTIFIED_HOOKS`."""
    return compat.unidentified_hooks() if internals.HOOKS.obstacle else internals.top_saved_tensor_hooks(True)


def holds_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor's memory is all there is to it."""
    if torch.compiler.is_compiling():
        return (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not tensor.is_nested
        )
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or internals.is_zero_tensor(tensor))
        and not (internals.is_functorch_tensor(tensor) or internals.is_batched_tensor(tensor))
    )


def is_sharded(value: object) -> bool:
    """Whether it is a tensor or a graph whose rows lie on several workers."""
    return hasattr(type(value), "is_sharded")


def on_shards(value: Any, function: Callable[..., Any], *args: Any) -> Any:
    """What the rule for `function` gives, which the sharded `value` knows. It runs below any mode, as torch's would."""
    modes = [internals.pop_function_mode() for _ in internals.function_modes()]
    try:
        return value.function(function, args, {})
    finally:
        for mode in reversed(modes):
            internals.push_function_mode(mode)


def is_finite(tensor: Tensor) -> bool:
    """May also say no when finite values overflow in their sum."""
    if is_followed(tensor):
        return True
    return math.isfinite(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


def is_positive(weights: Tensor) -> bool:
    """Finite and not negative. Weights of both signs cancel, and a projection before them loses the digits left."""
    if is_followed(weights):
        return False
    return is_finite(weights) and not (weights.numel() and bool(weights.detach().min() < 0))


@functools.cache
def is_composite(op: Any) -> bool:
    """Below autograd, as in inference mode, such an op reaches a dispatch mode whole and not as its parts."""
    has = functools.partial(internals.has_kernel_for, op.name())
    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def run_parts(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Torch's own parts. `decompose` may pick others, written in Python, that round differently."""
    with flags_honoured():
        return op._op_dk(internals.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def flags_honoured() -> Any:
    """Inside `__torch_dispatch__`, torch's kernels would ignore the conjugate and negative flags that they set."""
    return internals.with_keys(internals.included_keys(), internals.excluded_keys() - _flag_keys())


@functools.cache
def _flag_keys() -> Any:
    key, keys = internals.DispatchKey, internals.DispatchKeySet
    return keys(key.Conjugate) | keys(key.Negative) | keys(key.ZeroTensor)
