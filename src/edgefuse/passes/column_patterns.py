"""Tells what kind of choice a list of columns is. A program makes the same few at every step, so answers are kept."""

import functools
from typing import NamedTuple

import numpy as np

from edgefuse.ir.stage import LANES

_MIN_COLUMNS_A_SLICE = 8
_MAX_SLICES = 16


class Pattern(NamedTuple):
    columns: tuple[int, ...]
    span: slice | None  # if they are neighbours, in their order
    repeats: int  # how many times running each column is listed, if that is the same for all; otherwise 1
    is_fine: bool  # whether they are too many runs, or too short ones, to be read as slices
    permutes: int  # of vectors, that a kernel needs to put them side by side


def pattern_of(columns: np.ndarray) -> Pattern:
    return _pattern_of(columns.astype(np.int64, copy=False).tobytes())


@functools.lru_cache(maxsize=512)
def _pattern_of(listed: bytes) -> Pattern:
    columns = np.frombuffer(listed, np.int64)
    order = tuple(columns.tolist())
    runs = 1 + int(np.count_nonzero(np.diff(columns) != 1))
    return Pattern(
        columns=order,
        span=slice(order[0], order[-1] + 1) if runs == 1 else None,
        repeats=_repeats(columns),
        is_fine=runs > 1 and (runs > _MAX_SLICES or len(order) < _MIN_COLUMNS_A_SLICE * runs),
        permutes=len({(at // LANES, column // LANES) for at, column in enumerate(order)}),
    )


def _repeats(columns: np.ndarray) -> int:
    run = int(np.argmax(columns != columns[0])) or len(columns)
    is_regular = len(columns) % run == 0 and (columns.reshape(-1, run) == columns[::run, None]).all()
    return run if is_regular else 1
