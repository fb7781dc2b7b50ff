"""PNAConv: three stages for each tower, which project the nodes, aggregate the messages, and project the aggregates.

The first Linear of a message is applied to the nodes. A scaler is one number a node, so it multiplies the narrow result
of the last Linear, and the scaled copies of the aggregates are never made.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import PNAConv, aggr

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.edge_ends import EdgeEnds
from edgefuse.ir.break_even import STAGED_TOWERS
from edgefuse.ir.elementwise import clamp, if_at_most, sqrt
from edgefuse.ir.expressions import Domain, Expr, if_equal
from edgefuse.ir.primitives import Columns, concat
from edgefuse.ir.stage_graph import Arguments, StageGraph, scatter
from edgefuse.pyg.blocks.networks import (
    Form,
    Network,
    apply_forms,
    is_float32,
    linear_step,
    read_network,
    run_network,
)
from edgefuse.pyg.blocks.projections import applied
from edgefuse.pyg.blocks.staged import check_rows, ends_of, own_copy
from edgefuse.pyg.preconditions import Unsupported, is_untouched
from edgefuse.pyg.registry import Outcome, staged_path
from edgefuse.runtime import stage_graphs

_MIN_VARIANCE = 1e-5
_AGGREGATORS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
    aggr.VarAggregation: "var",
    aggr.StdAggregation: "std",
}
_TOTALS = {"mean": ("sum",), "var": ("sum", "squares"), "std": ("sum", "squares")}  # or else its own
_SCALERS = {
    "identity": lambda degree, _: torch.ones_like(degree),
    "amplification": lambda degree, module: torch.log(degree + 1) / module.avg_deg_log,
    "attenuation": lambda degree, module: module.avg_deg_log / torch.log(degree.clamp(min=1) + 1),
    "linear": lambda degree, module: degree / module.avg_deg_lin,
    "inverse_linear": lambda degree, module: module.avg_deg_lin / degree.clamp(min=1),
}


class _Tower(NamedTuple):
    before: Network  # the sum
    after: Network


def _totals_for(aggregators: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(total for name in aggregators for total in _TOTALS.get(name, (name,))))


@functools.cache
def _projected_ends(width: int) -> StageGraph:
    arguments = Arguments()
    x = arguments.leaf(Domain.EDGE, width)
    ends = (arguments.linear(x, width, True), arguments.linear(x, width, False))
    return StageGraph(arguments.count, ends)


@functools.cache
def _aggregated(
    width: int, has_edges: bool, forms: tuple[Form, ...], aggregators: tuple[str, ...]
) -> StageGraph:
    arguments = Arguments()
    first = arguments.leaf(Domain.TARGET, width) + arguments.leaf(Domain.SOURCE, width)
    if has_edges:
        first = first + arguments.linear(arguments.leaf(Domain.EDGE, width), width, False)
    message = [first, *apply_forms(first, forms, arguments)][-1]
    totals = (
        scatter(message * message, Domain.TARGET)
        if how == "squares"
        else scatter(message, Domain.TARGET, how)
        for how in _totals_for(aggregators)
    )
    return StageGraph(arguments.count, tuple(totals), (first, message))


def _aggregate(name: str, totals: dict[str, Expr], degree: Expr) -> Expr:
    if name in ("sum", "min", "max"):
        return if_equal(degree, 0, 0, totals[name])
    count = clamp(degree, 1)
    mean = totals["sum"] / count
    if name == "mean":
        return mean
    variance = totals["squares"] / count - mean * mean
    deviation = sqrt(clamp(variance, _MIN_VARIANCE))
    return variance if name == "var" else if_at_most(deviation, math.sqrt(_MIN_VARIANCE), 0, deviation)


@functools.cache
def _projected_aggregates(width: int, outputs: int, aggregators: tuple[str, ...], scalers: int) -> StageGraph:
    arguments = Arguments()
    totals: dict[str, Expr] = {how: arguments.leaf(Domain.EDGE, width) for how in _totals_for(aggregators)}
    degree = arguments.leaf(Domain.EDGE, 1)
    aggregates = concat(_aggregate(name, totals, degree) for name in aggregators)
    unscaled = arguments.linear(aggregates, scalers * outputs, False)
    out = arguments.linear(arguments.leaf(Domain.EDGE, width), outputs, True)
    for at in range(scalers):
        out = out + Columns(unscaled, at * outputs, outputs) * arguments.leaf(Domain.EDGE, 1)
    return StageGraph(arguments.count, (out,))


def _aggregators(module: Any) -> tuple[str, ...]:
    if type(module) is not aggr.DegreeScalerAggregation or not all(map(is_untouched, module.modules())):
        raise Unsupported("its aggregation has hooks, or was replaced")
    is_joined = type(module.aggr) is aggr.MultiAggregation and module.aggr.mode == "cat"
    parts = list(module.aggr.aggrs) if is_joined else [module.aggr]
    for part in parts:
        if type(part) not in _AGGREGATORS or vars(getattr(part, "var_aggr", part)).get("semi_grad"):
            raise Unsupported(f"there is no stage for its {type(part).__name__}")
    has_averages = is_float32(module.avg_deg_lin, 1) and is_float32(module.avg_deg_log, 1)
    if not (has_averages and module.scaler and all(name in _SCALERS for name in module.scaler)):
        raise Unsupported("there is no stage for its scalers")
    return tuple(_AGGREGATORS[type(part)] for part in parts)


def _read_tower(before: Any, after: Any, width: int, parts: int, aggregates: int) -> _Tower:
    tower = _Tower(read_network(before, parts * width), read_network(after, (aggregates + 1) * width))
    for network in tower:
        if network.rest or not network.steps or any(step.norm for step in network.steps):
            raise Unsupported("a tower has hooks, or more than Linears and activations")
    first = Form("linear", width, True)
    last = tower.after.steps[0].form
    if tower.before.steps[0].form != first or tower.before.steps[-1].form.width != width:
        raise Unsupported("a tower's messages have another width than its input")
    if last != first._replace(width=last.width):
        raise Unsupported("a tower's second network does not begin with a Linear that has a bias")
    return tower


@staged_path(PNAConv, STAGED_TOWERS)
def pna(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None) -> Outcome:
    width = layer.F_in
    if check_rows(x, "x", x.shape[0]) != width * (layer.towers if layer.divide_input else 1):
        raise Unsupported("x does not have the layer's width")
    if edge_attr is not None:
        edge_width = check_rows(edge_attr, "edge_attr", edge_index.shape[1])
        encoder = linear_step(getattr(layer, "edge_encoder", None), edge_width)
        if encoder is None or encoder.form.width != width:
            raise Unsupported("its edge_encoder has hooks, or does not fit edge_attr")
    aggregators = _aggregators(layer.aggr_module)
    scalers = layer.aggr_module.scaler
    if not len(layer.pre_nns) == len(layer.post_nns) == layer.towers or layer.node_dim != 0:
        raise Unsupported("its towers or its node_dim were changed")
    towers = [
        _read_tower(before, after, width, 2 if edge_attr is None else 3, len(aggregators) * len(scalers))
        for before, after in zip(layer.pre_nns, layer.post_nns, strict=True)
    ]
    edges = ends_of(layer, edge_index, x)

    x = own_copy(x)
    encoded = [] if edge_attr is None else [applied(layer.edge_encoder, for_reading(edge_attr))]
    targets = edge_index[1 if layer.flow == "source_to_target" else 0]
    degree = torch.bincount(targets, minlength=len(x)).float().unsqueeze(1)
    scales = [_SCALERS[name](degree, layer.aggr_module) for name in scalers]
    outs = []
    for tower, own in zip(
        towers, x.split(width, 1) if layer.divide_input else [x] * len(towers), strict=True
    ):
        totals = _totals(tower.before, edges, own, encoded, aggregators)
        outs.append(_update(tower.after, own, [*totals, degree], scales, aggregators))
    return Outcome(applied(layer.lin, torch.cat(outs, 1)), "replays three stages for each tower")


def _totals(
    network: Network, edges: EdgeEnds, x: Tensor, encoded: list[Tensor], aggregators: tuple[str, ...]
) -> list[Tensor]:
    width = x.shape[1]
    first, *later = network.steps
    weight, bias = first.tensors
    of_target, of_source, *of_edge = weight.split(width, 1)
    ends = stage_graphs.run(_projected_ends(width), x.shape[0], x, of_target, bias, of_source)
    graph = _aggregated(width, bool(encoded), tuple(step.form for step in later), aggregators)
    parameters = [each.clone() if each.dim() == 1 else each for step in later for each in step.tensors]
    return list(stage_graphs.run(graph, edges, *ends, *encoded, *of_edge, *parameters))


def _update(
    network: Network, x: Tensor, totals: list[Tensor], scales: list[Tensor], aggregators: tuple[str, ...]
) -> Tensor:
    width = x.shape[1]
    first, *later = network.steps
    weight, bias = first.tensors
    of_own, of_aggregates = weight.split([width, weight.shape[1] - width], 1)
    by_scaler = of_aggregates.unflatten(1, (len(scales), -1)).transpose(0, 1).flatten(0, 1)
    graph = _projected_aggregates(width, len(weight), aggregators, len(scales))
    (out,) = stage_graphs.run(graph, x.shape[0], *totals, by_scaler, x, of_own, bias, *scales)
    return run_network(out, Network(later, []))
