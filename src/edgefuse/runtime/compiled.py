"""The executor under `torch.compile`.

Dynamo traces the Python of ops and fast paths. It sees a graph of the IR as one op, `edgefuse::run`, and the edges as
a handle. That op then decomposes into the graph's kernels, which are the ops of `kernel_ops.py`.
"""

import ast
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from edgefuse.graph.handles import Traced, handle_for, topology_at
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.topology import Topology
from edgefuse.ir.program import Program
from edgefuse.runtime import kernel_ops, topologies
from edgefuse.runtime.builders import GraphCall
from edgefuse.runtime.eager import Executor
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.launch import DTYPES


class CompiledExecutor(Executor):
    sees_values = False
    records_ops = True

    def run(
        self,
        call: GraphCall,
        topology: Traced,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties = Ties.SHARE,
        snapshot: bool = True,
    ) -> Tensor:
        inputs = list(tensors.values())
        if snapshot and torch.is_grad_enabled():  # the compiler drops the copies that nothing needs
            inputs = [tensor.clone() for tensor in inputs]
        text = f"{(call.builder, call.arguments, tuple(tensors.keys()), ties.name, topology.caller)!r}"
        sizes = [topology.num_sources, topology.num_targets, topology.num_edges]
        return torch.ops.edgefuse.run(text, inputs, topology.handle, sizes, dtype)

    def run_kernel(
        self,
        program: Program,
        topology: Traced,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties,
        snapshot: bool,
    ) -> Tensor:
        return kernel_ops.execute(program, topology, tensors, dtype, ties)

    def topology(self, matrix: Matrix, loops: int | None, layer: str) -> Topology:
        targets, sources = matrix.shape
        handle = torch.ops.edgefuse.recognise(matrix.columns, matrix.rows, sources, targets, loops)
        edges = matrix.rows.shape[0] if loops is None else -1
        return cast(Topology, Traced(handle, sources, targets, edges, f"{layer} under torch.compile"))

    def degree_values(self, topology: Traced, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        exact = torch.float64 if dtype == torch.float64 else torch.float32
        return torch.ops.edgefuse.degree_values(topology.handle, topology.num_targets, kind, exact)


def _decompose(
    text: str, inputs: list[Tensor], handle: Tensor, sizes: list[Any], dtype: torch.dtype
) -> Tensor:
    builder, arguments, names, ties, caller = ast.literal_eval(text)
    topology = Traced(handle, sizes[0], sizes[1], sizes[2], caller)
    tensors = dict(zip(names, inputs, strict=True))
    return Executor.run(
        CompiledExecutor(), GraphCall(builder, arguments), topology, tensors, dtype, Ties[ties]
    )


torch.library.define(
    "edgefuse::run", "(str text, Tensor[] inputs, Tensor handle, SymInt[] sizes, ScalarType dtype) -> Tensor"
)
torch.library.impl("edgefuse::run", "CompositeImplicitAutograd", _decompose)


@torch.library.custom_op("edgefuse::recognise", mutates_args=())
def _recognise(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, loops: int | None
) -> Tensor:
    matrix = Matrix(targets, sources, None, (num_targets, num_sources))
    return handle_for(topologies.with_self_loops(matrix, loops, topologies.memo_of(matrix)))


@torch.library.custom_op("edgefuse::degree_values", mutates_args=())
def _degree_values(handle: Tensor, rows: int, kind: str, dtype: torch.dtype) -> Tensor:
    return topology_at(handle).values(kind, DTYPES[dtype], handle.device).clone()


_recognise.register_fake(lambda sources, *_: sources.new_empty(1, dtype=torch.int64))
_degree_values.register_fake(lambda handle, rows, kind, dtype: handle.new_empty(rows, dtype=dtype))
