"""Programs in plain torch: any device, any transform, and an edges-by-features tensor as in stock PyG."""

import operator
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Apply, Const, Expr, FeatureSum, Place, Read, Round, Total, walk
from edgefuse.ir.program import Task

_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "if_equal": lambda left, right, then, otherwise: torch.where(left == right, then, otherwise),
}


def evaluate(expr: Expr, leaf: Callable[[Read | Total], Tensor], dtype: torch.dtype) -> Tensor:
    """The value of `expr`. `leaf` gives [rows, width] for a wide leaf and [rows, 1] for a scalar one."""
    values: dict[Expr, Tensor] = {}
    for node in walk(expr):
        operands = [values[operand] for operand in node.operands]
        match node:
            case Read() | Total():
                values[node] = leaf(node).to(dtype)
            case Const(number):
                values[node] = torch.tensor(number, dtype=dtype, device="cpu")
            case Round(dtype=name):
                values[node] = operands[0].to(getattr(torch, name)).to(dtype)
            case FeatureSum():
                values[node] = operands[0].sum(-1, keepdim=True)
            case Apply(op):
                values[node] = _OPS[op](*operands)
    return values[expr]


def as_rows(read: Read, tensor: Tensor) -> Tensor:
    """`tensor` with both a row and a feature dimension."""
    tensor = tensor.unsqueeze(0) if read.place is Place.SHARED else tensor
    return tensor if read.wide else tensor.reshape(-1, 1)


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    program, dtype = task.program, getattr(torch, task.arithmetic)
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), torch.device("cpu"))
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}  # a graph's own are on the CPU
    sources, targets = torch.from_numpy(topology.edges()).to(device)
    ends = {Place.SOURCE: sources, Place.TARGET: targets}

    def on_edges(read: Read | Total) -> Tensor:
        assert isinstance(read, Read)
        rows = as_rows(read, tensors[read.name]).to(dtype)  # widened first, so gradients are summed wide too
        return rows.index_select(0, ends[read.place]) if read.place in ends else rows

    def on_nodes(leaf: Read | Total) -> Tensor:
        return as_rows(leaf, tensors[leaf.name]) if isinstance(leaf, Read) else out

    out = evaluate(program.message, on_edges, dtype).expand(topology.num_edges, task.result_width)
    if program.place is not Place.EDGE:
        nodes = topology.num_targets if program.place is Place.TARGET else topology.num_sources
        if program.reduce != "sum":
            out = out.to(getattr(torch, task.result)).to(dtype)  # edges tie as the result is stored
        out = _reduce(out, ends[program.place], nodes, program.reduce)
    if program.finish is not None:
        out = evaluate(program.finish, on_nodes, dtype)
    return (out if program.wide else out.squeeze(1)).to(getattr(torch, task.result))


def _reduce(messages: Tensor, index: Tensor, nodes: int, reduce: str) -> Tensor:
    shape = (nodes, messages.shape[1])
    if reduce == "sum":
        return messages.new_zeros(shape).index_add(0, index, messages)
    # torch counts the starting value as a tie when it shares out the gradient. NaN ties with nothing.
    empty = torch.ones(nodes, dtype=torch.bool, device=index.device).index_fill(0, index, False).unsqueeze(1)
    start = torch.where(empty, 0.0, messages.new_full(shape, float("nan")))
    return start.scatter_reduce(
        0, index.unsqueeze(1).expand_as(messages), messages, f"a{reduce}", include_self=False
    )
