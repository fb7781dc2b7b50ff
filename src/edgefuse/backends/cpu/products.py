"""Runs the dense kernels on float32 matrices whose shapes the caller has checked."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import dense, memory, panel_copies, sparse_input
from edgefuse.backends.cpu.dense import Panels
from edgefuse.core import watch
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

_SEGMENT_ROWS, _MOST_SEGMENTS, _SEGMENTS_FLOATS = 512, 128, 1 << 20
# Saturated softmaxes give subnormal gradients, on which Intel's CPUs multiply many times slower. A power of two
# lifts them into the normal range, and changes no other bit.
_LIFT = 2.0**32
_PARTS_A_THREAD, _PARALLEL_FLOATS = 4, 1 << 16

Projection = tuple[Sequence[Tensor], Tensor | None]  # a [width, depth] weight for each input, and a bias


def _with_contiguous_rows(x: Tensor) -> Tensor:
    return (
        x
        if x.stride(1) == 1 and not x.is_neg()
        else x.resolve_neg().clone(memory_format=torch.contiguous_format)
    )


def _table(numbers: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _pack(projections: Sequence[Projection], panels: Panels, total: int, into: int) -> None:
    width = projections[0][0][0].shape[0]
    floats, numbers, alive = total * panels.padded(width), [], []
    for which, (weights, bias) in enumerate(projections):
        first = 0
        for weight in weights if bias is None else (*weights, bias):
            alive.append(weight := weight.resolve_neg())
            depth, step = (weight.shape[1], weight.stride(1)) if weight.dim() == 2 else (1, 0)
            numbers += [weight.data_ptr(), depth, step, weight.stride(0), which * floats, first]
            first += depth
    matrices = _table(numbers)
    arguments = {"matrices": ctypes.addressof(matrices), "matrix count": len(alive), "packed": into}
    arguments |= {"floats": len(projections) * floats, "width": width, "total": total}
    arguments |= {"whole": panels.whole or 1, "before last": width - panels.last}
    compiled(panel_copies.pack).launch(1, arguments | {"last": panels.padded(panels.last)})


def packed(weight: Tensor, bias: Tensor, panels: Panels) -> np.ndarray:
    """The panels of one projection, on a cache line."""
    width, total = weight.shape[0], weight.shape[1] + 1
    count = total * panels.padded(width)
    buffer = np.empty(count + 16, np.float32)
    into = buffer[-address(buffer) // 4 % 16 :][:count].reshape(total, -1)
    _pack([([weight], bias)], panels, total, address(into))
    return into


@watch.point("multiply")
def multiply(
    inputs: Sequence[Tensor], projections: Sequence[Projection], sparse: bool = False
) -> list[Tensor]:
    """For each of the equally wide projections, its bias plus the sum of `x @ weight.T` over the inputs.

    With `sparse` there is one input.
    """
    inputs = list(map(_with_contiguous_rows, inputs))
    rows = inputs[0].shape[0]
    width = projections[0][0][0].shape[0]
    total = sum(x.shape[1] for x in inputs) + 1
    assert rows >= dense.GROUP
    run = dense.run_length(width)
    sparse = sparse and run == dense.RUN  # `sparse_input` knows no other order
    panels = Panels.of(host(), width, sparse)
    results = [memory.result((rows, width), torch.float32) for _ in projections]
    floats = total * panels.padded(width)
    stream = width % 16 == 0 and all(map(memory.is_streamed, results))
    kernel = compiled(sparse_input.multiply, panels) if sparse else compiled(dense.multiply, panels, stream)
    _alive, factors = memory.scratch(4 * floats * len(projections))
    _pack(projections, panels, total, factors)
    given = _table([number for x in inputs for number in (x.data_ptr(), x.stride(0), x.shape[1])])
    outs = _table([out.data_ptr() for out in results])
    arguments = {"x": inputs[0].data_ptr(), "x stride": inputs[0].stride(0), "rows": rows, "width": width}
    arguments |= {"packed": factors, "packed floats": floats, "projections": len(results), "total": total}
    arguments |= {"inputs": ctypes.addressof(given), "input count": len(inputs), "run": run}
    kernel.share(True, arguments | {"outs": ctypes.addressof(outs)})
    return results


@watch.point("weight gradient")
def weight_gradient(
    gradients: Sequence[Tensor], x: Tensor, sparse: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """`gradient.T @ x` and `gradient.sum(0)` for each of the equally wide gradients.

    They are summed in segments of rows that depend on the shapes alone.
    """
    gradients, x = list(map(_with_contiguous_rows, gradients)), _with_contiguous_rows(x)
    (rows, depth), width, threads = x.shape, gradients[0].shape[1], thread_count()
    panels, groups = Panels.of(host(), width, sparse), -(-depth // dense.GROUP)
    most = min(rows // _SEGMENT_ROWS, _MOST_SEGMENTS, _SEGMENTS_FLOATS // (depth * width))
    segments, wide = 1 << max(most, 2).bit_length() - 1, panels.padded(width)
    slices, floats = -(-_PARTS_A_THREAD * threads // segments), segments * len(gradients) * (depth + 1) * wide
    results = [(x.new_empty((width, depth)), x.new_empty(width)) for _ in gradients]
    given = _table([number for each in gradients for number in (each.data_ptr(), each.stride(0))])
    outs = _table([out.data_ptr() for pair in results for out in pair])
    (_alive, sums), scale, overflowed = memory.scratch(4 * floats), ctypes.c_float(), ctypes.c_int64()
    arguments = {"x": x.data_ptr(), "x stride": x.stride(0), "rows": rows, "depth": depth, "width": width}
    arguments |= {"gradients": ctypes.addressof(given), "projections": len(gradients), "sums": sums}
    arguments |= {
        "segments": segments,
        "sum floats": (depth + 1) * wide,
        "wide": wide,
        "outs": ctypes.addressof(outs),
    }
    arguments |= {"scale": ctypes.addressof(scale), "flag": ctypes.addressof(overflowed)}
    if sparse:
        kernel, arguments["slice"] = compiled(sparse_input.weight_gradient, panels), sparse_input.SLICE
    else:
        kernel = compiled(dense.weight_gradient, panels, min(depth, dense.GROUP))
        arguments["slice"] = -(-groups // slices) * dense.GROUP
    for scale.value in (_LIFT, 1.0):  # the lift may be what overflows
        kernel.launch(threads, arguments)
        compiled(panel_copies.add_segments).share(floats >= _PARALLEL_FLOATS, arguments)
        if not overflowed.value:
            break
    return results


def column_sums(gradient: Tensor) -> Tensor:
    """`gradient.sum(0)`, in an order that is the same on every CPU, as torch's is not."""
    return weight_gradient([gradient], gradient.new_zeros(len(gradient), 1))[0][1]
