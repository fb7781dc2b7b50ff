"""Runs the dense kernels on float32 matrices whose shapes the caller has checked, and packs their weights."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import dense, memory, sparse_input
from edgefuse.backends.cpu.dense import Panels
from edgefuse.core import watch
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

_MIN_SEGMENT_ROWS = 2048  # so that clearing its sums and adding them up costs little
_MAX_SEGMENTS = 128
_MAX_FLOATS_IN_SEGMENTS = 1 << 20  # unless that makes them longer than the next, which would cost digits
_MAX_SEGMENT_ROWS = 1 << 15
_MAX_FLOATS_IN_SLICE = 1 << 17  # of the sums that a thread adds to, which should stay in its cache
_MIN_SLICE = 8 * dense.GROUP
_TRANSPOSED_ROWS = 32  # of a weight's gradient, that are moved together
_PACKED_ROWS = 128  # the same for a weight
_TILE_SIDE = 8  # of the squares that are transposed in registers
_RECORD_NUMBERS = 11
# Saturated softmaxes give subnormal gradients, on which Intel's CPUs multiply many times slower. A power of two
# lifts them into the normal range, and changes no other bit.
_LIFT = 2.0**32
_PARTS_PER_THREAD = 4
_MIN_PARALLEL_FLOATS = 1 << 16

Projection = tuple[Sequence[Tensor], Tensor | None]  # a [width, depth] weight for each input, and a bias


def with_contiguous_rows(x: Tensor) -> Tensor:
    if x.stride(1) == 1 and not x.is_neg():
        return x
    return x.resolve_neg().clone(memory_format=torch.contiguous_format)


def table(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


class Packing(NamedTuple):
    """Panels for a product of this `width`, which are `total` rows deep and begin `start` floats into a buffer."""

    panels: Panels
    width: int
    total: int
    start: int

    @property
    def floats(self) -> int:
        return self.total * self.panels.padded(self.width)

    def record(self, first: int, depth: int, row_stride: int, column_stride: int) -> tuple[int, ...]:
        """What follows the address of a [depth, width] matrix for `pack`. It fills the rows from `first` on."""
        panels = self.panels
        layout = (panels.whole or 1, self.width - panels.last, panels.padded(panels.last))
        return (depth, row_stride, column_stride, first, self.width, self.total, self.start, *layout)


def _transposed(vectors: list[Value]) -> list[Value]:
    size = len(vectors)
    half = size // 2
    zipped = [lane for at in range(size) for lane in (at, size + at)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [one.pick(lanes, other) for one, other in pairs for lanes in (zipped[:size], zipped[size:])]
    return vectors


def _pack(k: Builder) -> None:
    """Clears so many "floats", which only a single thread may ask for, and copies the "matrices" into their panels."""
    matrices = k.array("matrices", "int64")
    packed = k.array("packed", "float32")
    chunks = k.integer("chunks")
    side = min(k.target.vector_bytes // 4, _TILE_SIDE)
    dense.clear(k, packed, k.integer("floats"))
    with k.claim(chunks) as chunk, k.loop(0, k.integer("numbers"), _RECORD_NUMBERS) as at:
        record = [matrices[at + i] for i in range(_RECORD_NUMBERS)]
        address, depth, row_stride, column_stride, first, width, total, panels, whole, before_last, last = (
            record
        )
        groups = (width + (side - 1)) // side
        with (
            k.loop(0, depth, _PACKED_ROWS) as low,
            k.loop(groups * chunk // chunks * side, groups * (chunk + 1) // chunks * side, side) as column,
        ):
            is_whole = column < before_last
            start = is_whole.select(column // whole * whole, before_last)
            stride = is_whole.select(whole, last)
            into = packed + (panels + start * total + first * stride + column - start)
            source = address.as_array("float32") + column * column_stride
            high = (low + _PACKED_ROWS).at_most(depth)
            columns = (width - column).at_most(side)
            is_copy = columns.equals(side) & column_stride.equals(1)
            is_transposition = columns.equals(side) & row_stride.equals(1) & column_stride.differs(1)
            end_of_tiles = is_transposition.select(high - ((high - low) & (side - 1)), low)
            with k.loop(low, is_copy.select(high, low)) as row:
                (into + row * stride).store((source + row * row_stride).load(side, side), side)
            with k.loop(low, end_of_tiles, side) as row:
                tile = [(source + row + column_stride * i).load(side, side) for i in range(side)]
                for i, vector in enumerate(_transposed(tile)):
                    (into + (row + i) * stride).store(vector, side)
            with k.loop(is_copy.select(high, end_of_tiles), high) as row, k.loop(0, columns) as lane:
                into[row * stride + lane] = source[row * row_stride + lane * column_stride]


def pack(records: Sequence[int], into: int, parallel: bool = False, floats_to_clear: int = 0) -> None:
    """`records` has the address of each matrix, and then its `Packing.record`. The rest of the panels must be zeros."""
    matrices = table(records)
    arguments = {"matrices": ctypes.addressof(matrices), "numbers": len(records), "packed": into}
    compiled(_pack).share(parallel and not floats_to_clear, arguments | {"floats": floats_to_clear})


def _pack_weights(projections: Sequence[Projection], panels: Panels, total: int, into: int) -> None:
    width = projections[0][0][0].shape[0]
    floats = total * panels.padded(width)
    numbers = []
    keep_alive = []
    for which, (weights, bias) in enumerate(projections):
        packing = Packing(panels, width, total, which * floats)
        first = 0
        for weight in weights if bias is None else (*weights, bias):
            weight = weight.resolve_neg()
            keep_alive.append(weight)
            depth = weight.shape[1] if weight.dim() == 2 else 1
            step = weight.stride(1) if weight.dim() == 2 else 0
            numbers += [weight.data_ptr(), *packing.record(first, depth, step, weight.stride(0))]
            first += depth
    pack(numbers, into, floats_to_clear=len(projections) * floats)


def packed(weight: Tensor, bias: Tensor, panels: Panels) -> np.ndarray:
    """The panels of one projection, on a cache line."""
    total = weight.shape[1] + 1
    count = total * panels.padded(weight.shape[0])
    buffer = np.empty(count + 16, np.float32)
    into = buffer[-address(buffer) // 4 % 16 :][:count].reshape(total, -1)
    _pack_weights([([weight], bias)], panels, total, address(into))
    return into


def can_skip_zeros(width: int) -> bool:
    """A narrow product adds in another order, which `sparse_input` does not know."""
    return dense.run_length(width) == dense.RUN


@watch.point("multiply")
def multiply(
    inputs: Sequence[Tensor], projections: Sequence[Projection], sparse: bool = False, residual: float = 0.0
) -> list[Tensor]:
    """For each of the equally wide projections, its bias plus the sum of `x @ weight.T` over the inputs.

    With `sparse` there is one input. So there is with a `residual`, which adds that multiple of it to the result.
    """
    inputs = list(map(with_contiguous_rows, inputs))
    rows = inputs[0].shape[0]
    width = projections[0][0][0].shape[0]
    total = sum(x.shape[1] for x in inputs) + 1
    run = dense.run_length(width)
    assert not residual or (total - 1 == width and len(inputs) == 1 and not sparse)
    sparse = sparse and can_skip_zeros(width)
    panels = Panels.of(host(), width, sparse)
    results = [memory.result((rows, width), torch.float32) for _ in projections]
    floats = total * panels.padded(width)
    stream = width % 16 == 0 and all(map(memory.is_streamed, results))
    if sparse:
        kernel = compiled(sparse_input.multiply, panels)
    else:
        kernel = compiled(dense.multiply, panels, stream, bool(residual))
    _keep_alive, factors = memory.scratch(4 * floats * len(projections))
    _pack_weights(projections, panels, total, factors)
    given = table([number for x in inputs for number in (x.data_ptr(), x.stride(0), x.shape[1])])
    outs = table([out.data_ptr() for out in results])
    arguments = {"x": inputs[0].data_ptr(), "x stride": inputs[0].stride(0), "rows": rows, "width": width}
    arguments |= {"packed": factors, "packed floats": floats, "projections": len(results), "total": total}
    arguments |= {"inputs": ctypes.addressof(given), "input count": len(inputs), "run": run}
    factor = ctypes.c_float(residual)
    kernel.share(True, arguments | {"outs": ctypes.addressof(outs), "residual": ctypes.addressof(factor)})
    return results


def _add_segments(k: Builder) -> None:
    """Adds up a power of two of segments in pairs, and divides by the scale.

    "outs" holds two addresses for each projection: a [width, depth] gradient of its weight, and one of its bias.
    "flag" is set if a sum is not finite.
    """
    lanes = k.target.vector_bytes // 4
    sums = k.array("sums", "float32")
    outs = k.array("outs", "int64")
    depth, wide, count = map(k.integer, ("depth", "wide", "projections"))
    inverse = k.constant(1.0, "float32") / k.array("scale", "float32")[0]  # exact, for a power of two
    segment = count * k.integer("sum floats")
    pieces = (depth + (_TRANSPOSED_ROWS - 1)) // _TRANSPOSED_ROWS + 1  # the last is the bias
    with k.share(count * pieces) as item:
        which = item // pieces
        is_weight = item - which * pieces < pieces - 1
        first = ((item - which * pieces) * _TRANSPOSED_ROWS).at_most(depth)
        features = is_weight.select((depth - first).at_most(_TRANSPOSED_ROWS), 1)
        piece = sums + which * k.integer("sum floats") + first * wide
        half = k.variable(k.integer("segments") // 2)
        with k.repeat(lambda: half.value > 0):
            with k.loop(0, half.value) as low, k.loop(0, features * wide, lanes) as at:
                other = piece + (low + half.value) * segment + at
                dense.add_into(piece + low * segment + at, other.load(lanes, lanes))
            half.value = half.value // 2
        out = is_weight.select(outs[which * 2] + first * 4, outs[which * 2 + 1]).as_array("float32")
        with k.loop(0, k.integer("width")) as column, k.loop(0, features) as feature:
            total = piece[feature * wide + column]
            out[column * is_weight.select(depth, 1) + feature] = total * inverse
            with k.when((total - total).is_nan()):
                k.array("flag", "int64")[0] = k.constant(1)


def segment_count(rows: int, weights: int) -> int:
    """A power of two. It fixes the order of a weight gradient's sums, so it depends on the shapes alone."""
    affordable = max(_MAX_FLOATS_IN_SEGMENTS // weights, rows // _MAX_SEGMENT_ROWS)
    limit = min(rows // _MIN_SEGMENT_ROWS, _MAX_SEGMENTS, affordable)
    return 1 << max(limit, 2).bit_length() - 1


@watch.point("weight gradient")
def weight_gradient(
    gradients: Sequence[Tensor], x: Tensor, sparse: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """`gradient.T @ x` and `gradient.sum(0)` for each of the equally wide gradients.

    They are summed in segments of rows that depend on the shapes alone.
    """
    gradients = list(map(with_contiguous_rows, gradients))
    x = with_contiguous_rows(x)
    rows, depth = x.shape
    width = gradients[0].shape[1]
    threads = thread_count()
    panels = Panels.of(host(), width, sparse)
    segments = segment_count(rows, depth * width)
    wide = panels.padded(width)
    floats = segments * len(gradients) * (depth + 1) * wide
    results = [(x.new_empty((width, depth)), x.new_empty(width)) for _ in gradients]
    given = table([number for each in gradients for number in (each.data_ptr(), each.stride(0))])
    outs = table([out.data_ptr() for pair in results for out in pair])
    _keep_alive, sums = memory.scratch(4 * floats)
    scale = ctypes.c_float()
    overflowed = ctypes.c_int64()
    arguments = {"x": x.data_ptr(), "x stride": x.stride(0), "rows": rows, "depth": depth, "width": width}
    arguments |= {"gradients": ctypes.addressof(given), "projections": len(gradients), "sums": sums}
    arguments |= {"segments": segments, "sum floats": (depth + 1) * wide, "wide": wide}
    arguments |= {"scale": ctypes.addressof(scale), "flag": ctypes.addressof(overflowed)}
    arguments["outs"] = ctypes.addressof(outs)
    if sparse:
        kernel = compiled(sparse_input.weight_gradient, panels)
        arguments["slice"] = sparse_input.SLICE
    else:
        kernel = compiled(dense.weight_gradient, panels, min(depth, dense.GROUP))
        groups = -(-depth // dense.GROUP)
        widest = max(_MAX_FLOATS_IN_SLICE // (wide * len(gradients)), _MIN_SLICE)
        slices = max(-(-_PARTS_PER_THREAD * threads // segments), -(-depth // widest))
        arguments["slice"] = -(-groups // slices) * dense.GROUP
    for scale.value in (_LIFT, 1.0):  # the lift may be what overflows
        kernel.launch(threads, arguments)
        compiled(_add_segments).share(floats >= _MIN_PARALLEL_FLOATS, arguments)
        if not overflowed.value:
            break
    return results


def column_sums(gradient: Tensor) -> Tensor:
    """`gradient.sum(0)`, in an order that is the same on every CPU, as torch's is not."""
    return weight_gradient([gradient], gradient.new_zeros(len(gradient), 1))[0][1]
