"""The probe's host_transfer family: to a device and back or, on a CPU, to another process through shared memory."""

import functools
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from edgefuse.core.subprocesses import Child
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Key, Run, repeated

SIZES = (4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)


def cases(bench: Bench, sizes: Sequence[int], cleanup: ExitStack) -> Iterator[Case]:
    sizes = sizes or [size for size in SIZES if size <= bench.largest]
    peer = functools.cache(lambda: _Peer(max(sizes), cleanup))
    for outward in (True, False):
        for size in sizes:
            if bench.device.type == "cpu":
                name = "to a process" if outward else "from a process"
                prepare = functools.partial(lambda *way: peer().checked(*way), outward, size)
            else:
                name = "host to device" if outward else "device to host"
                prepare = functools.partial(_with_device, bench, outward, size)
            yield Case(Key("host_transfer", name, bytes=size), "GB/s", size, prepare)


def _with_device(bench: Bench, outward: bool, size: int) -> list[Run]:
    here = torch.ones(size, dtype=torch.uint8, device="cpu", pin_memory=bench.device.type == "cuda")
    there = bench.floats(size, torch.uint8)
    return [repeated(lambda: there.copy_(here) if outward else here.copy_(there))]


class _Peer:
    """One transfer is a copy into the shared pages, a signal, and the other side's copy out of them."""

    def __init__(self, size: int, cleanup: ExitStack) -> None:
        disk = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
        parent = "/dev/shm" if disk and disk.f_bavail * disk.f_frsize > 2 * size else None
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent)), "pages")
        with path.open("w+b") as file:
            file.truncate(size)
            self._shared = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        self._own = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        script = Path(__file__).with_name("transfer_peer.py")
        self._process = cleanup.enter_context(Child(["-I", str(script), str(path)]))

    def _move(self, outward: bool, size: int) -> None:
        if outward:
            self._shared[:size] = self._own[:size]
        self._process.write((size if outward else -size).to_bytes(8, "little", signed=True))
        if not self._process.output.read(1):
            raise RuntimeError("the process that shares memory with the probe has ended")
        if not outward:
            self._own[:size] = self._shared[:size]

    def checked(self, outward: bool, size: int) -> list[Run]:
        sent = self._own[:size].copy()
        self._move(True, size)
        self._shared[:size] = self._own[:size] = 0
        self._move(False, size)
        if not np.array_equal(sent, self._own[:size]):
            raise RuntimeError(f"{size} bytes came back changed from shared memory")
        return [repeated(lambda: self._move(outward, size))]
