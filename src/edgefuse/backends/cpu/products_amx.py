"""Runs the kernels of `dense_amx` on bfloat16 matrices whose shapes the caller has checked, as `products` does."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import dense_amx, memory
from edgefuse.backends.cpu.dense_amx import SIDE
from edgefuse.backends.cpu.products import Projection, segment_count, table, with_contiguous_rows
from edgefuse.core import watch
from edgefuse.graph.indices import as_array
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count
from edgefuse.jit.target import host

_MAX_WEIGHTS = 1 << 19  # every 32 rows read them all, so they must stay in the second-level cache


def _padded(features: int) -> int:
    return -(-features // SIDE) * SIDE


def suits(depths: Sequence[int], widths: Sequence[int]) -> bool:
    """Whether inputs and projections of these sizes, and their gradients, can run here and gain by it."""
    depth, width = (sum(map(_padded, sizes)) for sizes in (depths, widths))
    if max(depth, width) > dense_amx.MAX_DEPTH or depth * width > _MAX_WEIGHTS or not host().is_x86:
        return False
    from edgefuse.jit import amx  # which loads LLVM's Python half

    return amx.is_usable()


def _bits(tensor: Tensor) -> np.ndarray:
    return as_array(tensor.detach().resolve_neg().view(torch.int16))


def _packed(projection: Projection) -> tuple[np.ndarray, np.ndarray]:
    """The weights' squares in the order of their use and on a cache line, and the bias in float32."""
    weights, bias = projection
    width = len(weights[0])
    joined = np.zeros((_padded(width), sum(_padded(weight.shape[1]) for weight in weights)), np.int16)
    start = 0
    for weight in weights:
        joined[:width, start : start + weight.shape[1]] = _bits(weight)
        start += _padded(weight.shape[1])
    half = SIDE // 2
    words = joined.view(np.int32).reshape(-1, 2, half, start // SIDE, half).transpose(0, 3, 1, 4, 2)
    buffer = np.empty(words.size + 16, np.int32)
    squares = buffer[-address(buffer) // 4 % 16 :][: words.size].reshape(words.shape)
    squares[...] = words
    biases = np.zeros((len(joined), 2), np.int16)
    if bias is not None:
        biases[:width, 1] = _bits(bias)
    return squares, biases


@watch.point("multiply")
def multiply(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> list[Tensor]:
    """For each of the equally wide projections, its bias plus the sum of `x @ weight.T` over the inputs."""
    inputs = list(map(with_contiguous_rows, inputs))
    rows = len(inputs[0])
    width = len(projections[0][0][0])
    depth = sum(_padded(x.shape[1]) for x in inputs)
    assert depth <= dense_amx.MAX_DEPTH
    results = [memory.result((rows, width), torch.bfloat16) for _ in projections]
    factors = list(map(_packed, projections))
    addresses = []
    for (squares, biases), out in zip(factors, results, strict=True):
        addresses += [address(squares), address(biases), out.data_ptr()]
    outs = table(addresses)
    given = table([number for x in inputs for number in (x.data_ptr(), x.stride(0), x.shape[1])])
    arguments = {"rows": rows, "width": width, "squares": depth // SIDE, "outs": ctypes.addressof(outs)}
    arguments |= {"inputs": ctypes.addressof(given), "input count": len(inputs), "projections": len(results)}
    stream = width % SIDE == 0 and all(memory.is_streamed(out) and not out.data_ptr() % 64 for out in results)
    compiled(dense_amx.multiply, stream).share(True, arguments)
    return results


@watch.point("weight gradient")
def weight_gradient(gradients: Sequence[Tensor], x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """`gradient.T @ x` and `gradient.sum(0)` for each of the equally wide gradients."""
    gradients = list(map(with_contiguous_rows, gradients))
    x = with_contiguous_rows(x)
    rows, features = x.shape
    width = gradients[0].shape[1]
    depth = _padded(features)
    wide = _padded(width)
    segments = segment_count(rows, depth * wide)
    sums = memory.empty((segments, len(gradients), depth + 1, wide), torch.float32)
    given = table([number for each in gradients for number in (each.data_ptr(), each.stride(0))])
    arguments = {"x": x.data_ptr(), "x stride": x.stride(0), "rows": rows, "features": features}
    arguments |= {"gradients": ctypes.addressof(given), "projections": len(gradients), "width": width}
    arguments |= {"sums": sums.data_ptr(), "segments": segments, "sum floats": (depth + 1) * wide}
    arguments |= {"depth": depth, "wide": wide, "slice": dense_amx.SLICE}
    compiled(dense_amx.weight_gradient).launch(thread_count(), arguments)
    return [
        (total[:features].t().to(x.dtype, memory_format=torch.contiguous_format), total[depth].to(x.dtype))
        for total in sums.sum(0)[..., :width]
    ]
