"""Turns a run's tensors into arrays. Stock's are stored, and the other sides' are measured against those."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from edgefuse.check.records import Job, Observation, Run, Side

_SKETCH_LENGTH = 65_521  # a prime, so that no column of a matrix keeps meeting itself
_ROWS_AT_ONCE = 64


class Reading(NamedTuple):
    values: np.ndarray  # a vector
    layout: str


def array_of(tensor: Tensor) -> np.ndarray:
    """Its elements in a vector, which may share their memory. That computes a lazy tensor."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).cpu().numpy().reshape(-1)


def can_read(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn
    return not (is_special or torch.nn.parameter.is_lazy(tensor))


def whole(tensor: Tensor, values: np.ndarray | None = None) -> Reading:
    values = array_of(tensor) if values is None else values
    layout = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    if not (is_finite := np.isfinite(values)).all():
        kinds = np.nan_to_num(np.where(is_finite, 0, values), nan=1, posinf=2, neginf=3).astype(np.int8)
        count = np.count_nonzero(kinds)
        layout += f" with {count:,} NaN or infinite (pattern {xxhash.xxh32_hexdigest(kinds.tobytes())})"
    return Reading(values, layout)


def sketch(tensor: Tensor, values: np.ndarray | None = None) -> Reading:
    """A short vector in which every element counts, and which keeps distances. Rows are added with random signs."""
    values, layout = whole(tensor, values)
    if len(values) <= _SKETCH_LENGTH:
        return Reading(_finite(values), layout)
    total = np.zeros(_SKETCH_LENGTH)
    signs = np.random.default_rng(0)
    for start in range(0, len(values), _SKETCH_LENGTH):
        row = _finite(values[start : start + _SKETCH_LENGTH])
        total[: len(row)] += row if signs.random() < 0.5 else -row
    return Reading(total, layout)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float64), copy=False, nan=0, posinf=0, neginf=0)


def _norm(values: np.ndarray, minus: np.ndarray | None = None) -> float:
    """In pieces, so that a large embedding is never copied, and without BLAS, whose threads would go on spinning."""
    squares = 0.0
    for start in range(0, len(values), _ROWS_AT_ONCE * _SKETCH_LENGTH):
        piece = slice(start, start + _ROWS_AT_ONCE * _SKETCH_LENGTH)
        part = _finite(values[piece]) - (0 if minus is None else _finite(minus[piece]))
        with np.errstate(over="ignore"):
            squares += float(np.square(part).sum())
    return math.sqrt(squares)


def root_mean_square(arrays: list[np.ndarray]) -> float:
    return math.hypot(*map(_norm, arrays)) / math.sqrt(max(sum(map(len, arrays)), 1))


class Ledger:
    """A run's observations, in order."""

    def __init__(self, job: Job, run: Run) -> None:
        self._job = job
        self._run = run
        self._occurrences = Counter[str]()
        self.stock = None if job.side == Side.STOCK else Run.load(job.stock_folder)
        self._stocks = {each.key: each for each in self.stock.observations} if self.stock else {}

    def numbered(self, observation: Observation) -> Observation:
        """Tells it from the earlier ones of its name in its step."""
        first = observation.key
        observation.occurrence = self._occurrences[first]
        self._occurrences[first] += 1
        return observation

    def add(self, observation: Observation, reading: Reading, floor: float = 0) -> np.ndarray | None:
        """Returns stock's values on another side, if they fit. Elements below `floor` count as being that large."""
        observation.layout = reading.layout
        if len(reading.values) == 1 and "NaN" not in reading.layout:
            observation.number = float(reading.values[0])
        if self.stock is None:
            np.save(self._path(observation), reading.values, allow_pickle=False)
            self._run.observations.append(observation)
            return None
        if (stocks := self._stocks.get(observation.key)) is None:
            return None
        self._run.observations.append(observation)
        expected = np.load(self._path(observation), allow_pickle=False)
        if stocks.layout != reading.layout or expected.shape != reading.values.shape:
            observation.error = math.inf
            return None
        distance = _norm(reading.values, minus=expected)
        scale = max(_norm(expected), floor * math.sqrt(len(expected)))
        observation.error = distance / scale if scale else float(distance > 0)
        return expected

    def _path(self, observation: Observation) -> Path:
        name = xxhash.xxh3_128_hexdigest(observation.key.encode(errors="replace"))
        return self._job.stock_folder / f"{name}.npy"
