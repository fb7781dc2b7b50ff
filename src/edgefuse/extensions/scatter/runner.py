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
from edgefuse.extensions.scatter.loops import FAILED, PANEL, Variant
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import CHUNKS_PER_THREAD, Kernel, thread_count
from edgefuse.runtime import launch

DTYPES = launch.DTYPES | {torch.int64: "int64", torch.int32: "word"}
MIN_PARALLEL_ELEMENTS = 1 << 16

_MIN_HUGE_PAGE_ELEMENTS = 1 << 19
KERNELS = {
    "scatter": kernels.scatter_rows,
    "segment": kernels.reduce_segments,
    "spread": kernels.spread_segments,
}


class Reduction(NamedTuple):
    kind: (
        str  # "scatter" by an index, "segment" by pointers, or "spread", which is the transpose of "segment"
    )
    reduce: str
    has_winners: bool = False
    is_infinite: bool = False  # see `plain.threshold`

    def transposed(self) -> "Reduction":
        return Reduction("spread" if self.kind == "segment" else "segment", self.reduce)


@functools.lru_cache(maxsize=1024)
def kernel_for(
    generator: Callable[..., None],
    dtype: torch.dtype,
    reduce: str,
    has_winners: bool,
    is_infinite: bool,
    width: int,
    *options: bool,
) -> Kernel:
    start: float = int(reduce == "mul")
    if reduce in ("min", "max"):
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        start = limits.min if reduce == "max" else limits.max
        if is_infinite and dtype.is_floating_point:
            start *= math.inf
    variant = Variant(DTYPES[dtype], reduce, start, has_winners, width >= PANEL, width % PANEL)
    return compiled(generator, variant, *options)


def _run(src: Tensor, index: Tensor, dim: int, size: int, how: Reduction) -> tuple[Tensor, Tensor | None]:
    """The result, which has `size` at `dim`, and the kernel's `extra`.

    On a molecule this function takes longer than the kernel, so it is kept flat.
    """
    kind, reduce, has_winners, is_infinite = how
    shape = list(src.shape)
    dtype = src.dtype
    batches = math.prod(shape[:dim]) if dim else 1
    width = math.prod(shape[dim + 1 :])
    kernel = kernel_for(KERNELS[kind], dtype, reduce, has_winners, is_infinite, width)
    is_scatter = kind == "scatter"
    length, rows = (size, shape[dim]) if kind == "spread" else (shape[dim], size)

    shape[dim] = size
    empty = memory.empty if batches * size * width >= _MIN_HUGE_PAGE_ELEMENTS else src.new_empty
    is_widened = dtype.itemsize == 2 and kind != "spread"  # half precision is reduced in float32
    out = empty(tuple(shape), dtype=torch.float32 if is_widened else dtype)
    extra = None
    if has_winners:
        extra = empty(tuple(shape), dtype=torch.int64)
    elif is_scatter and reduce == "mean":
        extra = index.new_empty(shape[: dim + 1] + [1] * (len(shape) - dim - 1))

    threads = parts = 1
    if batches * length * width >= MIN_PARALLEL_ELEMENTS:
        threads = thread_count()
        if threads > 1 and not (is_scatter and width < kernels.MIN_PARALLEL_COLUMNS):
            parts = -(-threads * (1 if is_scatter else CHUNKS_PER_THREAD) // batches)
    src = readable(src)
    index = index.contiguous()
    index_step = rows + 1 if batches > 1 and not is_scatter and index.numel() > rows + 1 else 0
    block = kernel.launch_in_order(
        threads if batches * parts > 1 else 1,
        *(0, src.data_ptr(), index.data_ptr(), out.data_ptr(), 0 if extra is None else extra.data_ptr()),
        *(batches, length, rows, width, parts, index_step),
    )
    if block[FAILED]:
        if is_scatter:
            raise out_of_range(index, size)
        plain.check_pointers(index, length)
        raise RuntimeError("indptr changed while it was read")
    return out.to(dtype) if is_widened else out, extra


def readable(tensor: Tensor) -> Tensor:
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def out_of_range(index: Tensor, size: int) -> RuntimeError:
    lowest, highest = map(int, index.aminmax())
    return RuntimeError(
        f"index {lowest if lowest < 0 else highest} is out of bounds for a result of size {size}; "
        "check the index and dim_size"
    )


RUN = {kind: watch.point(kind)(_run) for kind in KERNELS}
