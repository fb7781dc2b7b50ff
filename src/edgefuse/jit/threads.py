"""The threads that kernels run on: torch's own OpenMP pool wherever it can be reached.

A second pool would fight the first for the cores. Torch ships GNU's runtime on Linux, LLVM's on macOS and in
conda-forge's builds, and Intel's on Windows. All but the last export GNU's entry point.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, Protocol

import torch

ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # a kernel; ctypes lets go of the GIL while it runs
_POINTER = ctypes.c_void_p
_INT = ctypes.c_int32
_MAX_THREADS = 4096

# What `__kmpc_fork_call` runs on each thread. It passes two thread numbers first, which a kernel does not take.
_MICROTASK = """
define void @run_kernel(ptr %thread, ptr %thread_in_team, ptr %kernel, ptr %block) nounwind {
  call void %kernel(ptr %block)
  ret void
}
"""


class ThreadPool(Protocol):
    name: str

    def run(self, kernel: int, block: Any, threads: int) -> None:
        """Calls the kernel at that address on up to so many threads, this one among them, and waits for all."""


class GnuPool:
    name = "torch's OpenMP pool"

    def __init__(self, runtime: ctypes.CDLL) -> None:
        self._parallel = runtime.GOMP_parallel
        self._parallel.argtypes = [_POINTER, _POINTER, _INT, _INT]
        self._parallel.restype = None

    def run(self, kernel: int, block: Any, threads: int) -> None:
        self._parallel(kernel, block, threads, 0)


class _SourceLocation(ctypes.Structure):
    """The runtime's `ident_t`."""

    _fields_ = (("reserved", _INT), ("flags", _INT), ("unused", _INT * 2), ("text", ctypes.c_char_p))


class IntelPool:
    name = "torch's OpenMP pool"

    def __init__(self, runtime: ctypes.CDLL, microtask: int) -> None:
        self._microtask = microtask
        self._location = ctypes.pointer(_SourceLocation(flags=2, text=b";edgefuse;kernel;0;0;;"))
        self._own_number = runtime["__kmpc_global_thread_num"]
        self._set_size = runtime["__kmpc_push_num_threads"]
        self._fork = runtime["__kmpc_fork_call"]
        self._fork.argtypes = [_POINTER, _INT, _POINTER]  # the microtask's arguments follow, as varargs

    def run(self, kernel: int, block: Any, threads: int) -> None:
        self._set_size(self._location, self._own_number(self._location), threads)
        self._fork(self._location, 2, self._microtask, _POINTER(kernel), block)


class PythonPool:
    name = "a pool of Python threads"

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(_MAX_THREADS, "edgefuse")  # it starts them only as needed

    def run(self, kernel: int, block: Any, threads: int) -> None:
        entry = ENTRY(kernel)
        tasks = []
        try:
            with contextlib.suppress(RuntimeError):  # the interpreter is ending, or can start no thread
                for _ in range(threads - 1):
                    tasks.append(self._pool.submit(entry, block))
            entry(block)
        finally:
            _wait_through_interrupts([task for task in tasks if not task.cancel()])


def _wait_through_interrupts(tasks: list[futures.Future[Any]]) -> None:
    """If Ctrl-C ended the wait, the buffers would be freed under the threads that still use them."""
    try:
        futures.wait(tasks)
    except BaseException:
        _wait_through_interrupts(tasks)
        raise


def find_pool(compile_function: Callable[[str, str], int]) -> ThreadPool:
    """`compile_function` takes LLVM IR and the name of a function in it, and gives that function's address."""
    for runtime in torch_runtimes():
        if hasattr(runtime, "GOMP_parallel"):
            return GnuPool(runtime)
        if hasattr(runtime, "__kmpc_fork_call"):
            return IntelPool(runtime, compile_function(_MICROTASK, "run_kernel"))
    return PythonPool()


def torch_runtimes() -> Iterator[ctypes.CDLL]:
    """Libraries in which a search finds the OpenMP runtime that torch uses, and not another package's."""
    if not torch.backends.openmp.is_available():
        return
    folder = Path(torch.__file__).parent / "lib"
    if sys.platform == "win32":  # which searches no library's dependencies
        paths = [*folder.glob("libiomp5md.dll"), *folder.glob("libomp*.dll")]
    else:  # Linux binds torch to a runtime in the global scope, which the path None stands for, if there is one
        paths = [*([None] if sys.platform == "linux" else []), *folder.glob("libtorch_python.*")]
    for path in paths:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(None if path is None else str(path))
