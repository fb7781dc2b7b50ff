"""SparseAdam's update of the rows that have a gradient, in one pass, with the rounding of torch's own ops."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from edgefuse.backends.cpu.adam import BLOCK, around_roots, mkl_square_root
from edgefuse.core import watch
from edgefuse.graph.row_index import RowIndex
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if

_MIN_PARALLEL_ELEMENTS = 1 << 14
_ROWS_AHEAD = 4


class Tables(NamedTuple):
    parameter: Tensor
    mean: Tensor
    mean_square: Tensor


class Factors(NamedTuple):
    mean_rate: float  # 1 - beta1
    square_rate: float  # 1 - beta2
    epsilon: float
    step_size: float  # negative


def _update_block(
    k: Builder, places: list[Array], coming: list[Array], count: Value, numbers: Array, with_mkl: bool
) -> None:
    gradient, parameter, mean, mean_square = places
    factors = {name: numbers[at] for at, name in enumerate(Factors._fields)}
    roots = k.local("float32", BLOCK)

    def update_moments(at: Value, lanes: int) -> None:
        for each in coming if lanes else ():
            (each + at).prefetch()
        slope, old_mean, old_square = (
            (each + at).load(lanes, lanes) for each in (gradient, mean, mean_square)
        )
        (mean + at).store(old_mean + (slope - old_mean) * factors["mean_rate"], lanes)
        (mean_square + at).store(old_square + (slope * slope - old_square) * factors["square_rate"], lanes)

    def update_parameter(at: Value, lanes: int) -> None:
        value, new_mean = ((each + at).load(lanes, lanes) for each in (parameter, mean))
        root = (roots + at).load(lanes, lanes) if with_mkl else (mean_square + at).load(lanes, lanes).sqrt()
        (parameter + at).store(value + new_mean / (root + factors["epsilon"]) * factors["step_size"], lanes)

    around_roots(k, count, update_moments, mean_square, roots, update_parameter, with_mkl)


def _sparse_adam(k: Builder, args: Arguments, with_mkl: bool) -> None:
    count = args.count
    width = args.width
    tables = (args.parameter, args.mean, args.mean_square)
    with k.share(count) as at, k.loop(0, width, BLOCK) as column:
        rows = [table + args.rows[at] * width + column for table in tables]
        coming = [
            table + args.rows[(at + _ROWS_AHEAD).at_most(count - 1)] * width + column for table in tables
        ]
        places = [args.gradient + at * width + column, *rows]
        _update_block(k, places, coming, (width - column).at_most(BLOCK), args.factors, with_mkl)


@watch.point("sparse adam")
def apply(tables: Tables, rows: RowIndex, gradient: Tensor, factors: Factors, with_mkl: bool) -> None:
    """Takes the step in place, but leaves the version counters to the caller.

    The caller has checked that the tensors are contiguous float32, fit each other and do not overlap, and that the
    rows are distinct.
    """
    run(
        _sparse_adam,
        with_mkl,
        threads=threads_if(gradient.numel() >= _MIN_PARALLEL_ELEMENTS),
        rows=rows.array,
        gradient=gradient,
        count=rows.count,
        width=gradient.shape[1],
        factors=np.array(factors, np.float32),
        square_root=mkl_square_root(),
        **tables._asdict(),
    )
