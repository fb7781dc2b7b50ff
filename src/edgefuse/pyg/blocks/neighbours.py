"""A layer's aggregation of its neighbours, with the projections around it."""

from typing import Any

from torch import Tensor

from edgefuse.frontend.lazy.ownership import owned_if_large
from edgefuse.ops.aggregate import Adjacency, aggregate, combined_aggregate
from edgefuse.pyg.blocks.input_cache import cached_aggregate
from edgefuse.pyg.blocks.projections import applied, linear, project_early, summed
from edgefuse.pyg.callers import demand_of
from edgefuse.pyg.preconditions import Features, is_plain_linear
from edgefuse.pyg.registry import Outcome
from edgefuse.runtime.executors import executor_for


def aggregated_first(width: int) -> str:
    return f"aggregates at width {width}, then projects"


def projected_first(width: int) -> str:
    return f"projects, then aggregates at width {width}"


def for_network(layer: Any, box: list[Tensor]) -> Tensor:
    """A new aggregate, which only `box` holds. A large one becomes lazy, so the layer's network runs in stages."""
    return owned_if_large(box, demand_of(layer)) if executor_for().sees_values else box[0]


def neighbours_and_root(
    layer: Any, adjacency: Adjacency, reductions: list[str], x: Features, lin: Any, root: Any
) -> Outcome:
    """lin(aggregate(sources)) + root(targets), in as few passes over memory as the two modules allow."""
    sources: Tensor = x.sources
    targets: Any = x.targets
    is_plain_root = is_plain_linear(root) and root.bias is None
    if is_plain_root or root is None:
        x_is_saved = is_plain_root and root.weight.requires_grad and _base(sources) is _base(targets)
        shares_x = root is not None and sources is targets
        if early := project_early(
            adjacency, sources, lin, reductions, x_is_saved, root if shares_x else None
        ):
            offset = (
                early[1] if shares_x else lin.bias if root is None else linear(targets, root.weight, lin.bias)
            )
            return Outcome(
                aggregate(adjacency, early[0], reductions[0], offset), projected_first(early[0].shape[-1])
            )
    if len(reductions) == 1 and is_plain_linear(lin):  # then nobody else sees the aggregate
        reduced = cached_aggregate(adjacency, sources, reductions[0])
    else:
        reduced = combined_aggregate(layer.aggr_module, adjacency, sources, reductions)
    out = applied(lin, reduced) if root is None else summed(lin, reduced, root, targets)
    return Outcome(out, aggregated_first(sources.shape[-1]))


def _base(tensor: Tensor) -> Tensor:
    """Views of one base share the counter by which autograd notices a change."""
    return tensor if tensor._base is None else tensor._base
