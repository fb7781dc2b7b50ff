"""Adam's update of many float32 parameters in one launch, rounded at each step as torch's own ops round it.

Where torch is built with MKL it takes square roots from there, and those are not always the nearest float. So the
kernel works on blocks that stay in cache: it updates the moments, has the roots taken, and updates the parameter.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu.lowering import native_lanes
from edgefuse.core import watch
from edgefuse.jit import threads
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if

BLOCK = 512
_MIN_PARALLEL_BLOCKS = 32
_MKL_MODE = 0x2 | 0x100 | 0x140000  # torch's: VML_HA, VML_ERRMODE_IGNORE and VML_FTZDAZ_OFF


class Tensors(NamedTuple):
    """One of each for every parameter, in torch's order. All but the step have the parameter's shape."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    mean_squares: list[Tensor]
    steps: list[Tensor]

    def between(self, start: int, stop: int) -> "Tensors":
        return Tensors(*(each[start:stop] for each in self))


class Factors(NamedTuple):
    """The numbers of one parameter's update."""

    decay: float  # the share of the parameter that Adam adds to the gradient
    shrink: float  # what AdamW multiplies the parameter by
    mean_rate: float  # 1 - beta1
    square_keep: float  # beta2
    square_rate: float  # 1 - beta2
    root_correction: float
    epsilon: float
    step_size: float  # negative


@functools.cache
def mkl_square_root() -> int:
    """The address of MKL's `vmsSqrt` as torch links it, or 0."""
    for library in threads.torch_runtimes() if torch.backends.mkl.is_available() else ():
        if hasattr(library, "vmsSqrt"):
            return ctypes.cast(library.vmsSqrt, ctypes.c_void_p).value or 0
    return 0


# Takes a position and its lanes, which are 0 for each single element at the end.
Pass = Callable[[Value, int], None]


def around_roots(
    k: Builder, count: Value, before: Pass, squares: Array, roots: Array, after: Pass, with_mkl: bool
) -> None:
    """Two passes over a block. Between them MKL takes its roots, by the function at the argument "square_root"."""

    def each_vector(body: Pass) -> None:
        lanes = native_lanes(k.target, "float32")
        with k.loop(0, count & -lanes, lanes) as at:
            body(at, lanes)
        with k.loop(count & -lanes, count) as at:
            body(at, 0)

    each_vector(before)
    if with_mkl:
        k.call(k.integer("square_root"), count, squares, roots, k.constant(_MKL_MODE))
    each_vector(after)


def _update_block(k: Builder, tensors: list[Array], count: Value, numbers: Array, with_mkl: bool) -> None:
    parameter, _, mean, mean_square = tensors
    factors = {name: numbers[at] for at, name in enumerate(Factors._fields)}
    squares = k.local("float32", BLOCK)
    roots = k.local("float32", BLOCK)

    def update_moments(at: Value, lanes: int) -> None:
        value, slope, old_mean, old_square = ((each + at).load(lanes, lanes) for each in tensors)
        slope = factors["decay"].differs(0).select(slope.plus_product(value, factors["decay"]), slope)
        rate = factors["mean_rate"]
        is_near_old = rate < 0.5  # `lerp` starts from the nearer end
        start = is_near_old.select(old_mean, slope)
        (mean + at).store(start.plus_product(is_near_old.select(rate, rate - 1), slope - old_mean), lanes)
        square = (old_square * factors["square_keep"]).plus_product(slope * factors["square_rate"], slope)
        (mean_square + at).store(square, lanes)
        if with_mkl:  # which is slow on zeros, as in the unused rows of an embedding
            (squares + at).store(square.differs(0).select(square, 1.0), lanes)

    def update_parameter(at: Value, lanes: int) -> None:
        for each in tensors if lanes else ():  # memory would otherwise idle during the divisions
            (each + at + 2 * BLOCK).prefetch()
        value, new_mean, square = ((each + at).load(lanes, lanes) for each in (parameter, mean, mean_square))
        root = (
            square.differs(0).select((roots + at).load(lanes, lanes), square) if with_mkl else square.sqrt()
        )
        change = new_mean * factors["step_size"] / (root / factors["root_correction"] + factors["epsilon"])
        (parameter + at).store(value * factors["shrink"] + change, lanes)

    around_roots(k, count, update_moments, squares, roots, update_parameter, with_mkl)


def _adam(k: Builder, args: Arguments, with_mkl: bool) -> None:
    blocks = args.blocks
    chunks = k.integer("chunks")
    parameters = args.parameters
    with k.claim(chunks) as chunk:
        # The chunk's range of blocks, counted from the first block of the parameter at hand.
        first = k.variable(blocks * chunk // chunks)
        end = k.variable(blocks * (chunk + 1) // chunks)
        with k.loop(0, parameters) as which:
            *addresses, count = (args.table[parameters * row + which] for row in range(6))
            *tensors, step = (address.as_array("float32") for address in addresses)
            numbers = args.factors + which * len(Factors._fields)
            with k.when(chunk.equals(0)):
                step[0] = step[0] + 1
            stop = (end.value * BLOCK).at_most(count)
            with k.loop((first.value > 0).select(first.value * BLOCK, 0), stop, BLOCK) as at:
                _update_block(
                    k, [each + at for each in tensors], (stop - at).at_most(BLOCK), numbers, with_mkl
                )
            for bound in (first, end):
                bound.value = bound.value - (count + BLOCK - 1) // BLOCK


@watch.point("adam")
def apply(tensors: Tensors, factors: Sequence[Factors], with_mkl: bool) -> None:
    """Takes the step in place and counts it, but leaves the version counters to the caller.

    The caller has checked that the tensors are contiguous float32, fit their parameters, and do not overlap.
    """
    counts = list(map(Tensor.numel, tensors.parameters))
    table = np.array([*map(Tensor.data_ptr, itertools.chain(*tensors)), *counts], np.int64)
    numbers = np.fromiter(itertools.chain(*factors), np.float32)
    assert len(table) == 6 * len(factors)
    blocks = sum([-(-count // BLOCK) for count in counts])
    sizes = {"parameters": len(counts), "blocks": blocks, "square_root": mkl_square_root()}
    run(
        _adam,
        with_mkl,
        threads=threads_if(blocks >= _MIN_PARALLEL_BLOCKS),
        table=table,
        factors=numbers,
        **sizes,
    )
