"""torch_cluster's functions on point clouds. A `batch` gives each point's cloud, and must be sorted.

They run on the CPU with torch's threads, whatever `num_workers` says, and the result is on the points' device.
The public functions are written so that TorchScript compiles them.
"""

import torch
from torch import Tensor

from edgefuse.extensions import library
from edgefuse.extensions.library import fake_edges, fake_labels, fake_subset, on_device_of, operator
from edgefuse.graph.geometry import clouds, farthest, neighbours
from edgefuse.graph.geometry.clouds import Clouds, EdgeOptions

_PAIR = "Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, int? batch_size"
_EDGE_OPTIONS = "bool skip_own_number, bool queries_first"


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs (point of y, point of x) for the k points of x nearest to each of y, nearest first, as (2, pairs).

    Of points equally near, the lower index comes first.
    """
    return batched_knn(x, y, batch_x, batch_y, batch_size, k, cosine, False, True)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An edge_index that leads to each point from its k nearest."""
    arguments = (x, x, batch, batch, batch_size, k, cosine, not loop, _is_reversed(flow))
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a whole block)
        if library.needs_no_dispatch(x, batch):
            return library.implementations["batched_knn"](*arguments)
    return batched_knn(*arguments)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Pairs (point of y, point of x) that are nearer than r, sorted, as (2, pairs).

    A point of y with more than `max_num_neighbors` keeps those with the lowest indices.
    """
    return batched_radius(x, y, batch_x, batch_y, batch_size, r, max_num_neighbors, ignore_same_index, True)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An edge_index that leads to each point from those that `radius` finds for it."""
    arguments = (x, x, batch, batch, batch_size, r, max_num_neighbors, not loop, _is_reversed(flow))
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a whole block)
        if library.needs_no_dispatch(x, batch):
            return library.implementations["batched_radius"](*arguments)
    return batched_radius(*arguments)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each point of x, the index of the nearest point of y."""
    return batched_nearest(x, y, batch_x, batch_y)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The indices of a `ratio` of each cloud's points, half by default, each the farthest from those before it.

    `ratio` may hold one number for each cloud. `ptr`, the clouds' bounds, takes the place of `batch`.
    """
    dtype = src.dtype if src.is_floating_point() else torch.float32
    if isinstance(ratio, Tensor):
        ratios = ratio
    else:
        ratios = torch.tensor(0.5 if ratio is None else ratio, dtype=dtype, device="cpu")
    if ptr is None:
        return batched_fps(src, batch, None, batch_size, ratios, random_start)
    pointers = ptr if isinstance(ptr, Tensor) else torch.tensor(ptr, device="cpu")
    return batched_fps(src, None, pointers, None, ratios, random_start)


def _is_reversed(flow: str) -> bool:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', but is '{flow}'")
    return flow == "target_to_source"


def _cloud_pair(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Clouds, Clouds]:
    of_x = clouds.from_batch(x, batch_x, "x", batch_size)
    of_y = of_x if y is x and batch_y is batch_x else clouds.from_batch(y, batch_y, "y", batch_size)
    if (batch_x is None) != (batch_y is None) and max(len(of_x.sizes), len(of_y.sizes)) > 1:
        raise ValueError("with several clouds, pass both batch_x and batch_y")
    return of_x, of_y


@operator(f"({_PAIR}, int k, bool cosine, {_EDGE_OPTIONS}) -> Tensor", fake_edges)
def batched_knn(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    k: int,
    cosine: bool,
    *options: bool,
) -> Tensor:
    pair = _cloud_pair(x, y, batch_x, batch_y, batch_size)
    return on_device_of(x, neighbours.nearest_neighbours(*pair, k, EdgeOptions(*options), cosine))


@operator(f"({_PAIR}, float r, int max_num_neighbors, {_EDGE_OPTIONS}) -> Tensor", fake_edges)
def batched_radius(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    r: float,
    limit: int,
    *options: bool,
) -> Tensor:
    pair = _cloud_pair(x, y, batch_x, batch_y, batch_size)
    return on_device_of(x, neighbours.neighbours_within(*pair, r, limit, EdgeOptions(*options)))


@operator("(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y) -> Tensor", fake_labels)
def batched_nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    queries, points = _cloud_pair(x, y, batch_x, batch_y, None)
    return on_device_of(x, neighbours.nearest_point(points, queries))


@operator(
    "(Tensor src, Tensor? batch, Tensor? ptr, int? batch_size, Tensor ratio, bool random_start) -> Tensor",
    fake_subset,
    is_random=True,
)
def batched_fps(
    src: Tensor,
    batch: Tensor | None,
    ptr: Tensor | None,
    batch_size: int | None,
    ratio: Tensor,
    random_start: bool,
) -> Tensor:
    points = (
        clouds.from_batch(src, batch, "src", batch_size)
        if ptr is None
        else clouds.from_pointers(src, ptr, "src")
    )
    return on_device_of(src, farthest.farthest_points(points, ratio, random_start))
