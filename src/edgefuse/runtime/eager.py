"""The eager executor, which runs a graph's kernels one by one under autograd. The other executors derive from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends import reference
from edgefuse.backends.cpu.products import Projection
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Expr, Input
from edgefuse.ir.primitives import MatMul
from edgefuse.ir.program import EdgeKernel, Program, RowKernel
from edgefuse.runtime import autograd, matmul, topologies
from edgefuse.runtime.builders import GraphCall, steps_for
from edgefuse.runtime.gradients import Ties

# Takes x, an index, and both ends of the edges if they are known. It gives x[index] as a lazy tensor, or None.
LazyGather = Callable[[Tensor, Tensor, tuple[Tensor, ...] | None], Tensor | None]


class Executor:
    # Code that builds graphs asks what an executor can do, and never which one it is.
    sees_values = True  # Python may branch on a tensor's elements
    holds_all_rows = True  # no row of a tensor lies on another worker
    records_ops = False  # so work that bypasses both torch's dispatcher and the executor would be lost
    may_run_stock = True  # where that would be faster
    has_float64 = True

    def is_from_input(self, tensor: Tensor) -> bool:
        """Whether a recorded program will meet other values here, so that no choice may rest on these."""
        return False

    def accepts(self, tensor: Tensor) -> bool:
        """Whether it takes this tensor, although its memory is not all there is to it."""
        return not self.holds_all_rows

    def is_known_finite(self, tensor: Tensor) -> bool:
        """Whether the tensor may be taken as finite without reading it."""
        return self.is_from_input(tensor)

    def run(
        self,
        call: GraphCall,
        topology: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties = Ties.SHARE,
        snapshot: bool = True,
    ) -> Tensor:
        """The result of a builder's graph on the edges of `topology`, as `dtype`. It is differentiable.

        `tensors` holds the graph's inputs by name. If they have a dimension of heads, each head is evaluated
        independently. With `snapshot`, backward works from copies of the inputs on nodes, so that those may be changed
        in place afterwards, as after a gather.
        """
        steps = steps_for(call, tensors)
        results: dict[Expr, Tensor] = {}
        for step in steps:
            operands = [
                tensors[each.name] if isinstance(each, Input) else results[each] for each in step.operands
            ]
            result_type = dtype if step is steps[-1] else getattr(torch, step.dtype)
            if isinstance(step, EdgeKernel):
                named = {
                    each.name: tensor for each, tensor in zip(step.program.inputs, operands, strict=True)
                }
                results[step] = self.run_kernel(step.program, topology, named, result_type, ties, snapshot)
            elif isinstance(step, MatMul):
                product = self._multiply(step, operands)
                results[step] = product.to(dtype) if step is steps[-1] else product
            else:
                assert isinstance(step, RowKernel), f"only a plan can run {step!r}"
                results[step] = _map_rows(step, operands).to(result_type)
        return results[steps[-1]]

    def _multiply(self, step: MatMul, operands: list[Tensor]) -> Tensor:
        inputs = operands[: len(step.inputs)]
        weight = operands[len(step.inputs)]
        bias = None if step.bias is None else operands[-1]
        weights = [weight.t()] if len(inputs) == 1 else weight.t().split([x.shape[-1] for x in inputs], 1)
        return self.project(inputs, [(weights, bias)])[0]

    def run_kernel(
        self,
        program: Program,
        topology: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties,
        snapshot: bool,
    ) -> Tensor:
        return autograd.execute(program, topology, tensors, dtype, ties, snapshot)

    def project(self, inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
        """For each projection, its bias plus the sum of `x @ weight.T` over the inputs."""
        return (matmul.project_with_torch if self.records_ops else matmul.project)(inputs, projections)

    def topology(self, matrix: Matrix, loops: int | None, layer: str) -> Topology:
        """The prepared graph of a layer's edges, with `loops` as in `topologies.with_self_loops`. Raises GraphError."""
        return topologies.with_self_loops(matrix, loops, topologies.memo_of(matrix))

    def degree_values(self, topology: Any, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """For each target, the "divisors" of a mean or the "scales" of a symmetric normalisation."""
        return topology.values(kind, "float64" if dtype == torch.float64 else "float32", device)

    def gather(
        self, x: Tensor, index: Tensor, ends: tuple[Tensor, ...] | None, lazily: LazyGather
    ) -> Tensor | None:
        """x[index], or None if stock should gather it."""
        return lazily(x, index, ends)


def _map_rows(step: RowKernel, operands: list[Tensor]) -> Tensor:
    """Work on nodes that no kernel over edges could take runs as torch's own ops."""
    rows: dict[Expr, Tensor] = {
        each: reference.as_rows(each, tensor)
        for each, tensor in zip(step.program.inputs, operands, strict=True)
    }
    out = reference.evaluate(step.program.message, rows.__getitem__, getattr(torch, step.arithmetic))
    return out if step.program.wide else out.squeeze(-1)
