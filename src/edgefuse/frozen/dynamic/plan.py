"""`DynamicPlan`: what users hold."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefuse.core import limits
from edgefuse.core.units import printable
from edgefuse.frozen import file, text
from edgefuse.frozen.dynamic import graph as dynamic_graph
from edgefuse.frozen.dynamic.graph import DynamicGraph, Role
from edgefuse.frozen.dynamic.inputs import arguments_of
from edgefuse.frozen.dynamic.runner import DynamicRun
from edgefuse.frozen.dynamic.stages import DynamicStages, RowCounts
from edgefuse.frozen.results import unflatten
from edgefuse.frozen.steps import ONE_THREAD
from edgefuse.graph.indices import as_count

if TYPE_CHECKING:
    from edgefuse.frozen.latency import Benchmark, Estimate


class DynamicPlan:
    """A frozen model that takes any number of nodes, edges and graphs. It comes from `freeze` or `load_plan`.

    `max_bytes` limits the memory of one request, and starts at a quarter of the machine's. You may set it.
    """

    def __init__(self, graph: DynamicGraph) -> None:
        dynamic_graph.check(graph)
        self._graph = graph
        self._run = DynamicRun(DynamicStages(graph))
        self.max_bytes = limits.total_memory() // 4

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's result, in new tensors with no gradient.

        It takes those of the model's arguments that held tensors at `freeze`, by position or by name, or a `Data` or
        `Batch` that has them as attributes. A bad index or shape, or a request past `max_bytes`, is a ValueError.
        """
        graph = self._graph
        arguments = arguments_of(graph.parameters, graph.takes_data, args, kwargs)
        return unflatten(graph.tree, self._run.run(arguments, self.max_bytes))

    @property
    def nbytes(self) -> int:
        """The memory that it keeps for requests, beside its weights."""
        return self._run.nbytes

    def _rows_for(self, nodes: int | None, edges: int | None, graphs: int | None) -> RowCounts:
        from edgefuse.frozen.dynamic import latency

        counts = {Role.NODES: nodes, Role.EDGES: edges, Role.GRAPHS: graphs}
        checked = {role: None if count is None else as_count(count, role) for role, count in counts.items()}
        return latency.rows_for(self._graph, checked)

    def estimate(
        self, *, nodes: int | None = None, edges: int | None = None, graphs: int | None = None
    ) -> Estimate:
        """The latency of such a request on the current number of threads, without running it.

        A count that is left out keeps its ratio to the nodes in the sample that was given to `freeze`.
        """
        from edgefuse.frozen.dynamic import latency

        return latency.estimate(self._run, self._rows_for(nodes, edges, graphs))

    def benchmark(self, *args: Any, runs: int = 1000, **kwargs: Any) -> Benchmark:
        """Times calls with these arguments one after another, and drops none."""
        from edgefuse.frozen import latency

        graph = self._graph
        given = self._run.rows_in(arguments_of(graph.parameters, graph.takes_data, args, kwargs))[1]
        return latency.benchmark(lambda: self(*args, **kwargs), runs, self._run.threads_for(given))

    def timeline(
        self,
        path: str | os.PathLike[str],
        *,
        nodes: int | None = None,
        edges: int | None = None,
        graphs: int | None = None,
    ) -> None:
        """Draws each thread's predicted work on such a request, and the arena, as .png, .svg or .pdf."""
        from edgefuse.frozen import picture

        arena = self._run.stages.arena_for(self._rows_for(nodes, edges, graphs))
        picture.save(path, self._graph, arena, self.estimate(nodes=nodes, edges=edges, graphs=graphs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, which holds the weights. It is replaced whole or not at all."""
        file.save(self._graph, Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        from edgefuse.frozen.plan import _from_bytes

        return _from_bytes, (file.to_bytes(self._graph), "the pickled plan")

    def __repr__(self) -> str:
        graph = self._graph
        names = _size_names(graph)
        shapes = {each: _shape(each.shape_with(each.size), names) for each in graph.inputs}
        inputs = (f"{printable(each.name)} {shape}" for each, shape in shapes.items())
        outputs = (_shape(shape, names) for shape in graph.output_shapes)
        lines = [f"Dynamic plan from {', '.join(inputs)} to {', '.join(outputs)}"]
        steps = text.step_lines(self._run.stages)
        for at, groups in enumerate(self._run.stages.groups, 1):
            for rows, group in sorted(groups.items()):
                shared = f"{names.get(rows, f'{rows} rows')}, in blocks of {group.block}"
                lines.append(f"Stage {at}: {'one thread' if rows == ONE_THREAD else shared}")
                lines += [steps[step] for step in group.steps]
        return "\n".join(lines)


def _size_names(graph: DynamicGraph) -> dict[int, str]:
    names: dict[int, str] = {}
    for size in graph.dynamic_sizes:
        role = str(graph.typical[size].role) if size in graph.typical else "rows"
        earlier = sum(name.startswith(role) for name in names.values())
        names[size] = f"{role}{earlier + 1}" if earlier else role
    return names


def _shape(shape: tuple[int, ...], names: dict[int, str]) -> str:
    return f"[{', '.join(names.get(size, str(size)) for size in shape)}]"
