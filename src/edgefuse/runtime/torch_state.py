"""Asks torch what is watching a call and what a tensor holds, which decides whether our kernels may run."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from edgefuse.core import compat, internals

# The types of `torch.ops.aten.add` and of one of its overloads, which have no public names.
OpPacket = type(torch.ops.aten.add)
Op = type(torch.ops.aten.add.Tensor)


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


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For computing a deferred value, which must not depend on the modes of the code that happens to read it."""
    with (
        internals.without_torch_dispatch() if active_transform() else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
        internals.without_functorch(),
        internals.without_subclass_functions(),
    ):
        yield


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """On the CPU. Torch's own context takes as long as a small kernel, so it is entered only if autocast is on."""
    return (
        torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()
    )


def saved_tensor_hooks() -> compat.SavedTensorHooks | None:
    """The innermost pair of pack and unpack hooks, such as a checkpoint's. It may be `UNIDENTIFIED_HOOKS`."""
    return compat.unidentified_hooks() if internals.HOOKS.obstacle else internals.top_saved_tensor_hooks(True)


def holds_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor's memory is all there is to it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if torch.compiler.is_compiling():  # which cannot trace the tests below
        return True
    is_wrapper = internals.is_functorch_tensor(tensor) or internals.is_batched_tensor(tensor)
    return not (is_wrapper or internals.is_zero_tensor(tensor))


def has_history(tensor: Tensor) -> bool:
    """Torch raises for a custom function's view whose base has changed, which is fine to use without gradients."""
    try:
        return tensor.grad_fn is not None
    except RuntimeError:
        return True


def has_finite_sum(tensor: Tensor) -> bool:
    """A quick test that all values are finite. It also says no when finite values overflow in their sum."""
    return math.isfinite(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


def version(tensor: Tensor) -> int:
    """Counts the tensor's changes in place, as far as torch knows of them."""
    return 0 if tensor.is_inference() else tensor._version


@functools.cache
def is_composite(op: Any) -> bool:
    """Below autograd, as in inference mode, such an op reaches a dispatch mode whole and not as its parts."""
    has = functools.partial(internals.has_kernel_for, op.name())
    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def composite_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's own parts. `decompose` may pick others, written in Python, that round differently."""
    return op._op_dk(internals.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_parts(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _casting_parts(op):
        return composite_kernel(op, *args, **kwargs)


def _casting_parts(op: Any) -> Any:
    """For `__torch_dispatch__`, where autocast is off. If it has no rule for the op, it must still cast the parts."""
    with torch.overrides.enable_reentrant_dispatch():
        autocast = _autocast_keys_without(op) - internals.excluded_keys()
    return internals.with_keys(internals.included_keys(), internals.excluded_keys() - _flag_keys() - autocast)


@functools.cache
def _autocast_keys_without(op: Any) -> Any:
    keys = internals.DispatchKeySet(internals.DispatchKey.Undefined)
    for name in ("AutocastCPU", "AutocastCUDA"):
        if not internals.has_kernel_for(op.name(), name):
            keys |= internals.DispatchKeySet(getattr(internals.DispatchKey, name))
    return keys


def as_outside_dispatch(op: Any) -> Any:
    """Inside `__torch_dispatch__`, torch's kernels would ignore the conjugate and negative flags that they set.

    That of `torch.sparse.mm` would also miss autocast, which acts on the `addmm` that it calls.
    """
    if op.name() == "aten::_sparse_addmm":
        return _casting_parts(op)
    return internals.with_keys(internals.included_keys(), internals.excluded_keys() - _flag_keys())


@functools.cache
def _flag_keys() -> Any:
    key = internals.DispatchKey
    keys = internals.DispatchKeySet
    return keys(key.Conjugate) | keys(key.Negative) | keys(key.ZeroTensor)


def writable_later(view: Tensor) -> Tensor:
    """For a view of a new result. If it was made without autograd, that would refuse a later write to it."""
    return view if torch.is_grad_enabled() else view.detach()
