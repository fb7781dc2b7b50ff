"""The probe's compute family: peak FMA, matrix products, and the cost of a call."""

import functools
from collections.abc import Iterator, Sequence

import torch

from edgefuse.jit.target import host
from edgefuse.machine import loops
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated, seconds_of

# Rows, depth and width: squares, and a layer's tall products. The first is small enough for any machine.
SHAPES = ((128, 128, 128), (512, 512, 512), (1024, 1024, 1024), (16384, 128, 128), (16384, 512, 32))
_ACCELERATOR_SHAPES = ((4096, 4096, 4096), (8192, 8192, 8192))
_MAX_PRODUCT_SECONDS = 0.2


def cases(bench: Bench, dtypes: Sequence[str], shapes: Sequence[tuple[int, int, int]]) -> Iterator[Case]:
    for dtype in dtypes:
        if bench.has_kernels and dtype in ("float32", "float64"):
            yield _fma(bench, dtype)
        for shape in shapes or SHAPES + (() if bench.device.type == "cpu" else _ACCELERATOR_SHAPES):
            yield matmul(bench, dtype, shape, skip_if_slow=not shapes)
    yield Case(bench.key("compute", "call"), "calls/ms", 1, lambda: [repeated(bench.random(1).neg)])


def _fma(bench: Bench, dtype: str) -> Case:
    lanes = host().vector_bytes // getattr(torch, dtype).itemsize
    flops = 2 * lanes * loops.CHAINS * loops.UNROLLED * bench.threads
    runs = [lambda count: bench.launch((loops.fma, dtype), bench.threads, repeats=count)]
    return Case(bench.key("compute", "fma", dtype=dtype), "GFLOP/s", flops, lambda: runs)


def matmul(
    bench: Bench,
    dtype: str,
    shape: tuple[int, int, int],
    threads: int | None = None,
    skip_if_slow: bool = False,
) -> Case:
    def product(rows: int, depth: int, width: int) -> Run:
        x = bench.random(rows, depth, dtype=dtype)
        weight = bench.random(width, depth, dtype=dtype)
        return repeated(functools.partial(torch.mm, x, weight.t(), out=x.new_empty(rows, width)))

    def prepare() -> list[Run]:
        try:
            trial = product(*small)
            fastest = min(seconds_of(trial, 1, bench.device) for _ in range(4))
        except (RuntimeError, TypeError):  # the device lacks this type
            return []
        slow = fastest * flops / (2 * small[0] ** 3) > _MAX_PRODUCT_SECONDS
        return [] if slow and skip_if_slow and shape != small else [product(*shape)]

    flops = 2 * shape[0] * shape[1] * shape[2]
    small = SHAPES[0 if bench.device.type == "cpu" else 2]
    key = bench.key("compute", "matmul", threads, dtype=dtype, shape="x".join(map(str, shape)))
    return Case(key, "GFLOP/s", flops, prepare)
