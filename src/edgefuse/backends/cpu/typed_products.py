"""Runs the typed kernels on float32 tensors, and checks their shapes last before generated code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory, typed_dense
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.products import with_contiguous_rows
from edgefuse.backends.cpu.typed_dense import ROWS, Blocks
from edgefuse.core import watch
from edgefuse.graph.relations import Pairs
from edgefuse.ir.break_even import MULTIPLY_ADDS_AN_EDGE_FEATURE
from edgefuse.jit.calls import run, threads_if
from edgefuse.jit.target import host

_MIN_PARALLEL_MULTIPLY_ADDS = 1 << 20
_PARTS_PER_THREAD = 4
_MAX_BYTES_IN_PART = 1 << 19  # of the result, which should stay in cache while each relation adds to it
_MIN_SEGMENT_PAIRS = 16 * ROWS
_MAX_SPILLED_SEGMENTS = 64


def _check(tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and not (tensor.shape == shape and tensor.dtype == torch.float32 and tensor.is_cpu):
        raise ValueError(
            f"expected float32 {list(shape)} on the CPU, but got {tensor.dtype} {list(tensor.shape)}"
        )


def _threads(pairs: Pairs, blocks: Blocks) -> int:
    per_feature = len(pairs.targets) * blocks.width + len(pairs.sources) * MULTIPLY_ADDS_AN_EDGE_FEATURE
    return threads_if(per_feature * blocks.count * blocks.depth >= _MIN_PARALLEL_MULTIPLY_ADDS)


def _launch(
    kernel: Any, pairs: Pairs, x: Tensor, blocks: Blocks, packs: bool, *more: Any, **given: Any
) -> None:
    threads = _threads(pairs, blocks)
    floats = ROWS * blocks.row_floats + packs * blocks.count * blocks.packed_floats
    _keep_alive, scratch = memory.scratch(4 * floats * threads)
    x = with_contiguous_rows(x)
    given |= pairs.arguments | {"x": x, "x_stride": x.stride(0), "relations": pairs.sizes.relations}
    given |= {"scratch": scratch, "scratch_floats": floats, "arrivals": np.zeros(1, np.int64)}
    panels = Panels.of(host(), blocks.width, False)
    run(kernel, blocks, panels, *more, threads=threads, width=blocks.width, **given)


def _bounds(pairs: Pairs, threads: int, out: Tensor) -> np.ndarray:
    """Ranges of targets with equal work. Each packs every weight, so each needs enough pairs of a relation."""
    wanted = max(_PARTS_PER_THREAD, out.nbytes // (_MAX_BYTES_IN_PART * threads))
    affordable = len(pairs.targets) // (ROWS * pairs.sizes.relations * threads)
    parts = threads * max(min(wanted, affordable), 1)

    def cut() -> np.ndarray:
        return np.searchsorted(pairs.work, np.arange(parts + 1) * pairs.work[-1] // parts)

    return pairs.memo.recent(parts, cut)


@watch.point("typed multiply")
def multiply(
    pairs: Pairs, x: Tensor, weight: Tensor, bias: Tensor | None = None, offset: Tensor | None = None
) -> Tensor:
    """`weight` is [relations, blocks, depth, width]. Each pair adds its relation's row of `bias`."""
    blocks = Blocks(*weight.shape[1:])
    shape = (pairs.sizes.targets, blocks.count * blocks.width)
    _check(x, pairs.sizes.sources, blocks.count * blocks.depth)
    _check(weight, pairs.sizes.relations, *weight.shape[1:])
    _check(bias, pairs.sizes.relations, shape[1])
    _check(offset, *shape)
    weight = weight.resolve_neg()
    if 1 not in weight.stride()[2:]:
        weight = weight.clone(memory_format=torch.contiguous_format)
    by_column = weight.stride(3) != 1
    offset = None if offset is None else with_contiguous_rows(offset)
    out = memory.result(shape, torch.float32)
    bounds = _bounds(pairs, _threads(pairs, blocks), out)
    given: dict[str, Any] = {"out": out, "bounds": bounds, "parts": len(bounds) - 1, "weight": weight}
    given |= {"relation_stride": weight.stride(0), "block_stride": weight.stride(1)}
    given |= {"step": weight.stride(3 if by_column else 2)}
    given |= {"bias": None if bias is None else bias.resolve_neg().contiguous()}
    given |= {"offset": offset, "offset_stride": 0 if offset is None else offset.stride(0)}
    _launch(typed_dense.multiply, pairs, x, blocks, True, by_column, **given)
    return out


@dataclass(frozen=True)
class _Segments:
    """Ranges of pairs: one for each relation, then the further ones of long relations. The graph alone fixes them."""

    firsts: np.ndarray
    ends: np.ndarray
    order: np.ndarray  # the longest first, so that the threads finish together
    owners: np.ndarray  # the relation of each further one

    @classmethod
    def of(cls, pairs: Pairs) -> "_Segments":
        length = max(_MIN_SEGMENT_PAIRS, len(pairs.targets) // _MAX_SPILLED_SEGMENTS)
        starts = pairs.starts.astype(np.int64)
        long = np.flatnonzero(np.diff(starts) > length)
        further = [(r, first) for r in long for first in range(starts[r] + length, starts[r + 1], length)]
        owners, firsts = np.array(further, np.int64).reshape(-1, 2).T
        firsts = np.concatenate([starts[:-1], firsts])
        ends = np.minimum(firsts + length, np.concatenate([starts[1:], starts[owners + 1]]))
        return cls(firsts, ends, np.argsort(firsts - ends, kind="stable"), owners.copy())

    @property
    def nbytes(self) -> int:
        return 3 * self.firsts.nbytes


@watch.point("typed weight gradient")
def weight_gradient(pairs: Pairs, x: Tensor, gradient: Tensor, count: int) -> Tensor:
    """The gradient of `multiply`'s weight, which has `count` blocks."""
    blocks = Blocks(count, x.shape[1] // count, gradient.shape[1] // count)
    _check(x, pairs.sizes.sources, count * blocks.depth)
    _check(gradient, pairs.sizes.targets, count * blocks.width)
    segments = pairs.memo.once("segments", lambda: _Segments.of(pairs))
    gradient = with_contiguous_rows(gradient)
    out = memory.empty((pairs.sizes.relations, count, blocks.depth, blocks.width), torch.float32)
    spill = out.new_empty((len(segments.owners), *out.shape[1:]))
    given: dict[str, Any] = {"firsts": segments.firsts, "ends": segments.ends, "order": segments.order}
    given |= {"count": len(segments.order), "out": out.data_ptr(), "spill": spill.data_ptr()}
    given |= {"gradient": gradient, "gradient_stride": gradient.stride(0)}
    _launch(typed_dense.weight_gradient, pairs, x, blocks, False, **given)
    return out.index_add_(0, torch.from_numpy(segments.owners), spill) if len(spill) else out
