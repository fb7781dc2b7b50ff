"""The name and the work of each of edgefuse's own kernels, for the recorder.

`POINTS` has a function for each label of `core.watch`. It takes the kernel's result, then the call's arguments.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu.adam import Tensors
from edgefuse.backends.cpu.products import Projection
from edgefuse.backends.cpu.runner import Runner
from edgefuse.graph.content import is_owned
from edgefuse.graph.indices import as_array
from edgefuse.graph.layouts import Rows, Tiles
from edgefuse.graph.relations import Pairs
from edgefuse.graph.row_index import RowIndex
from edgefuse.graph.sampling import hops, negatives
from edgefuse.graph.topology import Topology
from edgefuse.ir.cost import Cost, cost, matmul_flops, stage_cost
from edgefuse.ir.expressions import Domain, Expr, walk
from edgefuse.ir.primitives import Data, MatMul, Outer, Scatter
from edgefuse.ir.program import BITS
from edgefuse.profiler.recording.work import COUNTING_ERRORS, Gather, Kind, Work, distinct_bytes, dtype_name
from edgefuse.runtime.replay import Extent, leaves_of, sizes_of

NamedWork = tuple[str, Work]
_SAMPLED_ROWS = 64
_SAMPLED_IDS = 4096
_OPERATIONS_PER_DRAW = 28  # two words of the generator, at about 14 integer operations each
_OPERATIONS_PER_ADAM_UPDATE = 13


def _work(kind: Kind, counts: Cost, dtype: str = "float32", **fields: Any) -> Work:
    read = counts.bytes - counts.written
    return Work(kind, counts.flops, read, counts.written, counts.bytes, dtype, **fields)


def _sparse(out: Tensor, runner: Runner, *_: object) -> NamedWork:
    task = runner.task
    rows = runner.layout.rows if isinstance(runner.layout, Tiles) else runner.layout
    edges = len(rows.columns)
    width = task.width * task.head_count
    counts = cost(task, rows.num_columns, rows.num_rows, edges)
    dtype = task.arithmetic if task.result == BITS else task.result
    work = _work(
        Kind.OUR_SPARSE, counts, dtype, shape=(rows.num_columns, edges, width), widths=frozenset([width])
    )
    item_sizes = [
        getattr(torch, stored).itemsize
        for read, stored in zip(task.program.inputs, task.dtypes, strict=True)
        if read.wide and read.domain is Domain.SOURCE
    ]
    if item_sizes and edges:
        row_bytes = width * min(item_sizes) / len(runner.passes)
        work.gather = Gather(runner.layout.columns, row_bytes, len(runner.passes), len(item_sizes))
    return task.name, work


def _product(
    name: str, inputs: Sequence[Tensor], results: Sequence[Tensor], sparse: bool, read: int, written: int
) -> NamedWork:
    """`results` are the outputs or their gradients. Skipped zeros are no work; a sample of rows gives their share."""
    rows, width = results[0].shape
    depth = sum(x.shape[1] for x in inputs)
    flops = matmul_flops(rows, depth, width * len(results))
    if sparse:
        sample = as_array(inputs[0].detach())[:: max(1, rows // _SAMPLED_ROWS)]
        flops = flops * int(np.count_nonzero(sample != 0)) // sample.size
        name += ", skipping zeros"
    counts = Cost(flops, read + sum(map(distinct_bytes, inputs)) + written, written)
    widths = frozenset([width, *(x.shape[1] for x in inputs)])
    return name, _work(Kind.OUR_PRODUCT, counts, shape=(rows, depth, width), widths=widths)


def _linear(
    outs: list[Tensor], inputs: list[Tensor], projections: list[Projection], sparse: bool = False, *_: float
) -> NamedWork:
    read = sum(weight.nbytes for weights, _ in projections for weight in weights)
    return _product("linear", inputs, outs, sparse, read, sum(out.nbytes for out in outs))


def _weight_gradient(
    outs: list[tuple[Tensor, Tensor]], gradients: list[Tensor], x: Tensor, sparse: bool = False
) -> NamedWork:
    read = sum(map(distinct_bytes, gradients))
    return _product("weight gradient", [x], gradients, sparse, read, sum(out.nbytes for out, _ in outs))


def _typed_product(
    name: str, pairs: Pairs, weight: Tensor, rows: Sequence[Tensor], written: int
) -> NamedWork:
    """`weight` is the weight or its gradient, and `rows` are the matrices on the sources and on the targets."""
    _, blocks, depth, width = weight.shape
    flops = blocks * (matmul_flops(len(pairs.targets), depth, width) + 2 * len(pairs.sources) * depth)
    moved = sum(each.nbytes for each in pairs.arguments.values()) + sum(map(distinct_bytes, (weight, *rows)))
    shape = (len(pairs.targets), depth, blocks * width)
    widths = frozenset([blocks * depth, blocks * width])
    return name, _work(Kind.OUR_PRODUCT, Cost(flops, moved, written), shape=shape, widths=widths)


def _typed_linear(out: Tensor, pairs: Pairs, x: Tensor, weight: Tensor, *_: object) -> NamedWork:
    return _typed_product("typed linear", pairs, weight, [x, out], out.nbytes)


def _typed_weight_gradient(out: Tensor, pairs: Pairs, x: Tensor, gradient: Tensor, _: int) -> NamedWork:
    return _typed_product("typed weight gradient", pairs, out, [x, gradient], out.nbytes)


def _stage(outs: list[Tensor], count: int, wanted: Any, nodes: list[Expr]) -> NamedWork:
    counts = stage_cost(count, nodes, sum(out.nbytes for out in outs))
    products = any(isinstance(node, MatMul | Outer) for node in nodes)
    widths = frozenset(node.width for node in nodes if node.wide)
    work = _work(Kind.OUR_PRODUCT if products else Kind.OTHER, counts, widths=widths)
    work.gather = _costliest_gather(count, nodes)
    return "stage", work


def _costliest_gather(count: int, nodes: list[Expr]) -> Gather | None:
    """A scatter reads rows as a gather does. An index that is in order costs little, however wide its rows are."""
    row_bytes: dict[RowIndex, list[int]] = defaultdict(list)
    for leaf in (node.materialised or node for node in nodes):
        if isinstance(leaf, Data) and leaf.index is not None:
            row_bytes[leaf.index].append(leaf.width * leaf.values.itemsize)
        elif isinstance(leaf, Scatter):
            for index in {each for each in leaf.indices if isinstance(each, RowIndex)}:
                row_bytes[index].append(4 * leaf.width)
    if not row_bytes:
        return None
    index = max(row_bytes, key=lambda each: (_is_shuffled(each.array[:count]), sum(row_bytes[each])))
    widest = max(row_bytes[index])
    return Gather(index.array[:count], widest, tables=sum(row_bytes[index]) // widest)


def _is_shuffled(ids: np.ndarray) -> bool:
    return bool((np.diff(ids[:_SAMPLED_IDS]) < 0).any())


def _replay(
    outs: list[Tensor] | None, outputs: tuple[Expr, ...], extent: Extent, tensors: Sequence[Any], _: int
) -> NamedWork:
    if outs is None:  # torch's own ops will run instead
        return "stage", Work(Kind.UNCOUNTED)
    name, work = _stage(outs, sizes_of(extent)[0], outputs, walk(*outputs))
    arguments = {id(tensor): tensor for tensor in (tensors[leaf.position] for leaf in leaves_of(outputs))}
    read = sum(map(distinct_bytes, arguments.values()))
    work.read += read
    work.working_set += read
    return name, work


def _dropout(out: Tensor, x: Tensor, mask: Tensor, _: float, inplace: bool = False) -> NamedWork:
    counts = Cost(x.numel(), 2 * x.nbytes + mask.nbytes, x.nbytes)
    work = _work(Kind.OTHER, counts, dtype_name(x.dtype), widths=frozenset(x.shape[1:]))
    if inplace:
        work.working_set = work.read
    return "dropout", work


def _keyed_dropout(out: Tensor, x: Tensor, *_: object) -> NamedWork:
    return "dropout", _work(Kind.OTHER, Cost(x.numel(), 2 * x.nbytes, x.nbytes), dtype_name(x.dtype))


def _dropout_mask(out: object, count: int, *_: object) -> NamedWork:
    return "dropout mask", Work(Kind.OUR_RANDOM, _OPERATIONS_PER_DRAW * count, 0, count / 8, count / 8)


def _adam(_: object, tensors: Tensors, *__: object) -> NamedWork:
    return "Adam step", _adam_work(sum(map(Tensor.numel, tensors.parameters)))


def _sparse_adam(_: object, tables: object, rows: object, gradient: Tensor, *__: object) -> NamedWork:
    return "SparseAdam step", _adam_work(gradient.numel())


def _adam_work(count: int) -> Work:
    work = _work(Kind.OTHER, Cost(_OPERATIONS_PER_ADAM_UPDATE * count, 7 * 4 * count, 3 * 4 * count))
    work.working_set = work.read  # it writes in place
    return work


def _content_check(_: object, tensor: Tensor) -> NamedWork:
    return "content check", _work(Kind.BOOKKEEPING, Cost(0, 0 if is_owned(tensor) else tensor.nbytes, 0))


def _weight_permutation(_: object, runner: Runner, values: Tensor, *__: object) -> NamedWork:
    size = values.nbytes if values.requires_grad else 0  # constant weights are permuted only once
    return "arranging weights", _work(Kind.BOOKKEEPING, Cost(0, 3 * size, size))


def _exchange(parts: list[Tensor], pending: Any) -> NamedWork:
    group = pending.comm
    name = f"exchange of {pending.label}"
    if group.size == 1:
        return name, Work(Kind.VIEW)
    size = sum(part.nbytes for rank, part in enumerate(parts) if rank != group.rank)
    work = _work(Kind.COLLECTIVE, Cost(0, size, 0), collective="all_to_all", workers=group.size)
    work.link_rate = group.best_rate
    work.in_flight = max([time.perf_counter() - pending.started, *pending.transfers])
    return name, work


def _scatter(
    name: str, results: tuple[Tensor, Tensor | None], src: Tensor, index: Tensor, *_: object
) -> NamedWork:
    written = sum(out.nbytes for out in results if out is not None)
    counts = Cost(max(src.numel(), results[0].numel()), src.nbytes + index.nbytes + written, written)
    return name, _work(Kind.OTHER, counts, dtype_name(src.dtype))


def _preparation(out: object, *args: Any, **_: object) -> NamedWork:
    """Building a layout reads one set of indices and writes another. The steps between those move nothing."""
    read = sum(each.nbytes for each in args if isinstance(each, np.ndarray | Tensor | Rows))
    if isinstance(out, Rows):
        written = out.nbytes
    elif read and out is None and isinstance(args[0], Topology):
        written = 2 * args[0].num_edges * args[0].index_dtype.itemsize
    else:
        read = written = 0
    return "preparing the graph", _work(Kind.SETUP, Cost(0, read + written, written), is_guess=True)


def _neighbours(out: hops.Subgraph, *_: object) -> NamedWork:
    positions = sum(edges.positions.numel() for edges in out.edges.values())
    written = 3 * 8 * positions + sum(nodes.nbytes for nodes in out.nodes.values())  # two ends and a position
    return "sampling neighbours", _work(
        Kind.OUR_RANDOM, Cost(0, 4 * positions + written, written), is_guess=True
    )


def _negatives(out: Any, request: object, *keys: Any) -> NamedWork:
    """A draw reads the edges and writes pairs, and a look-up reads its keys."""
    read = request.edges.nbytes if isinstance(request, negatives.Request) else keys[0].nbytes
    return "sampling negative edges", _work(
        Kind.OUR_RANDOM, Cost(0, read + out.nbytes, out.nbytes), is_guess=True
    )


POINTS: dict[str, Callable[..., NamedWork]] = {
    "sparse": _sparse,
    "stage": _stage,
    "replay": _replay,
    "multiply": _linear,
    "weight gradient": _weight_gradient,
    "typed multiply": _typed_linear,
    "typed weight gradient": _typed_weight_gradient,
    "mask": _dropout,
    "keyed mask": _keyed_dropout,
    "exchange": _exchange,
    **{name: functools.partial(_scatter, name) for name in ("scatter", "segment", "spread")},
    "draw": _dropout_mask,
    "adam": _adam,
    "sparse adam": _sparse_adam,
    "negatives": _negatives,
    "check": _content_check,
    "arrange": _weight_permutation,
    "prepare": _preparation,
    "sample": _neighbours,
    "gather": lambda out, *_: ("gathering a batch", _work(Kind.OTHER, Cost(0, 2 * out.nbytes, out.nbytes))),
    "compile": lambda *_: ("compiling", Work(Kind.SETUP)),
}


def describe(label: str, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NamedWork:
    try:
        name, work = POINTS[label](out, *args, **kwargs)
    except COUNTING_ERRORS:
        name = label
        work = Work(Kind.UNCOUNTED)
    work.is_ours = True
    return f"edgefuse {name}", work
