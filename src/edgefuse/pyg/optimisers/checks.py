"""What must hold for a kernel to take an optimiser's step. Each check gives the reason why it does not, or ""."""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu.adam import mkl_square_root
from edgefuse.core import watch
from edgefuse.core.errors import CompileError

Stock = Callable[..., None]
Options = dict[str, Any]
# Takes `with_mkl` and further arguments, and says whether our kernel then gives stock's bits on a sample.
Probe = Callable[..., bool]

MIN_ELEMENTS = 1 << 14  # of a parameter that has a launch to itself
MAX_STEP = 1 << 24  # float32 counts no further
_MAX_NUMBER = 1e20  # torch raises an error where a step size overflows float32
_kind_of = operator.attrgetter("dtype", "is_cpu", "layout", "is_nested")


def refusal(options: Options, numbers: Sequence[str], ignored: Sequence[str], methods: Iterable[str]) -> str:
    """Any option but those must be off. The `methods` are those of Tensor that stock calls."""
    for name, value in options.items():
        if name not in numbers and name not in ignored and value is not None and value is not False:
            return f"{name} is set"
    for name in numbers:
        value = options.get(name)
        if not (isinstance(value, (int, float)) and 0 <= value < (1 if "beta" in name else _MAX_NUMBER)):
            return f"{name} is a tensor, or out of range"
    if torch.is_grad_enabled():
        return "autograd is recording"
    if not vars(Tensor).keys().isdisjoint(methods):
        return "a method of Tensor that it calls was replaced"
    if sys.float_info.min / 2 == 0:  # which holds for some threads only, so the bits depend on who does what
        return "subnormal numbers are flushed to zero"
    return ""


def unfit(tensors: list[Tensor]) -> str:
    """Each test maps over all, as a loop would cost more."""
    if not (
        {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
        and set(map(_kind_of, tensors)) == {(torch.float32, True, torch.strided, False)}
        and all(map(Tensor.is_contiguous, tensors))
        and not any([*map(Tensor.is_neg, tensors), *map(Tensor.is_inference, tensors)])
    ):
        return "a tensor is not plain, contiguous float32 on the CPU"
    return "" if _are_apart(tensors) else "its tensors overlap, or have no memory"


def _are_apart(tensors: list[Tensor]) -> bool:
    """They are not if a parameter is listed twice, or is a view of another."""
    try:
        spans = sorted(zip(map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors), strict=True))
    except RuntimeError:  # such as a wrapper that has escaped from `torch.func`
        return False
    end = 1
    for start, count in spans:
        if count:
            if start < end:
                return False
            end = start + 4 * count
    return True


def mismatch(probe: Probe, *arguments: Hashable) -> str:
    try:
        return (
            "this build of torch rounds in another way" if roots_from_mkl(probe, *arguments) is None else ""
        )
    except CompileError as error:
        return f"compiling failed: {error}"


@functools.cache
@watch.point("compile")
def roots_from_mkl(probe: Probe, *arguments: Hashable) -> bool | None:
    """Whether it is with MKL's square roots that our kernel gives stock's bits. None if it never does."""
    choices = (True, False) if mkl_square_root() else (False,)
    return next((with_mkl for with_mkl in choices if probe(with_mkl, *arguments)), None)


def are_identical(ours: Iterable[Tensor], expected: Iterable[Tensor]) -> bool:
    pairs = zip(ours, expected, strict=True)
    return all(torch.equal(mine, theirs) and mine._version == theirs._version for mine, theirs in pairs)
