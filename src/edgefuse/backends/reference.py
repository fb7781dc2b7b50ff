"""Programs in plain torch: any device, any transform, and an edges-by-features tensor as in stock PyG."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.graph.topology import Topology
from edgefuse.ir.elementwise import OPS
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Input, Round, Total, walk
from edgefuse.ir.program import BITS, MASS, PEAK, Task


def evaluate(expr: Expr, leaf: Callable[[Input | Total], Tensor], dtype: torch.dtype) -> Tensor:
    """The value of `expr`. `leaf` gives tensors as `as_rows` shapes them."""
    values: dict[Expr, Tensor] = {}
    for node in walk(expr):
        operands = [values[operand] for operand in node.operands]
        match node:
            case Input() | Total():
                values[node] = leaf(node).to(dtype)
            case Const(number):
                values[node] = torch.tensor(number, dtype=dtype, device="cpu")
            case Round(dtype=name):
                values[node] = operands[0].to(getattr(torch, name)).to(dtype)
            case FeatureSum():
                values[node] = operands[0].sum(-1, keepdim=True)
            case Apply(op):
                values[node] = (OPS[op].reference or getattr(torch.ops.aten, op))(*operands)
    return values[expr]


def as_rows(read: Input, tensor: Tensor) -> Tensor:
    """`tensor` with both a row and a feature dimension."""
    tensor = tensor.unsqueeze(0) if read.domain is Domain.SHARED else tensor
    return tensor if read.wide else tensor.unsqueeze(-1)


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    program = task.program
    dtype = getattr(torch, task.arithmetic)
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), torch.device("cpu"))
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}  # a graph's own are on the CPU
    for read, stored in zip(program.inputs, task.dtypes, strict=True):
        if stored == BITS:
            tensors[read.name] = bit_masks.unpack(tensors[read.name], task.width)
    sources, targets = topology.ends(device)
    ends = {Domain.SOURCE: sources, Domain.TARGET: targets}

    def on_edges(read: Input | Total) -> Tensor:
        assert isinstance(read, Input)
        rows = as_rows(read, tensors[read.name]).to(dtype)  # widened first, so gradients are summed wide too
        return rows.index_select(0, ends[read.domain]) if read.domain in ends else rows

    def on_nodes(leaf: Input | Total) -> Tensor:
        return as_rows(leaf, tensors[leaf.name]) if isinstance(leaf, Input) else out

    shape = (topology.num_edges, *task.row_shape(wide=False))
    out = evaluate(program.message, on_edges, dtype).expand(*shape, task.result_width)
    if program.domain is not Domain.EDGE:
        nodes = topology.num_targets if program.domain is Domain.TARGET else topology.num_sources
        if program.reduce != "sum":
            out = out.to(getattr(torch, task.result)).to(dtype)  # edges tie as the result is stored
        if program.score is not None:
            scores = evaluate(program.score, on_edges, dtype).expand(*shape, 1)
            out = out * _softmax(scores, targets, nodes, tensors)
        out = _reduce(out, ends[program.domain], nodes, program.reduce)
        for output, message in zip(program.side_outputs, program.also, strict=False):
            values = evaluate(message, on_edges, dtype).expand(*shape, task.width if output.wide else 1)
            totals = _reduce(values, ends[program.domain], nodes, "sum")
            tensors[output.name].copy_(totals.view_as(tensors[output.name]))
    if program.epilogue is not None:
        out = evaluate(program.epilogue, on_nodes, dtype)
    if task.result == BITS:
        return bit_masks.pack(out)
    return (out if program.wide else out.squeeze(-1)).to(getattr(torch, task.result))


def _softmax(scores: Tensor, targets: Tensor, nodes: int, tensors: Mapping[str, Tensor]) -> Tensor:
    peak = _reduce(scores.detach(), targets, nodes, "max")
    weights = (scores - peak[targets]).exp()
    mass = _reduce(weights, targets, nodes, "sum")
    # Only an empty row has no mass. A clamp would lose a gradient, which torch 2.16 makes 0 at the bound.
    mass = mass.masked_fill(mass == 0, 1)
    for read, value in ((PEAK, peak), (MASS, mass)):
        if read.name in tensors:
            tensors[read.name].copy_(value.squeeze(-1))
    return weights / mass[targets]


def _reduce(messages: Tensor, index: Tensor, nodes: int, reduce: str) -> Tensor:
    shape = (nodes, *messages.shape[1:])
    if reduce == "sum":
        return messages.new_zeros(shape).index_add(0, index, messages)
    as_column = (-1, *[1] * (messages.dim() - 1))
    # torch counts the starting value as a tie when it shares out the gradient. NaN ties with nothing.
    empty = torch.ones(nodes, dtype=torch.bool, device=index.device).index_fill(0, index, False)
    start = torch.where(empty.view(as_column), 0.0, messages.new_full(shape, float("nan")))
    index = index.view(as_column).expand_as(messages)
    return start.scatter_reduce(0, index, messages, f"a{reduce}", include_self=False)
