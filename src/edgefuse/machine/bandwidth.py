"""The probe's memory family: bandwidth by working set."""

import contextlib
import functools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from edgefuse.machine import loops
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated

PATTERNS = ("read", "write", "copy", "update")
FRESH_PAGES = {False: "fresh pages", True: "fresh huge pages"}
_MIN_WORKING_SET_BYTES = 16 << 10
_MAX_FINE_SWEEP_BYTES = 128 << 20  # few sizes are measured above this
_MIN_NON_TEMPORAL_BYTES = 4 << 20
_FRESH_BYTES = 32 << 20


def working_sets(largest: int) -> list[int]:
    sizes = [
        _MIN_WORKING_SET_BYTES << power for power in range((largest // _MIN_WORKING_SET_BYTES).bit_length())
    ]
    return [size for size in sizes if size <= 2 * _MAX_FINE_SWEEP_BYTES or size == largest]


def cases(bench: Bench, sizes: Sequence[int]) -> Iterator[Case]:
    usual = working_sets(bench.largest)
    between = [size * 3 // 2 for size in usual if size < _MAX_FINE_SWEEP_BYTES]
    for pattern in PATTERNS:
        for size in sorted(sizes or (usual + between if pattern == "read" else usual)):
            yield _stream(bench, pattern, size)
    if bench.device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE") and not sizes:
        yield from (fresh_pages(bench, huge) for huge in (False, True))


def _stream(bench: Bench, pattern: str, size: int) -> Case:
    """Counts the bytes that the loop reads and writes, but not the cache lines that a write first fills."""
    parts = max(bench.threads, 1)
    buffers = 2 if pattern == "copy" else 1
    count = max(1, size // (parts * buffers * loops.BLOCK_BYTES)) * loops.BLOCK_BYTES // 4

    def ours(non_temporal: bool) -> Run:
        kernel = (loops.stream, pattern, non_temporal)
        x = bench.floats(count * parts * buffers).data_ptr()
        return lambda repeats: bench.launch(kernel, parts, x=x, count=count, repeats=repeats)

    def prepare() -> list[Run]:
        if bench.has_kernels:
            may_stream = pattern in ("write", "copy") and size >= _MIN_NON_TEMPORAL_BYTES
            return [ours(False), *([ours(True)] if may_stream else [])]
        x, *rest = bench.floats(count * parts * buffers).chunk(buffers)
        calls: dict[str, Any] = {
            "read": x.sum,
            "write": lambda: x.fill_(1),
            "copy": lambda: rest[0].copy_(x),
            "update": x.neg_,
        }
        return [repeated(calls[pattern])]

    moved = 4 * count * parts * (2 if pattern in ("copy", "update") else 1)
    return Case(bench.key("memory", pattern, bytes=size), "GB/s", moved, prepare)


def fresh_pages(bench: Bench, huge: bool) -> Case:
    """Filling memory that the system must first supply, as every large new tensor does."""

    def fill() -> None:
        pages = mmap.mmap(-1, _FRESH_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
        torch.frombuffer(pages, dtype=torch.float32).fill_(1)

    key = bench.key("memory", FRESH_PAGES[huge], bytes=_FRESH_BYTES)
    # Several in a row, as in a training loop: a virtual machine gives idle pages back, and their first use is slower.
    return Case(key, "GB/s", _FRESH_BYTES, lambda: [repeated(fill)] * 3)


def addition(bench: Bench, dtype: str, elements: int, threads: int | None = None) -> Case:
    """Torch's own elementwise loop."""
    kind = getattr(torch, dtype)

    def prepare() -> list[Run]:
        x, y, out = bench.floats(3 * elements, kind).chunk(3)
        return [repeated(functools.partial(torch.add, x, y, out=out))]

    size = 3 * elements * kind.itemsize
    return Case(bench.key("memory", "add", threads, dtype=dtype, bytes=size), "GB/s", size, prepare)
