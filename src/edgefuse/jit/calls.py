"""`run` calls a kernel as one calls a function: with arrays and numbers, by name.

The kernel is compiled for the types of what it is given, so its generator declares nothing, and cannot read an array
as the wrong type. The call also keeps every array alive. Kernels of a training step, whose addresses are bound once and
launched many times, use `compiled` and `Kernel` themselves.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from edgefuse.jit.compiler import Generator, compiled
from edgefuse.jit.launch import CHUNKS_PER_THREAD, thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder as Builder
    from edgefuse.jit.builder import Variable as Variable
    from edgefuse.jit.values import Array as Array
    from edgefuse.jit.values import Value as Value
else:  # for generators' annotations; llvmlite loads only with the first compile, and may be missing
    Array = Builder = Value = Variable = object

_ARRAYS = (np.ndarray, Tensor)


class Arguments:
    """A generator's view of a call: an `Array` for an array or tensor, a `Value` for a number, and None for None."""

    def __init__(self, k: Builder, kinds: dict[str, Any]) -> None:
        self._k = k
        self._kinds = kinds

    def __getattr__(self, name: str) -> Any:
        kind = self._kinds[name]
        if not isinstance(kind, type):
            return self._k.array(name, str(kind).removeprefix("torch."))
        if kind is type(None):
            return None
        return self._k.integer(name).as_float() if issubclass(kind, float) else self._k.integer(name)


def threads_if(is_large: bool) -> int:
    """All threads or one, since OpenMP ends threads when a smaller team is asked for."""
    return thread_count() if is_large else 1


def run(generator: Callable[..., Any], /, *parameters: Hashable, threads: int = 1, **arguments: Any) -> Any:
    """Runs the kernel that `generator(builder, Arguments, *parameters)` describes. Raises CompileError.

    Arrays must be contiguous. For one thread, a generator may return a list of integers, with which the result begins.
    """
    kinds: Any = [each.dtype if isinstance(each, _ARRAYS) else type(each) for each in arguments.values()]
    kernel = compiled(_with_arguments(generator), tuple(arguments), tuple(kinds), *parameters)
    arguments["chunks"] = 1 if threads == 1 else threads * CHUNKS_PER_THREAD
    values = map(arguments.__getitem__, kernel.arguments)
    return kernel.launch_in_order(threads, *[each if type(each) is int else _bits(each) for each in values])


@functools.cache
def _with_arguments(generator: Callable[..., Any]) -> Generator:
    @functools.wraps(generator)
    def generate(k: Builder, names: tuple[str, ...], kinds: tuple[Any, ...], *parameters: Hashable) -> None:
        results = generator(k, Arguments(k, dict(zip(names, kinds, strict=True))), *parameters) or []
        assert len(results) <= 1 + len(k.arguments), "the results must fit the block of arguments"
        for at, result in enumerate(results):
            k.block[at] = result

    return generate


def _bits(value: Any) -> int:
    if isinstance(value, np.ndarray):
        try:  # this takes less time than `.ctypes`
            return ctypes.addressof(ctypes.c_char.from_buffer(value))  # type: ignore[arg-type]
        except (TypeError, ValueError):  # it is read-only or empty
            assert value.flags.c_contiguous
            return value.ctypes.data
    if isinstance(value, Tensor):
        return value.data_ptr()
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value
