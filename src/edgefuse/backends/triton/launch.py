"""Allocates a task's results and launches its Triton kernels on one graph, for `runner.py` and `self_test.py`."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from edgefuse.backends.triton import kernels
from edgefuse.backends.triton.kernels import Variant
from edgefuse.backends.triton.reductions import state_widths
from edgefuse.graph.resident import Resident
from edgefuse.ir.expressions import Domain
from edgefuse.jit import triton_compiler
from edgefuse.jit.triton_compiler import Source


def run(
    variant: Variant, graph: Resident, reverse: bool, inputs: Sequence[Tensor], side_outputs: Sequence[Tensor]
) -> Tensor:
    """The caller has checked the tensors' shapes against the graph, and they lie in memory as the variant says."""
    (row, dtype), *partial_rows = _rows_of_results(variant)
    device = graph.device
    if variant.task.program.domain is Domain.EDGE:
        out = torch.empty((graph.sources.shape[0], *row), dtype=dtype, device=device)
        if out.numel():
            _launch(kernels.keep_edges, variant, graph.sources, graph.targets, out, *inputs)
        return out
    pieces = graph.pieces(reverse)
    out = torch.empty((graph.sizes[not reverse], *row), dtype=dtype, device=device)
    if not out.numel():
        return out
    partials = [torch.empty((pieces.slots, *part), dtype=kind, device=device) for part, kind in partial_rows]
    tensors = (out, *side_outputs, *partials, *inputs)
    ids = pieces.columns if pieces.ids is None else pieces.ids
    _launch(kernels.walk_pieces, variant, pieces.walk, pieces.columns, ids, *tensors)
    if pieces.slots:
        _launch(kernels.join_pieces, variant, pieces.join, *tensors)
    return out


@functools.cache
def _rows_of_results(variant: Variant) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of a row of the result, and then of each part of a piece's state."""
    task = variant.task
    kinds = [(task.program.wide, task.result)]
    kinds += [(wide, task.arithmetic) for wide in state_widths(task.program)]
    return [(task.row_shape(wide, dtype), getattr(torch, dtype)) for wide, dtype in kinds]


def _launch(
    generator: Callable[[Variant], Source], variant: Variant, items: Tensor, *tensors: Tensor
) -> None:
    """`items` is the kernel's first tensor, which has a row for each edge or piece."""
    count = items.shape[0]
    heads, features = variant.panels
    grid = (-(-count // variant.block[0]), heads * features)
    triton_compiler.launch(generator(variant), grid, count, items, *tensors)
