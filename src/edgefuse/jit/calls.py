"""`run` calls a kernel as one calls a function: with arrays and numbers, by name.

The kernel is compiled for the types of what it is given, so its generator declares nothing, and cannot read an array
as the wrong type. The call also keeps every array alive. Kernels of a training step, whose addresses are bound once and
launched many times, use `compiled` and `Kernel` themselves.
"""

import ctypes
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from edgefuse.core.errors import CompileError
from edgefuse.jit.compiler import Generator, compiled
from edgefuse.jit.launch import CHUNKS_PER_THREAD, thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.builder import Variable as Variable
    from edgefuse.jit.values import Array as Array
    from edgefuse.jit.values import Value as Value
else:  # for generators' annotations; llvmlite loads only with the first compile, and may be missing
    Array = Builder = Value = Variable = object

# NumPy's C interface puts the address of an array's data right after the object's header. A kernel reads it there,
# since asking for it from Python takes a microsecond for each array, which would be most of a small call.
_DATA_WORD = object.__basicsize__ // 8


def _data_word(array: np.ndarray) -> int:
    return ctypes.c_int64.from_address(id(array) + 8 * _DATA_WORD).value


_probe = np.empty(1)
_HAS_KNOWN_LAYOUT = _data_word(_probe) == _probe.ctypes.data
address_of: Callable[[np.ndarray], int] = (
    _data_word if _HAS_KNOWN_LAYOUT else operator.attrgetter("ctypes.data")
)


class Arguments:
    """A generator's view of a call: an `Array` for an array or tensor, a `Value` for a number, and None for None."""

    def __init__(self, k: Builder, kinds: dict[str, tuple[type, Any]]) -> None:
        self._k = k
        self._kinds = kinds

    def __getattr__(self, name: str) -> Any:
        kind, dtype = self._kinds[name]
        if issubclass(kind, np.ndarray):
            element = "word" if dtype == np.uint32 else str(dtype)
            return vars(self).setdefault(name, self._k.pointed_to(name, _DATA_WORD, element))
        if issubclass(kind, Tensor):
            return self._k.array(name, str(dtype).removeprefix("torch."))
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
    kinds = tuple(map(type, arguments.values()))
    dtypes = tuple(map(getattr, arguments.values(), itertools.repeat("dtype"), kinds))
    kernel = compiled(_with_arguments(generator), tuple(arguments), kinds, dtypes, parameters)
    arguments["chunks"] = 1 if threads == 1 else threads * CHUNKS_PER_THREAD
    values = map(arguments.__getitem__, kernel.arguments)
    return kernel.launch_in_order(threads, *[_converter(value.__class__)(value) for value in values])


@functools.cache
def _with_arguments(generator: Callable[..., Any]) -> Generator:
    if not _HAS_KNOWN_LAYOUT:
        raise CompileError(f"NumPy {np.__version__} lays its arrays out in an unknown way")

    @functools.wraps(generator)
    def generate(k: Builder, names: Any, kinds: Any, dtypes: Any, parameters: Any) -> None:
        described = {name: (kind, dtype) for name, kind, dtype in zip(names, kinds, dtypes, strict=True)}
        results = generator(k, Arguments(k, described), *parameters) or []
        assert len(results) <= 1 + len(k.arguments), "the results must fit the block of arguments"
        for at, result in enumerate(results):
            k.block[at] = result

    return generate


@functools.cache
def _converter(kind: Any) -> Callable[[Any], int]:
    """Gives the word that a kernel gets for an argument of this type."""
    if issubclass(kind, float):
        return lambda number: struct.unpack("q", struct.pack("d", number))[0]
    return id if issubclass(kind, np.ndarray) else kind.data_ptr if issubclass(kind, Tensor) else int
