"""Runs the dense kernels on float32 matrices whose shapes the caller has checked."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import dense, memory, skipping
from edgefuse.backends.cpu.dense import Panels
from edgefuse.core import watch
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

# Products summed in a row before they join the total. It keeps the rounding error near that of a BLAS.
_RUN, _NARROW_RUN = 256, 32
_SEGMENT_ROWS, _MOST_SEGMENTS, _SEGMENTS_FLOATS = 512, 128, 1 << 20
# Saturated softmaxes give subnormal gradients, on which Intel's CPUs multiply many times slower. A power of two
# lifts them into the normal range, and changes no other bit.
_LIFT = 2.0**32


def _with_contiguous_rows(x: Tensor) -> Tensor:
    return (
        x
        if x.stride(1) == 1 and not x.is_neg()
        else x.resolve_neg().clone(memory_format=torch.contiguous_format)
    )


def _zeros(*shape: int) -> np.ndarray:
    """On a cache line."""
    count = int(np.prod(shape))
    buffer = np.zeros(count + 16, np.float32)
    return buffer[-address(buffer) // 4 % 16 :][:count].reshape(shape)


def packed(weights: Sequence[Tensor], bias: Tensor | None, panels: Panels) -> np.ndarray:
    width, total, first = weights[0].shape[1], sum(map(len, weights)) + 1, 0
    into = _zeros(total, panels.padded(width))
    arguments = {"packed": address(into), "width": width, "total": total, "whole": panels.whole or 1}
    arguments |= {"before last": width - panels.last, "last": panels.padded(panels.last)}
    for weight in weights if bias is None else (*weights, bias.unsqueeze(0)):
        weight = weight.resolve_neg()
        arguments |= {"weight": weight.data_ptr(), "depth": len(weight), "first": first}
        arguments["row stride"], arguments["column stride"] = weight.stride()
        compiled(dense.pack_weight).launch(1, arguments)
        first += len(weight)
    return into


@watch.point("multiply")
def multiply(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, sparse: bool = False
) -> Tensor:
    """The sum of x @ weight over the pairs, plus `bias`. With `sparse` there is one pair."""
    inputs, rows, width = list(map(_with_contiguous_rows, inputs)), len(inputs[0]), weights[0].shape[1]
    assert rows >= dense.GROUP
    panels = Panels.of(host(), width, sparse)
    kernel = compiled(skipping.multiply if sparse else dense.multiply, panels)
    factor, base = packed(weights, bias, panels), inputs[0].data_ptr()
    out = memory.result((rows, width), torch.float32)
    run = _RUN if width > 8 else _NARROW_RUN
    parts = np.array(
        [
            ((x.data_ptr() - base) // 4 + at, x.stride(0), min(run, x.shape[1] - at))
            for x in inputs
            for at in range(0, x.shape[1], run)
        ],
        np.int64,
    )
    arguments = {"x": base, "packed": address(factor), "out": out.data_ptr(), "parts": address(parts)}
    arguments |= {"rows": rows, "width": width, "total": len(factor), "part count": len(parts)}
    kernel.share(True, arguments | {"x stride": inputs[0].stride(0)})
    return out


@watch.point("correlate")
def correlate(gradient: Tensor, x: Tensor, sparse: bool = False) -> tuple[Tensor, Tensor]:
    """`gradient.T @ x` and `gradient.sum(0)`, summed in segments that depend on the shapes alone."""
    gradient, x = _with_contiguous_rows(gradient), _with_contiguous_rows(x)
    sums = _correlated(gradient, x, sparse, _LIFT)
    if not np.isfinite(sums).all():  # the lift may be what overflowed
        sums = _correlated(gradient, x, sparse, 1.0)
    total = torch.from_numpy(sums)
    of_bias = gradient.sum(0) if sparse else total[-1].clone()
    return total[: x.shape[1]].t().clone(memory_format=torch.contiguous_format), of_bias


def _correlated(gradient: Tensor, x: Tensor, sparse: bool, lift: float) -> np.ndarray:
    scale = np.array([lift], np.float32)
    (rows, depth), width = x.shape, gradient.shape[1]
    panels = Panels.of(host(), width, sparse)
    deep, wide = -(-depth // dense.GROUP) * dense.GROUP + 1, panels.padded(width)
    most = min(rows // _SEGMENT_ROWS, _MOST_SEGMENTS, _SEGMENTS_FLOATS // (depth * width))
    sums = _zeros(1 << max(most, 2).bit_length() - 1, deep, wide)
    arguments = {
        "x": x.data_ptr(),
        "gradient": gradient.data_ptr(),
        "sums": address(sums),
        "segments": len(sums),
        "scale": address(scale),
    }
    arguments |= {"rows": rows, "depth": depth, "width": width, "deep": deep, "wide": wide}
    arguments |= {"x stride": x.stride(0), "gradient stride": gradient.stride(0)}
    compiled(skipping.correlate if sparse else dense.correlate, panels).launch(thread_count(), arguments)
    with np.errstate(all="ignore"):
        while half := len(sums) // 2:
            sums = np.add(sums[:half], sums[half:], out=sums[:half])
        return sums[0, :, :width] / scale
