"""Farthest point sampling: each point taken is the one farthest from all that were taken before."""

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.geometry.clouds import Clouds, pointers_of
from edgefuse.graph.geometry.tiles import TILE, Tiles, least_lane, run_unrolled, squared_distances
from edgefuse.graph.indices import as_array
from edgefuse.jit.calls import Arguments, Builder

_LANES = 8


def farthest_points(clouds: Clouds, ratio: Tensor | float, random_start: bool) -> np.ndarray:
    """The indices of ceil(ratio * size) points of each cloud. Of points equally far, the first is taken."""
    counts = _sample_sizes(clouds, ratio)
    if not np.isfinite(clouds.points).all():
        point = int(np.isfinite(clouds.points).all(1).argmin())
        raise ValueError(f"fps needs finite coordinates, but point {point} is {clouds.points[point]}")
    starts = np.zeros(len(counts), np.int64)
    if random_start:
        fractions = as_array(torch.rand(len(counts), dtype=torch.float64, device="cpu"))
        starts = np.minimum((fractions * clouds.sizes).astype(np.int64), clouds.sizes - 1)
    offsets = pointers_of(counts)
    taken = np.empty(offsets[-1], np.int64)
    if len(taken):
        tiles = Tiles(clouds)
        tiles.fill(by_ids=False)
        gaps = np.where(np.isnan(tiles.coordinates[:, 0]), -1, np.inf).astype(clouds.points.dtype, order="C")
        arguments = {
            "starts": starts,
            "offsets": offsets,
            "taken": taken,
            "gaps": gaps,
            "clouds": len(counts),
        }
        run_unrolled(_sample, tiles.arguments | arguments)
    return taken


def _sample_sizes(clouds: Clouds, ratio: Tensor | float) -> np.ndarray:
    """In float32 as torch-cluster and pyg-lib compute them, so that they round up alike."""
    ratios = torch.as_tensor(ratio, dtype=None if isinstance(ratio, Tensor) else torch.float32, device="cpu")
    if ratios.dim() > 1 or ratios.numel() not in (1, len(clouds.sizes)):
        raise ValueError(
            f"ratio must be one number or one for each of {len(clouds.sizes)} clouds, "
            f"but has shape {tuple(ratios.shape)}"
        )
    if not ((ratios >= 0) & (ratios <= 1)).all():
        raise ValueError(f"ratio must be between 0 and 1, but is {ratio}")
    return as_array((torch.from_numpy(clouds.sizes).float() * ratios).ceil().long())


def _sample(k: Builder, args: Arguments, unrolled: int) -> None:
    """The gaps are each point's squared distance to the nearest one taken, and -1 where a tile has no point."""
    width = unrolled or args.width
    with k.claim(args.clouds) as cloud:
        first_point = args.pointers[cloud]
        tile_count = args.first_tiles[cloud + 1] - args.first_tiles[cloud]
        tiles = args.tiles + args.first_tiles[cloud] * width * TILE
        gaps = args.gaps + args.first_tiles[cloud] * TILE
        latest = k.variable(args.starts[cloud])
        with k.span(args.offsets, cloud) as turn:
            args.taken[turn] = first_point + latest.value
            point = args.points + (first_point + latest.value) * width
            # Each lane keeps its largest gap, and the first tile in which it saw that.
            largest = k.variable(k.constant(-1, gaps.dtype).broadcast(_LANES))
            seen_in = k.variable(k.constant(0, "word").broadcast(_LANES))
            number = k.variable(seen_in.value)
            with k.loop(0, tile_count) as tile:
                old = (gaps + tile * TILE).load(TILE, TILE)
                new = squared_distances(k, width, tiles + tile * width * TILE, point).at_most(old)
                (gaps + tile * TILE).store(new, TILE)
                top = new.pick(list(range(_LANES)))
                for start in range(_LANES, TILE, _LANES):
                    top = new.pick(list(range(start, start + _LANES))).at_least(top)
                seen_in.value = (top > largest.value).select(number.value, seen_in.value)
                largest.value = top.at_least(largest.value)
                number.value += 1
            farthest = -least_lane(-largest.value)
            candidates = largest.value.equals(farthest).select(seen_in.value, 2**31 - 1)
            first_seen = least_lane(candidates).unsigned()
            lanes = (gaps + first_seen * TILE).load(TILE, TILE).equals(farthest).packed()
            latest.value = first_seen * TILE + lanes.lowest_bit()
