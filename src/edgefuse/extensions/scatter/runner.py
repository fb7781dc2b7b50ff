"""Allocates the kernels' results and launches them, outside autograd. Each function may raise CompileError.

`src` is a plain CPU tensor of one of `DTYPES`, and is not empty. An index is a vector of its length at `dim`, and
pointers have one row or a row for each batch. Both are int64.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core import watch
from edgefuse.extensions.scatter import kernels, plain
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import CHUNKS_PER_THREAD, Kernel, thread_count
from edgefuse.runtime import launch

DTYPES = launch.DTYPES | {torch.int64: "int64", torch.int32: "word"}

_MIN_PARALLEL_ELEMENTS = 1 << 16
_MIN_HUGE_PAGE_ELEMENTS = 1 << 19


class Reduction(NamedTuple):
    reduce: str
    has_winners: bool = False
    is_infinite: bool = False  # see `plain.threshold`


@functools.lru_cache(maxsize=1024)
def _kernel(generator: Callable[..., None], dtype: torch.dtype, how: Reduction, width: int) -> Kernel:
    start: float = int(how.reduce == "mul")
    if how.reduce in ("min", "max"):
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        start = limits.min if how.reduce == "max" else limits.max
        if how.is_infinite and dtype.is_floating_point:
            start *= math.inf
    panels, remainder = divmod(width, kernels.PANEL)
    variant = kernels.Variant(DTYPES[dtype], how.reduce, start, how.has_winners, panels > 0, remainder)
    return compiled(generator, variant)


def _run(
    generator: Callable[..., None], src: Tensor, index: Tensor, dim: int, size: int, how: Reduction
) -> tuple[Tensor, Tensor | None]:
    """The result has `size` at `dim`. On a molecule this function takes longer than the kernel, so it is kept flat."""
    shape = list(src.shape)
    dtype = src.dtype
    batches = math.prod(shape[:dim]) if dim else 1
    width = math.prod(shape[dim + 1 :])
    kernel = _kernel(generator, dtype, how, width)
    is_scatter, is_spread = generator is kernels.scatter_rows, generator is kernels.spread_segments
    length, rows = (size, shape[dim]) if is_spread else (shape[dim], size)

    shape[dim] = size
    empty = memory.empty if batches * size * width >= _MIN_HUGE_PAGE_ELEMENTS else src.new_empty
    is_widened = dtype.itemsize == 2 and not is_spread  # half precision is reduced in float32
    out = empty(tuple(shape), dtype=torch.float32 if is_widened else dtype)
    extra = None
    if how.has_winners:
        extra = empty(tuple(shape), dtype=torch.int64)
    elif is_scatter and how.reduce == "mean":
        extra = index.new_empty(shape[: dim + 1] + [1] * (len(shape) - dim - 1))

    threads = parts = 1
    if batches * length * width >= _MIN_PARALLEL_ELEMENTS:
        threads = thread_count()
        if threads > 1 and not (is_scatter and width < kernels.MIN_PARALLEL_COLUMNS):
            parts = -(-threads * (1 if is_scatter else CHUNKS_PER_THREAD) // batches)
    src, index = src.contiguous().resolve_neg(), index.contiguous()
    index_step = rows + 1 if batches > 1 and not is_scatter and index.numel() > rows + 1 else 0
    block = kernel.launch_in_order(
        threads if batches * parts > 1 else 1,
        *(src.data_ptr(), index.data_ptr(), out.data_ptr(), 0 if extra is None else extra.data_ptr()),
        *(batches, length, rows, width, parts, index_step),
    )
    if block[-1]:
        if is_scatter:
            raise out_of_range(index, size)
        plain.check_pointers(index, length)
        raise RuntimeError("indptr changed while it was read")
    return out.to(dtype) if is_widened else out, extra


def out_of_range(index: Tensor, size: int) -> RuntimeError:
    lowest, highest = map(int, index.aminmax())
    return RuntimeError(
        f"index {lowest if lowest < 0 else highest} is out of bounds for a result of size {size}; "
        "check the index and dim_size"
    )


# Each takes (src, index, dim, size, how), and gives the result and the kernel's `extra`.
scatter = watch.point("scatter")(functools.partial(_run, kernels.scatter_rows))
segment = watch.point("segment")(functools.partial(_run, kernels.reduce_segments))
spread = watch.point("spread")(functools.partial(_run, kernels.spread_segments))
