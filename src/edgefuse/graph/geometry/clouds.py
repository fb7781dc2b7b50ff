"""A batch of point clouds on the host, validated. The searches and the sampling take their input in this form."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import GraphError
from edgefuse.graph.indices import INT32_LIMIT, as_array, as_vector, checked_pointers

_FIT_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Clouds:
    points: np.ndarray  # (points, width), contiguous, float32 or float64
    pointers: np.ndarray  # our own, int64: cloud i is `points[pointers[i] : pointers[i + 1]]`
    sizes: np.ndarray
    largest: int

    @classmethod
    def of(cls, points: np.ndarray, pointers: np.ndarray) -> "Clouds":
        sizes = pointers[1:] - pointers[:-1]
        largest = len(points) if len(sizes) == 1 else int(sizes.max(initial=0))
        if largest > INT32_LIMIT:
            raise ValueError(f"a cloud can have at most {INT32_LIMIT} points, but one has {largest}")
        return cls(points, pointers, sizes, largest)

    def extended(self, count: int) -> "Clouds":
        """With empty clouds at the end, so that there are at least `count`."""
        missing = count - len(self.sizes)
        return self if missing <= 0 else Clouds.of(self.points, np.pad(self.pointers, (0, missing), "edge"))


@dataclass(frozen=True)
class EdgeOptions:
    skip_own_number: bool = False  # never pair query i with point i
    queries_first: bool = True  # which row of the result holds the queries


def coordinates(x: Tensor, name: str) -> np.ndarray:
    """One row for each point. Half precision becomes float32, and integers float64."""
    if x.dim() == 0 or x.is_complex() or x.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense tensor of real points, but is {x.layout} {x.dtype} of shape {tuple(x.shape)}"
        )
    if x.dtype not in (torch.float32, torch.float64):
        x = x.detach().cpu().to(torch.float32 if x.dtype in _FIT_FLOAT32 else torch.float64)
    array = np.ascontiguousarray(as_array(x))
    if array.ndim != 2:
        array = array.reshape(len(array), math.prod(array.shape[1:]))
    if len(array) and not array.shape[1]:
        raise ValueError(f"the points of {name} have no coordinates: its shape is {tuple(x.shape)}")
    return array


def from_pointers(x: Tensor, pointers: Any, name: str) -> Clouds:
    """Without pointers, all points form one cloud."""
    points = coordinates(x, name)
    if pointers is None:
        return Clouds.of(points, np.array([0, len(points)], np.int64))
    return Clouds.of(points, checked_pointers(pointers, len(points), f"the batch's pointers into {name}"))


def from_batch(x: Tensor, batch: Tensor | None, name: str, batch_size: int | None = None) -> Clouds:
    """`batch` gives each point's cloud, and is sorted."""
    if batch is None:
        return from_pointers(x, None, name)
    points = coordinates(x, name)
    pointers = batch_pointers(batch, batch_size, f"the batch of {name}")
    if len(batch) != len(points):
        raise GraphError(f"{name} has {len(points)} points, but its batch has {len(batch)} entries")
    return Clouds.of(points, pointers)


def batch_pointers(batch: Tensor, batch_size: int | None, name: str) -> np.ndarray:
    if batch.is_floating_point() and batch.frac().eq(0).all():  # torch-cluster takes `torch.zeros(n)`
        batch = batch.long()
    labels = as_vector(batch, name).astype(np.int64)
    falls = labels[1:] < labels[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise GraphError(
            f"{name} is not sorted: it falls from {labels[at]} to {labels[at + 1]} at entry {at}; "
            "sort the points by cloud"
        )
    first, last = (int(labels[0]), int(labels[-1])) if len(labels) else (0, -1)
    count = last + 1 if batch_size is None else batch_size
    if first < 0 or last >= count:
        raise GraphError(f"{name} runs from {first} to {last}, but there are {count} clouds, numbered from 0")
    return labels.searchsorted(np.arange(count + 1)).astype(np.int64, copy=False)


def paired(x: Clouds, y: Clouds) -> tuple[Clouds, Clouds]:
    """`x` and `y` with the same number of clouds and the same dtype."""
    if x is y:
        return x, y
    if x.points.shape[1] != y.points.shape[1] and len(x.points) and len(y.points):
        raise ValueError(f"x has {x.points.shape[1]} coordinates a point, but y has {y.points.shape[1]}")
    if x.points.dtype != y.points.dtype:
        x, y = (Clouds.of(each.points.astype(np.float64, copy=False), each.pointers) for each in (x, y))
    return x.extended(len(y.sizes)), y.extended(len(x.sizes))


def directions(clouds: Clouds) -> Clouds:
    """The points at unit length, where distance ranks as cosine distance does. A zero point becomes NaN."""
    points = clouds.points.astype(np.float64)
    with np.errstate(all="ignore"):
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    return Clouds.of(points.astype(clouds.points.dtype), clouds.pointers)


def pointers_of(counts: np.ndarray) -> np.ndarray:
    pointers = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=pointers[1:])
    return pointers
