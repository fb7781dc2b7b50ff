"""The sharded executor. Each worker runs a graph's kernels on its own edges, and fetches the halo that they read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu.products import Projection
from edgefuse.core import internals
from edgefuse.distributed.tensor import programs
from edgefuse.distributed.tensor.graphs import ShardedGraph
from edgefuse.distributed.tensor.placement import distribute, halo_and_index, local_rows, with_halo
from edgefuse.distributed.tensor.sharded import Sharded, refuse
from edgefuse.graph.matrices import Matrix
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Program
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime import matmul
from edgefuse.runtime.eager import Executor, LazyGather
from edgefuse.runtime.gradients import Ties


@contextmanager
def _below_function_modes() -> Iterator[None]:
    """The job's mode shards the tensors that the model makes. Those that we make for local rows must stay plain."""
    modes = [internals.pop_function_mode() for _ in internals.function_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            internals.push_function_mode(mode)


class ShardedExecutor(Executor):
    holds_all_rows = False
    may_run_stock = False  # all workers must take the same path

    @_below_function_modes()
    def run_kernel(
        self,
        program: Program,
        topology: ShardedGraph,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties,
        snapshot: bool,
    ) -> Tensor:
        return programs.run(topology, program, tensors, dtype, ties, snapshot)

    @_below_function_modes()
    def project(self, inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
        if any(x.dim() < 2 or (isinstance(x, Sharded) and x.axis) for x in inputs):
            refuse("a projection")
        primary = min((x for x in inputs if isinstance(x, Sharded)), key=lambda x: x.is_factory_result)
        outputs = matmul.project([local_rows(primary.sharding, x) for x in inputs], projections)
        results = [Sharded(out, primary.sharding) for out in outputs]
        for result, projection in zip(results, projections, strict=True):
            if len(inputs) == 1 and primary.shape[-1] < result.shape[-1]:
                result.set_origin(primary, lambda rows, own=projection: matmul.project([rows], [own])[0])  # type: ignore[misc]
        return results

    @_below_function_modes()
    def topology(self, matrix: Matrix, loops: int | None, layer: str) -> Any:
        targets = matrix.rows
        assert isinstance(targets, Sharded)
        num_targets, num_sources = matrix.shape
        context = targets.sharding.context
        home = targets.sharding.targets
        if home is None or home.size != num_targets:
            home = context.sharding_for(num_targets)
        if loops is not None and not loops == num_sources == num_targets:
            raise Unsupported("its self loops are on a bipartite graph")
        ends = (home if num_sources == num_targets else context.sharding_for(num_sources), home)
        sources = distribute(matrix.columns, targets.sharding)
        key = ("graph", sources.content(), targets.content(), *(end.name for end in ends), loops)
        graph = context.once(key, lambda: ShardedGraph(sources, targets, ends, loops is not None))
        if not graph.is_at_targets:
            raise Unsupported("its edges do not lie with their targets, as when it reverses them")
        context.register(graph.shardings[Domain.EDGE])
        return graph

    @_below_function_modes()
    def gather(self, x: Tensor, index: Any, ends: Any, lazily: LazyGather) -> Tensor | None:
        """The layer's own code runs on our edges, numbered as if the halo's rows came after our own."""
        if not (ends and all(isinstance(end, Sharded) for end in ends)) or (
            isinstance(x, Sharded) and x.axis
        ):
            return None
        sharding = x.sharding if isinstance(x, Sharded) else index.sharding.context.sharding_for(len(x))
        halo, numbers = halo_and_index(sharding, index)
        other = ends[1] if ends[0].content() == index.content() else ends[0]
        size = other.fact("bound", lambda: int(other.max()) + 1)
        candidates = (sharding, other.sharding.targets, *sharding.context.nodes)
        first = [other.sharding.targets] if other is ends[1] else []
        home = next((each for each in (*first, *candidates) if each is not None and each.size >= size), None)
        rows = with_halo(distribute(x, sharding), halo)
        if home is not None:
            others = halo_and_index(home, other)[1]
            lazy = lazily(rows, numbers, (numbers, others) if other is ends[1] else (others, numbers))
            if lazy is not None:
                return Sharded(lazy, index.sharding)
        return Sharded(rows.index_select(0, numbers), index.sharding)


Sharded.executor = ShardedGraph.executor = ShardedExecutor()
