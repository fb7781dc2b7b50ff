"""The probe's gather family: random rows by width and working set, which is the roof of a sparse kernel."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from edgefuse.graph.layouts import address
from edgefuse.machine import loops
from edgefuse.machine.bandwidth import working_sets
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated

WIDTHS = (4, 16, 32, 64, 128, 256)
_PREFETCH_LINES = 64
_SPARE_IDS = 64  # for the prefetches past the last row
_BYTES_PER_THREAD = 16 << 20
_MAX_ROWS_PER_THREAD = 1 << 18


def cases(bench: Bench, sizes: Sequence[int], widths: Sequence[int]) -> Iterator[Case]:
    for width in widths or WIDTHS:
        for size in sizes or working_sets(bench.largest):
            if size >= 4 * width:
                yield _gather(bench, width, size)


def _gather(bench: Bench, width: int, size: int) -> Case:
    rows = size // (4 * width)
    parts = bench.threads or 16
    count = max(loops.UNROLLED, min(_BYTES_PER_THREAD // (4 * width), _MAX_ROWS_PER_THREAD) & -loops.UNROLLED)
    total = parts * count

    def prepare() -> list[Run]:
        # Launches go through the list in turn, or a few rows of a large table would stay in cache.
        turns = min(4, -(-rows // total))
        ids = np.random.default_rng(0).integers(0, rows, turns * total + _SPARE_IDS, np.int32)
        table = bench.floats(rows * width).view(rows, width)
        turn = itertools.count(1)
        if not bench.has_kernels:
            bags = torch.from_numpy(ids[:total]).to(bench.device).view(-1, loops.UNROLLED)
            return [repeated(functools.partial(torch.nn.functional.embedding_bag, bags, table, mode="sum"))]

        def launch(ahead: int) -> None:
            first = address(ids) + next(turn) % turns * total * ids.itemsize
            bench.launch((loops.gather, width, ahead), parts, table=table.data_ptr(), rows=first, count=count)

        distances = (0, max(4, _PREFETCH_LINES * 16 // max(width, 16))) if size > 256 << 10 else (0,)
        return [repeated(functools.partial(launch, ahead)) for ahead in distances]

    key = bench.key("gather", "rows", dtype="float32", bytes=size, width=width)
    return Case(key, "GB/s", total * width * 4, prepare)
