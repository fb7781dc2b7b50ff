"""Names and counts for the watch points in our own code. Each takes the result, then the call's arguments."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu.products import Projection
from edgefuse.backends.cpu.runner import Runner
from edgefuse.graph.content import is_owned
from edgefuse.graph.indices import as_array
from edgefuse.graph.layouts import Tiles
from edgefuse.ir.cost import cost
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import BITS
from edgefuse.profiler.recording.work import MISCOUNTS, Gather, Work, distinct_bytes, dtype_name

Named = tuple[str, Work]
_SAMPLED_ROWS = 64


def _sparse(out: Tensor, runner: Runner, *_: object) -> Named:
    task, layout = runner.task, runner.layout
    rows, edges = layout.rows if isinstance(layout, Tiles) else layout, len(layout.columns)
    counts, width = cost(task, rows.num_columns, rows.num_rows, edges), task.width * task.head_count
    dtype = task.arithmetic if task.result == BITS else task.result
    work = Work("sparse", counts.flops, counts.bytes - counts.written, counts.written, counts.bytes, dtype)
    work.shape, work.widths = (rows.num_columns, edges, width), frozenset([width])
    types = [
        stored
        for read, stored in zip(task.program.inputs, task.dtypes, strict=True)
        if read.wide and read.domain is Domain.SOURCE
    ]
    if types and edges:
        row_bytes = width * min(getattr(torch, dtype).itemsize for dtype in types) / len(runner.passes)
        work.gather = Gather(layout.columns, row_bytes, len(runner.passes), len(types))
    return f"edgefuse {task.name}", work


def _product(
    inputs: Sequence[Tensor], alike: Sequence[Tensor], sparse: bool, read: int, written: int
) -> Work:
    """`alike` are the results, or their gradients. Skipped zeros are no work: their share is that of some rows."""
    (rows, width), depth = alike[0].shape, sum(x.shape[1] for x in inputs)
    sample = as_array(inputs[0].detach())[:: max(1, rows // _SAMPLED_ROWS)] if sparse else None
    share = 1 if sample is None else np.count_nonzero(sample != 0) / sample.size
    flops, read = 2 * rows * depth * width * len(alike) * share, read + sum(map(distinct_bytes, inputs))
    widths = frozenset([width, *(x.shape[1] for x in inputs)])
    return Work(
        "our product", flops, read, written, read + written, shape=(rows, depth, width), widths=widths
    )


def _multiply(
    outs: list[Tensor], inputs: list[Tensor], projections: list[Projection], sparse: bool = False
) -> Named:
    read = sum(weight.nbytes for weights, _ in projections for weight in weights)
    work = _product(inputs, outs, sparse, read, sum(out.nbytes for out in outs))
    return "edgefuse linear" + ", skipping zeros" * sparse, work


def _correlate(
    outs: list[tuple[Tensor, Tensor]], gradients: list[Tensor], x: Tensor, sparse: bool = False
) -> Named:
    read, written = sum(map(distinct_bytes, gradients)), sum(out.nbytes for out, _ in outs)
    return "edgefuse weight gradient" + ", skipping zeros" * sparse, _product(
        [x], gradients, sparse, read, written
    )


def _mask(out: Tensor, x: Tensor, mask: Tensor, _: Tensor, inplace: bool = False) -> Named:
    read = x.nbytes + mask.nbytes
    work = Work("other", x.numel(), read, x.nbytes, read + x.nbytes * (not inplace), dtype_name(x.dtype))
    work.widths = frozenset(x.shape[1:])
    return "edgefuse dropout", work


def _check(_: object, tensor: Tensor) -> Named:
    size = 0 if is_owned(tensor) else tensor.nbytes
    return "edgefuse content check", Work("check", read=size, held=size)


def _arrange(_: object, runner: Runner, values: Tensor, *__: object) -> Named:
    size = values.nbytes if values.requires_grad else 0  # others are arranged once
    return "edgefuse arranging weights", Work("check", read=2 * size, written=size, held=3 * size)


def _exchange(parts: list[Tensor], pending: Any) -> Named:
    group = pending.group
    size = sum(part.nbytes for rank, part in enumerate(parts) if rank != group.rank)
    work = Work("all_to_all", read=size, held=size, workers=group.size, link_rate=group.best_rate)
    work.in_flight = max([time.perf_counter() - pending.started, *pending.transfers])
    return f"edgefuse exchange of {pending.label}", work if group.size > 1 else Work("view")


def _keyed_mask(out: Tensor, x: Tensor, *_: object) -> Named:
    work = Work("other", x.numel(), x.nbytes, x.nbytes, 2 * x.nbytes, dtype_name(x.dtype))
    return "edgefuse dropout", work


def _grouped(
    name: str, results: tuple[Tensor, Tensor | None], src: Tensor, index: Tensor, *_: object
) -> Named:
    read, written = src.nbytes + index.nbytes, sum(out.nbytes for out in results if out is not None)
    flops = max(src.numel(), results[0].numel())
    return f"edgefuse {name}", Work("other", flops, read, written, read + written, dtype_name(src.dtype))


POINTS: dict[str, Callable[..., Named]] = {
    "sparse": _sparse,
    "multiply": _multiply,
    "correlate": _correlate,
    "mask": _mask,
    "keyed mask": _keyed_mask,
    "exchange": _exchange,
    **{name: functools.partial(_grouped, name) for name in ("scatter", "segment", "spread")},
    # Two words of the generator an element, at about 14 integer operations each.
    "draw": lambda out, count, *_: (
        "edgefuse dropout mask",
        Work("our random", 28 * count, 0, count / 8, count / 8),
    ),
    "check": _check,
    "arrange": _arrange,
    "prepare": lambda *_, **__: ("edgefuse preparing the graph", Work("setup")),
    "sample": lambda *_: ("edgefuse sampling neighbours", Work("uncounted")),
    "gather": lambda out, *_: (
        "edgefuse gathering a batch",
        Work("other", 0, out.nbytes, out.nbytes, 2 * out.nbytes),
    ),
    "compile": lambda *_: ("edgefuse compiling", Work("setup")),
}


def describe(label: str, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
    try:
        return POINTS[label](out, *args, **kwargs)
    except MISCOUNTS:
        return f"edgefuse {label}", Work("uncounted")
