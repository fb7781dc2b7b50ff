"""GMMConv, or MoNet: each edge's matrix is a mixture, whose coefficients are Gaussians of the edge's features."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GMMConv

from edgefuse.pyg.blocks import mixtures
from edgefuse.pyg.blocks.neighbours import aggregated_first, projected_first
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime.executors import is_finite

_VARIANCE_FLOOR = 1e-15  # PyG's


@fast_path(GMMConv, edge_width=lambda layer: layer.kernel_size * layer.out_channels)
def gmm(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Outcome:
    if layer.separate_gaussians:
        raise Unsupported("it has separate Gaussians for each pair of features")
    operands = mixtures.checked_operands(layer, x, edge_index, edge_attr, size)
    sources = operands.sources
    _check_shapes(layer, sources, edge_attr)
    inputs = sources.shape[1]

    gaussians = _gaussians(layer, edge_attr)
    if inputs <= layer.out_channels and is_finite(sources) and is_finite(layer.g):
        matrices = layer.g.unflatten(1, (layer.kernel_size, -1)).transpose(0, 1)
        out = mixtures.sum_then_project(operands, gaussians, matrices)
        method = aggregated_first(inputs)
    else:
        out = mixtures.project_then_sum(operands, gaussians, layer.g)
        method = projected_first(layer.out_channels)
    root = None if operands.targets is None else layer.root
    return Outcome(
        mixtures.with_root(out, root, operands.targets, layer.bias), f"{method}, for each Gaussian"
    )


def _gaussians(layer: Any, edge_attr: Tensor) -> Tensor:
    """[edges, Gaussians]. One feature at a time, since torch is slow along a short last dimension."""
    factors = -0.5 / (layer.sigma.square() + _VARIANCE_FLOOR)
    per_feature = zip(edge_attr.split(1, 1), layer.mu.t().contiguous(), factors.t().contiguous(), strict=True)
    terms = ((feature - centres).square() * own for feature, centres, own in per_feature)
    return functools.reduce(torch.add, terms).exp()


def _check_shapes(layer: Any, x: Tensor, edge_attr: Tensor) -> None:
    count = layer.kernel_size
    shapes = [
        (edge_attr, len(edge_attr), layer.dim),
        (layer.mu, count, layer.dim),
        (layer.sigma, count, layer.dim),
        (layer.g, x.shape[1], count * layer.out_channels),
    ]
    if not (all(mixtures.is_like(tensor, x, *shape) for tensor, *shape in shapes) and layer.g.numel()):
        raise Unsupported("edge_attr or a parameter does not have the shape and type that x implies")
