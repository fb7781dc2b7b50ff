"""What the patch asks of sharded tensors: a graph for a fast path, and a lazy gather for any other layer."""

from typing import Any

from torch import Tensor

from edgefuse.distributed.tensor import programs
from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.graphs import ShardedGraph
from edgefuse.distributed.tensor.placing import extended, indexed, spread
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.ir.expressions import Domain
from edgefuse.pyg.preconditions import Unsupported


@rule("looped")
def _graph(call: Call) -> ShardedGraph:
    sources, targets, (num_targets, num_sources), loops = call.args
    world = targets.space.world
    ends = (world.space_for(num_sources), _targets_of(targets, num_targets))
    if loops is not None and not loops == num_sources == num_targets:
        raise Unsupported("its self loops are on a bipartite graph")
    ends = (ends[1], ends[1]) if num_sources == num_targets else ends
    sources = spread(sources, targets.space)
    key = ("graph", sources.content(), targets.content(), *(end.name for end in ends), loops)
    graph = world.once(key, lambda: ShardedGraph(sources, targets, ends, loops is not None))
    if not graph.is_at_targets:
        raise Unsupported("its edges do not lie with their targets, as when it reverses them")
    world.note(graph.spaces[Domain.EDGE])
    return graph


def _targets_of(index: Sharded, size: int) -> Any:
    home = index.space.targets
    return home if home is not None and home.size == size else index.space.world.space_for(size)


@rule("execute")
def _execute(call: Call) -> Tensor:
    return programs.run(*call.args)


@rule("lazy_rows")
def _lazy_rows(call: Call) -> Tensor | None:
    """The layer's own code runs on our edges, numbered as if the far rows came after our own."""
    visit, x, index, ends = call.args
    if not all(isinstance(end, Sharded) for end in ends) or (isinstance(x, Sharded) and x.axis):
        return None
    space = x.space if isinstance(x, Sharded) else index.space.world.space_for(len(x))
    way, numbers = indexed(space, index)
    other = ends[1] if ends[0].content() == index.content() else ends[0]
    size = int(other.max()) + 1 if other.token is None else _bound(other)
    candidates = (space, other.space.targets, *space.world.nodes)
    first = [other.space.targets] if other is ends[1] else []
    home = next((each for each in (*first, *candidates) if each is not None and each.size >= size), None)
    rows = extended(spread(x, space), way)
    if home is not None:
        others = indexed(home, other)[1]
        lazy = visit.local_rows(rows, numbers, (numbers, others) if other is ends[1] else (others, numbers))
        if lazy is not None:
            return Sharded(lazy, index.space)
    return Sharded(rows.index_select(0, numbers), index.space)


def _bound(index: Sharded) -> int:
    return index.space.world.once(("bound", index.token), lambda: int(index.max()) + 1)
