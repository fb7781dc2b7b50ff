"""A GRUCell as one replayed stage: both products and the gates, while a block of rows is in cache."""

import functools
from typing import Any

import torch
from torch import Tensor

from edgefuse.ir.elementwise import sigmoid, tanh
from edgefuse.ir.expressions import Domain
from edgefuse.ir.primitives import Columns
from edgefuse.ir.stage_graph import Arguments, StageGraph
from edgefuse.pyg.blocks.networks import is_float32
from edgefuse.pyg.preconditions import is_untouched
from edgefuse.pyg.replacements import is_torch_function
from edgefuse.runtime import stage_graphs

_GATES = 3


@functools.cache
def _graph(inputs: int, width: int, has_bias: bool) -> StageGraph:
    arguments = Arguments()
    x = arguments.leaf(Domain.EDGE, inputs)
    state = arguments.leaf(Domain.EDGE, width)
    products = [arguments.linear(each, _GATES * width, has_bias) for each in (x, state)]
    of_x, of_state = ([Columns(each, gate * width, width) for gate in range(_GATES)] for each in products)
    reset = sigmoid(of_x[0] + of_state[0])
    update = sigmoid(of_x[1] + of_state[1])
    candidate = tanh(of_x[2] + of_state[2] * reset)
    difference = state - candidate
    # As in stock, only the weights' gradients read the two inputs again.
    kept = (reset, update, candidate, of_state[2], difference)
    return StageGraph(arguments.count, (difference * update + candidate,), kept, is_public=True)


def run_cell(cell: Any, x: Tensor, state: Tensor) -> Tensor | None:
    """For a matrix `x`. It is None unless the cell is torch's own, and all its tensors fit."""
    if not (is_untouched(cell) and is_torch_function(torch._VF.gru_cell, "gru_cell")):
        return None
    count, inputs = x.shape
    width = cell.hidden_size
    has_bias = cell.bias_ih is not None or cell.bias_hh is not None
    shapes: list[tuple[Tensor, tuple[int, ...]]] = [(x, (count, inputs)), (state, (count, width))]
    for weight, bias, depth in (
        (cell.weight_ih, cell.bias_ih, inputs),
        (cell.weight_hh, cell.bias_hh, width),
    ):
        shapes.append((weight, (_GATES * width, depth)))
        shapes += [(bias, (_GATES * width,))] if has_bias else []
    if min(inputs, width) < 2 or not all(is_float32(tensor, *shape) for tensor, shape in shapes):
        return None
    if not state.is_contiguous():  # torch would hand its order in memory on to the result
        return None
    return stage_graphs.run(_graph(inputs, width, has_bias), count, *(tensor for tensor, _ in shapes))[0]
