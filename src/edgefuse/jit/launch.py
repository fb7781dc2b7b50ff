"""A compiled kernel, and how its arguments and threads reach it."""

import ctypes
from collections.abc import Mapping
from time import perf_counter

import torch

from edgefuse.core import process, step_clock
from edgefuse.jit.threads import ENTRY, ThreadPool

CHUNKS_PER_THREAD = 12


def thread_count() -> int:
    """Read at each launch, since programs change it. A forked child hangs on more than one."""
    return 1 if process.is_forked() else torch.get_num_threads()


class Kernel:
    def __init__(self, address: int, arguments: tuple[str, ...], pool: ThreadPool) -> None:
        self.address = address
        self.arguments = arguments
        self._entry = ENTRY(address)
        self._pool = pool
        self._block = ctypes.c_int64 * (1 + len(arguments))

    def launch(self, threads: int, arguments: Mapping[str, int]) -> None:
        """Run to the end. The caller keeps alive every buffer whose address it passes."""
        self.launch_in_order(threads, *[arguments[name] for name in self.arguments])

    def launch_in_order(self, threads: int, *values: int) -> "ctypes.Array[ctypes.c_int64]":
        """`values` follow `self.arguments`. Returns the block of arguments, which the kernel may have written to."""
        block = self._block(0, *values)
        started = perf_counter()
        if threads == 1:
            self._entry(block)
        else:
            self._pool.run(self.address, block, threads)
        step_clock.last_activity = perf_counter()
        step_clock.kernel_seconds += step_clock.last_activity - started
        return block

    def share(self, parallel: bool, arguments: Mapping[str, int]) -> None:
        """Launches a kernel that splits its work by the argument "chunks", as `Builder.share` does."""
        threads = thread_count() if parallel else 1
        self.launch(threads, {**arguments, "chunks": 1 if threads == 1 else threads * CHUNKS_PER_THREAD})
