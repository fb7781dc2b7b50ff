"""NNConv: the last Linear of its network moves from the edges to the nodes.

That Linear makes each edge's matrix a mixture of its weight's columns, with the hidden features as coefficients.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import MLP, NNConv

from edgefuse.ir.break_even import EDGE_MATRICES
from edgefuse.pyg.blocks.mixtures import Operands, checked_operands, is_like, sum_then_project, with_root
from edgefuse.pyg.preconditions import Unsupported, is_plain_linear, is_untouched
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.pyg.replacements import is_torch_function
from edgefuse.runtime.executors import is_finite


class _Network(NamedTuple):
    hidden: Callable[[Tensor], Any]  # all that comes before the last Linear
    last: Any


def _split(network: Any) -> _Network:
    if type(network) is torch.nn.Sequential and len(network) and is_untouched(network):
        *first, last = network
        inner = _split(last)
        return _Network(lambda x: inner.hidden(functools.reduce(_called, first, x)), inner.last)
    if type(network) is MLP and _ends_with_linear(network):
        shortened = copy.copy(network)  # which shares the layers
        shortened.plain_last = False
        return _Network(shortened.forward, network.lins[-1])
    return _Network(lambda x: x, network)


def _called(x: Any, module: Any) -> Any:
    return module(x)


def _ends_with_linear(mlp: Any) -> bool:
    is_whole = mlp.plain_last and len(mlp.lins) == len(mlp.norms) + 1
    keeps_all = mlp.dropout[-1] == 0 and is_torch_function(functional.dropout, "dropout")
    return is_whole and keeps_all and is_untouched(mlp) and "forward" not in vars(mlp)


def _may_change_its_input(network: Any) -> bool:
    """A fast path may be given the memory of a lazy tensor, which other values still read."""
    before_linear = itertools.takewhile(lambda module: not is_plain_linear(module), network.modules())
    return any(getattr(module, "inplace", False) for module in before_linear)


@fast_path(NNConv, EDGE_MATRICES, edge_width=lambda layer: layer.in_channels_l * layer.out_channels)
def nn_conv(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Outcome:
    network = _split(layer.nn)
    if not is_plain_linear(network.last):
        raise Unsupported("its network does not end with a Linear, or has hooks")
    if _may_change_its_input(layer.nn):
        raise Unsupported("its network changes edge_attr in place")
    weight = network.last.weight
    operands = checked_operands(layer, x, edge_index, edge_attr, size, moved_matrices=weight.shape[-1])
    _check_last(layer, network.last, operands.sources)
    bias = network.last.bias
    shape = (layer.in_channels_l, layer.out_channels)

    hidden = network.hidden(edge_attr)
    if is_like(hidden, operands.sources, len(edge_attr), weight.shape[1]):
        is_saved_by_stock = weight.requires_grad or not torch.is_grad_enabled()
        coefficients = hidden if is_saved_by_stock else hidden.clone()
        common = None if bias is None else bias.reshape(shape)
        out = sum_then_project(operands, coefficients, weight.t().unflatten(1, shape), common)
        method = f"sums its neighbours for each of {weight.shape[1]} hidden features, then projects"
    else:
        out = _edge_by_edge(layer, operands, network.last(hidden).view(-1, *shape))
        method = "makes a matrix for each edge, as its hidden features are no plain matrix"
    root = layer.lin if layer.root_weight else None
    return Outcome(with_root(out, root, operands.targets, layer.bias), method)


def _check_last(layer: Any, last: Any, x: Tensor) -> None:
    elements = x.shape[1] * layer.out_channels
    hidden = last.weight.shape[-1]
    has_fitting_bias = last.bias is None or is_like(last.bias, x, elements)
    fits = x.shape[1] == layer.in_channels_l and is_like(last.weight, x, elements, hidden)
    if not (fits and has_fitting_bias and last.weight.numel()):
        raise Unsupported("its network's last Linear does not fit x")
    if not all(map(is_finite, (x, *last.parameters()))):
        raise Unsupported("x or its last Linear is not finite")


def _edge_by_edge(layer: Any, operands: Operands, matrices: Tensor) -> Tensor:
    """The network has run and may have drawn random numbers, so it is too late for the layer's own code."""
    edges = operands.edges.matrix
    messages = (operands.sources.index_select(0, edges.columns)[:, None] @ matrices).squeeze(1)
    return layer.aggregate(messages, edges.rows, dim_size=operands.adjacency.topology.num_targets)
