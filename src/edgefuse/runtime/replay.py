"""Runs the outputs of a stage graph on the CPU. They are scheduled once, so a call only passes addresses and sizes."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory, partial_sums, products, recycling
from edgefuse.backends.cpu.partial_sums import MIN_PARALLEL_FLOATS, Sums
from edgefuse.backends.cpu.stage_runner import StageRunner, panels_for
from edgefuse.backends.cpu.whole_graphs import WholeGraphRunner
from edgefuse.core import watch
from edgefuse.graph.edge_ends import EdgeEnds
from edgefuse.ir.expressions import Expr, walk
from edgefuse.ir.primitives import ColumnSum, Outer, Scatter
from edgefuse.ir.stage import padded_width
from edgefuse.ir.stage_graph import Leaf, Weight
from edgefuse.jit.compiler import compiled
from edgefuse.passes.stage_graphs import END_SLOTS, LoweredGraph, scale_of
from edgefuse.runtime.stages import start_scatter

_SEGMENTS = (32, 16, 8)
_MIN_SEGMENTS = 4
_MIN_SEGMENT_ROWS = 192
_MIN_SEGMENT_ROWS_FOR_OUTER = 768  # so that clearing its sums and adding them up costs little
_MIN_RECYCLED_BYTES = 1 << 20  # when a step has freed many of these, the allocator returns them to the system
_PLAIN = (Tensor, torch.nn.Parameter)
_this_thread = threading.local()


# The rows of one call: the edges of a graph, or a plain count.
Extent = EdgeEnds | int


@functools.cache
def leaves_of(outputs: tuple[Expr, ...]) -> tuple[Any, ...]:
    return tuple(node for node in walk(*outputs) if isinstance(node, Leaf | Weight))


def sizes_of(extent: Extent) -> tuple[int, int]:
    """Its rows and its nodes."""
    return (extent.count, extent.nodes) if isinstance(extent, EdgeEnds) else (extent, 0)


def plain_address(tensor: Tensor) -> int:
    """Where the elements of a dense tensor on the CPU are, or 0 if its memory is not all there is to it."""
    try:
        is_plain = type(tensor) in _PLAIN and tensor.is_cpu and not (tensor.is_neg() or tensor.is_nested)
        return tensor.data_ptr() if is_plain else 0
    except RuntimeError:  # it has no storage
        return 0


@watch.point("replay")
def replay(
    outputs: tuple[Expr, ...], extent: Extent, tensors: Sequence[Any], public: int
) -> list[Tensor] | None:
    """None unless each tensor is plain and fits its leaf, which is the last check before generated code.

    The first `public` outputs go to the program, and so get memory that it can resize. Raises CompileError.
    """
    count, nodes = sizes_of(extent)
    copies = []
    addresses = {}
    strides = []
    for leaf in leaves_of(outputs):
        tensor = tensors[leaf.position]
        if not (address := plain_address(tensor)) or tensor.dtype is not torch.float32:
            return None
        if tensor.shape != leaf.shape_for(count, nodes):
            return None
        steps = tensor.stride()
        if steps[-1] != 1 and leaf.wide and type(leaf) is Leaf:
            copies.append(tensor.contiguous())
            address = copies[-1].data_ptr()
            steps = copies[-1].stride()
        addresses[leaf] = address
        strides.append(steps)
    return _scheduled(outputs, tuple(strides)).run(extent, addresses, public)


def _workspace(floats: int) -> int:
    """The address of this thread's memory for packed weights and partial sums. Fresh pages would be costly."""
    held = getattr(_this_thread, "workspace", None)
    if held is None or held.numel() < floats:
        held = _this_thread.workspace = memory.empty((floats,), torch.float32)
    return held.data_ptr()


def _sums_of(value: Expr) -> Sums | None:
    return partial_sums.sums_of(value, scale_of(value) if isinstance(value, Outer) else 1.0)


class _Scheduled:
    """Its workspace holds the packed weights, and then the partial sums."""

    def __init__(self, outputs: tuple[Expr, ...], strides: tuple[tuple[int, ...], ...]) -> None:
        steps = dict(zip(leaves_of(outputs), strides, strict=True))
        self._allocators = list(map(_allocator, outputs))
        self._graph = LoweredGraph(outputs, steps)
        self._runner = StageRunner(self._graph.stage)
        self._scatters = {at: value for at, value in enumerate(outputs) if isinstance(value, Scatter)}
        self._whole_graphs = WholeGraphRunner(self._graph.stage) if self._scatters else None
        self._starts: list[int] = []  # of each packed factor, in floats
        self._matrices: list[tuple[Expr, tuple[int, ...]]] = []  # each with its record for `products.pack`
        self._packed_floats = 0
        for weight, bias in self._graph.factors:
            self._add_factor(weight, bias, steps)
        self._sums = {at: sums for at, value in enumerate(outputs) if (sums := _sums_of(value))}
        self._segment_floats = sum(each.floats for each in self._sums.values())
        self._add_segments = self._sums and compiled(partial_sums.add_segments, tuple(self._sums.values()))
        self._clear = compiled(partial_sums.clear)
        self._transposed = [
            at for at, value in enumerate(outputs) if isinstance(value, Outer) and value.is_transposed
        ]
        has_outer = any(isinstance(value, Outer) for value in outputs)
        self._min_segment_rows = _MIN_SEGMENT_ROWS_FOR_OUTER if has_outer else _MIN_SEGMENT_ROWS
        self._has_ends = any(isinstance(node, Scatter) or node.domain in END_SLOTS for node in walk(*outputs))

    def _add_factor(self, weight: Weight, bias: Leaf | None, steps: dict[Any, tuple[int, ...]]) -> None:
        depth = weight.depth_of_product
        into = products.Packing(panels_for(weight.width), weight.width, depth + 1, self._packed_floats)
        row_step, column_step = steps[weight] if weight.is_transposed else steps[weight][::-1]
        self._matrices.append((weight, into.record(0, depth, row_step, column_step)))
        if bias is not None:
            self._matrices.append((bias, into.record(depth, 1, 0, 1)))
        self._starts.append(self._packed_floats)
        self._packed_floats += padded_width(into.floats)

    def run(self, extent: Extent, given: dict[Expr, int], public: int) -> list[Tensor]:
        """The segments fix the order of a total's sums, so their number depends on the shapes alone."""
        count, nodes = sizes_of(extent)
        most = count // self._min_segment_rows
        segments = next((each for each in _SEGMENTS if each <= most), _MIN_SEGMENTS)
        floats = self._packed_floats + segments * self._segment_floats
        workspace = _workspace(floats)
        is_parallel = floats >= MIN_PARALLEL_FLOATS
        if floats:
            self._clear.share(is_parallel, {"start": workspace, "lines": floats // 16})
        if self._matrices:
            records = [number for leaf, record in self._matrices for number in (given[leaf], *record)]
            products.pack(records, workspace, self._packed_floats >= MIN_PARALLEL_FLOATS)
        outs = [allocate(count, nodes, at < public) for at, allocate in enumerate(self._allocators)]
        results = list(map(Tensor.data_ptr, outs))
        free = workspace + 4 * self._packed_floats
        for_adding = {"start": free, "segments": segments}
        for number, (at, sums) in enumerate(self._sums.items()):
            for_adding[str(number)] = results[at]
            results[at] = free
            free += 4 * segments * sums.floats
        addresses = list(extent.addresses) if self._has_ends else [0, 0]  # type: ignore[union-attr]
        addresses.extend(map(given.__getitem__, self._graph.leaves))
        addresses += [workspace + 4 * start for start in self._starts]
        if self._whole_graphs and (parts := extent.independent_parts(segments)) is not None:  # type: ignore[union-attr]
            self._whole_graphs.run(parts, addresses + results)
        else:
            for at, scatter in self._scatters.items():
                start_scatter(outs[at], scatter.how)
            self._runner.run(count, addresses + results, segments)
        if self._add_segments:
            self._add_segments.share(is_parallel, for_adding)
        for at in self._transposed:
            outs[at] = outs[at].t().contiguous()
        return outs


_scheduled = functools.lru_cache(maxsize=512)(_Scheduled)


def _allocator(value: Expr) -> Callable[[int, int, bool], Tensor]:
    """It takes a call's rows, its nodes, and whether the output is public."""
    like = torch.empty(0, dtype=getattr(torch, value.dtype), device="cpu")
    width = value.width

    def rows(count: int, is_public: bool) -> Tensor:
        if 4 * count * width < _MIN_RECYCLED_BYTES:
            return like.new_empty((count, width))
        if is_public:
            return memory.empty((count, width), torch.float32)
        return recycling.empty((count, width), torch.float32, _MIN_RECYCLED_BYTES)

    if isinstance(value, ColumnSum | Outer):
        shape = [factor.width for factor in value.factors] if isinstance(value, Outer) else [width]
        return lambda *_: like.new_empty(shape)
    if isinstance(value, Scatter):
        return lambda _, nodes, is_public: rows(nodes, is_public)
    return lambda count, _, is_public: rows(count, is_public)
