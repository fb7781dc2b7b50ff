"""Run a kernel on torch's own OpenMP threads. A second pool would fight the first for the cores."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from typing import Any

import torch

from edgefuse.core import process

CHUNKS_A_THREAD = 12
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def thread_count() -> int:
    """Read at each launch, since programs change it. A forked child hangs on more than one."""
    return 1 if process.is_forked() else torch.get_num_threads()


def pool_name() -> str:
    return "torch's OpenMP pool" if _gomp_parallel() else "Python threads"


@functools.cache
def _gomp_parallel() -> Any:
    if not torch.backends.openmp.is_available():
        return None
    # Ask through torch's handle: a search of all loaded libraries may find another package's OpenMP.
    for library in (None, torch._C.__file__):
        try:
            function = ctypes.CDLL(library).GOMP_parallel
        except (AttributeError, OSError, TypeError):
            continue
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
        return function
    return None


class Kernel:
    def __init__(self, address: int, arguments: tuple[str, ...]) -> None:
        self.address, self._entry, self.arguments = address, _ENTRY(address), arguments
        self._block = ctypes.c_int64 * (1 + len(arguments))

    def launch(self, threads: int, arguments: Mapping[str, int]) -> None:
        """Run to the end. The caller keeps alive every buffer whose address it passes."""
        block = self._block(0, *[arguments[name] for name in self.arguments])
        if threads == 1:
            self._entry(block)
        elif parallel := _gomp_parallel():
            parallel(self.address, block, threads, 0)
        else:
            self._launch_on_python_threads(threads, block)

    def share(self, parallel: bool, arguments: Mapping[str, int]) -> None:
        """Launch a kernel that deals out its work in "chunks"."""
        threads = thread_count() if parallel else 1
        self.launch(threads, {**arguments, "chunks": 1 if threads == 1 else threads * CHUNKS_A_THREAD})

    def _launch_on_python_threads(self, threads: int, block: Any) -> None:
        helpers = [threading.Thread(target=self._entry, args=(block,)) for _ in range(threads - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._entry(block)  # ctypes lets go of the GIL
        finally:
            for helper in helpers:  # also on Ctrl-C, or the buffers would be freed under them
                if helper.ident is not None:
                    helper.join()
