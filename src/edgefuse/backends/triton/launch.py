"""Allocates a task's results and launches its Triton kernels on one graph, for `runner.py` and `self_test.py`."""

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
    task = variant.task
    program = task.program

    def empty(rows: int, wide: bool, dtype: str) -> Tensor:
        shape = (rows, *task.row_shape(wide, dtype))
        return torch.empty(shape, dtype=getattr(torch, dtype), device=graph.device)

    def launch(generator: Callable[[Variant], Source], count: int, *tensors: Tensor) -> None:
        if count and out.numel():
            grid = (-(-count // variant.block[0]), variant.panels[0] * variant.panels[1])
            triton_compiler.launch(generator(variant), grid, count, *tensors, *inputs)

    if program.domain is Domain.EDGE:
        out = empty(len(graph.sources), program.wide, task.result)
        launch(kernels.keep_edges, len(out), graph.sources, graph.targets, out)
        return out
    pieces = graph.pieces(reverse)
    out = empty(graph.sizes[not reverse], program.wide, task.result)
    partials = [empty(pieces.slots, wide, task.arithmetic) for wide in state_widths(program)]
    results = (out, *side_outputs, *partials)
    ids = pieces.columns if pieces.ids is None else pieces.ids
    launch(kernels.walk_pieces, len(pieces.walk), pieces.walk, pieces.columns, ids, *results)
    launch(kernels.join_pieces, len(pieces.join), pieces.join, *results)
    return out
