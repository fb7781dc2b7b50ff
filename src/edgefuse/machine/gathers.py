"""The gather family: random rows by width and working set, which is the roof of a sparse kernel."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from edgefuse.graph.layouts import address
from edgefuse.machine import loops
from edgefuse.machine.bandwidth import working_sets
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated

WIDTHS = (4, 16, 32, 64, 128, 256)
_AHEAD_LINES, _SPARE = 64, 64
_LAUNCH_BYTES, _MOST_ROWS = 16 << 20, 1 << 18  # for each thread


def cases(bench: Bench, sizes: Sequence[int], widths: Sequence[int]) -> Iterator[Case]:
    for width in widths or WIDTHS:
        for size in sizes or working_sets(bench.largest):
            if size >= 4 * width:
                yield _gather(bench, width, size)


def _gather(bench: Bench, width: int, size: int) -> Case:
    rows, parts = size // (4 * width), bench.threads or 16
    count = max(loops.UNROLLED, min(_LAUNCH_BYTES // (4 * width), _MOST_ROWS) & -loops.UNROLLED)
    total, random = parts * count, np.random.default_rng(0)

    def prepare() -> list[Run]:
        # Launches go through the list in turn, or a few rows of a large table would stay in cache.
        turns = min(4, -(-rows // total))
        ids = random.integers(0, rows, turns * total + _SPARE, np.int32)
        table, turn = bench.floats(rows * width).view(rows, width), [0]
        if not bench.has_kernels:
            bags = torch.from_numpy(ids[:total]).to(bench.device).view(-1, loops.UNROLLED)
            return [repeated(functools.partial(torch.nn.functional.embedding_bag, bags, table, mode="sum"))]

        def launch(ahead: int) -> None:
            turn[0] = (turn[0] + 1) % turns
            first = address(ids) + turn[0] * total * ids.itemsize
            bench.launch((loops.gather, width, ahead), parts, table=table.data_ptr(), rows=first, count=count)

        distances = (0, max(4, _AHEAD_LINES * 16 // max(width, 16)))[: 1 + (size > 256 << 10)]
        return [repeated(functools.partial(launch, ahead)) for ahead in distances]

    key = bench.key("gather", "rows", dtype="float32", bytes=size, width=width)
    return Case(key, "GB/s", total * width * 4, prepare)
