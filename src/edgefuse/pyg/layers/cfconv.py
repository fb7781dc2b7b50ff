"""SchNet's CFConv: one stage takes each edge through the filter network, the cutoff and the sum, and stores nothing."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.models.schnet import CFConv

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.ir.break_even import STAGED_FILTERS
from edgefuse.ir.expressions import Domain
from edgefuse.ir.stage_graph import Arguments, StageGraph, scatter
from edgefuse.pyg.blocks.networks import Form, apply_forms, linear_step, read_network
from edgefuse.pyg.blocks.projections import applied
from edgefuse.pyg.blocks.staged import check_rows, ends_of, own_copy
from edgefuse.pyg.preconditions import Unsupported, only_reduction
from edgefuse.pyg.registry import Outcome, staged_path
from edgefuse.runtime import stage_graphs


@functools.cache
def _filtered_sum(basis: int, has_tiny_values: bool, forms: tuple[Form, ...]) -> StageGraph:
    arguments = Arguments()
    filters = apply_forms(arguments.leaf(Domain.EDGE, basis, has_tiny_values), forms, arguments)[-1]
    filters = filters * arguments.leaf(Domain.EDGE, 1)
    message = arguments.leaf(Domain.SOURCE, filters.width) * filters
    return StageGraph(arguments.count, (scatter(message, Domain.TARGET),))


@staged_path(CFConv, STAGED_FILTERS)
def cfconv(layer: Any, x: Any, edge_index: Any, edge_weight: Any, edge_attr: Any) -> Outcome:
    edges = edge_index.shape[1]
    first = linear_step(layer.lin1, check_rows(x, "x", x.shape[0]))
    basis = check_rows(edge_attr, "edge_attr", edges)
    if not (isinstance(edge_weight, Tensor) and edge_weight.shape == (edges,)):
        raise Unsupported("edge_weight is not a vector with an entry for each edge")
    check_rows(edge_weight.unsqueeze(1), "edge_weight", edges)
    only_reduction(layer, ("sum",))
    steps, rest = read_network(layer.nn, basis)
    forms = tuple(step.form for step in steps)
    if rest or not steps or any(step.norm for step in steps):
        raise Unsupported("its filter network has hooks, or more than Linears and activations")
    if first is None or first.form.width != forms[-1].width or isinstance(layer.cutoff, Tensor):
        raise Unsupported("its lin1 has hooks or does not fit its filters, or its cutoff is a tensor")
    ends = ends_of(layer, edge_index, x)

    envelope = 0.5 * (torch.cos(for_reading(edge_weight) * math.pi / layer.cutoff) + 1.0)
    is_saved_by_stock = forms[0].op == "linear" and steps[0].tensors[0].requires_grad
    edge_attr = for_reading(edge_attr) if is_saved_by_stock else own_copy(edge_attr)
    lowest, highest = map(float, torch.aminmax(edge_attr.detach()))
    graph = _filtered_sum(
        basis, -1 <= lowest <= highest <= 1, forms
    )  # as for Gaussians, whose tails are tiny
    parameters = [each.clone() if each.dim() == 1 else each for step in steps for each in step.tensors]
    projected = applied(layer.lin1, for_reading(x))
    (total,) = stage_graphs.run(graph, ends, edge_attr, *parameters, envelope.unsqueeze(1), projected)
    return Outcome(applied(layer.lin2, total), "replays one stage for its filters and their sum")
