"""Ops with the arguments of pyg-lib's, which PyG 2.8 calls as `torch.ops.pyg.*`. A `ptr` gives the clouds' bounds."""

import torch
from torch import Tensor

from edgefuse.extensions.library import fake_edges, fake_labels, fake_subset, on_device_of, operator
from edgefuse.graph.geometry import clouds, farthest, neighbours
from edgefuse.graph.geometry.clouds import Clouds, EdgeOptions

_PAIR = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"


def _cloud_pair(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> tuple[Clouds, Clouds]:
    """Without `ptr_x`, pyg-lib takes each side as one cloud."""
    of_x = clouds.from_pointers(x, ptr_x, "x")
    if y is x and ptr_y is ptr_x:
        return of_x, of_x
    if ptr_y is None and len(of_x.sizes) > 1:
        raise ValueError("with several clouds, pass both batch_x and batch_y")
    return of_x, clouds.from_pointers(y, None if ptr_x is None else ptr_y, "y")


@operator(f"({_PAIR}, int k=1, bool cosine=False, int num_workers=1) -> Tensor", fake_edges)
def knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    pair = _cloud_pair(x, y, ptr_x, ptr_y)
    return on_device_of(x, neighbours.nearest_neighbours(*pair, k, EdgeOptions(), cosine))


@operator(
    f"({_PAIR}, float r=1.0, int max_num_neighbors=32, int num_workers=1, bool ignore_same_index=False) -> Tensor",
    fake_edges,
)
def radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    options = EdgeOptions(skip_own_number=ignore_same_index)
    pair = _cloud_pair(x, y, ptr_x, ptr_y)
    return on_device_of(x, neighbours.neighbours_within(*pair, r, max_num_neighbors, options))


@operator(f"({_PAIR}) -> Tensor", fake_labels)
def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    queries, points = _cloud_pair(x, y, ptr_x, ptr_y)
    return on_device_of(x, neighbours.nearest_point(points, queries))


@operator(
    "(Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True) -> Tensor", fake_subset, is_random=True
)
def fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    points = clouds.from_pointers(src, ptr, "x")
    return on_device_of(src, farthest.farthest_points(points, ratio, random_start))


def _fake_pointers(batch: Tensor, size: int | None = None) -> Tensor:
    return fake_subset(batch) if size is None else batch.new_empty(size + 1, dtype=torch.long)


@operator("(Tensor index, SymInt? size=None) -> Tensor", _fake_pointers)
def batch_pointers(batch: Tensor, size: int | None = None) -> Tensor:
    """As PyG's `index2ptr`, but checked: that one silently gives wrong clouds for a strided or unsorted batch."""
    return on_device_of(batch, clouds.batch_pointers(batch, size, "the batch"))
