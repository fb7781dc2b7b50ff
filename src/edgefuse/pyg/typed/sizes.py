"""From which size the paths for typed graphs beat stock. These rules run at every call, so they read only shapes.

Stock pays for each relation, where other layers pay only for edges. So each rule adds up what our path saves, in
nanoseconds as measured on two cores, and compares that with its fixed cost in the worst case: a forward pass on a new
graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FastRGCNConv, HGTConv, RGCNConv

from edgefuse.core import settings, watch
from edgefuse.runtime.executors import executor_for

_FIXED_COST = 1_500_000  # of preparing relations and launching a product by type
_FIXED_COST_OF_BUNDLE = 2_500_000
_FIXED_COST_OF_HGT = 3_500_000
_FIXED_COST_OF_SUM = 1_200_000  # of one relation that is aggregated by itself
_COST_OF_CHECKS = 60_000  # of one relation's layer
_MULTIPLY_ADDS_A_NANOSECOND = 50
_MIN_ELEMENTS_BY_KEY = 1 << 20
_MIN_JOINED_ELEMENTS = 1 << 15  # in a module's dictionaries
_ELEMENTS_AN_ENTRY = 1 << 10


def _pays(saving: Any, cost: int) -> bool:
    """A back end that was asked for by name always runs. A tracer's sizes are not numbers."""
    return (saving >= cost) is True or settings.backend() != "auto"


def _length(tensor: Any, dimension: int) -> int:
    shape = tensor.shape if isinstance(tensor, Tensor) and not tensor.is_nested else ()
    return shape[dimension] if shape else 0


def _first_two(args: tuple[Any, ...], kwargs: dict[str, Any], first: str, second: str) -> tuple[Any, Any]:
    return args[0] if args else kwargs.get(first), args[1] if len(args) > 1 else kwargs.get(second)


def _rgcn_pays(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Each turn of stock's loop over the relations makes an aggregate and a product for all targets."""
    x, edge_index = _first_two(args, kwargs, "x", "edge_index")
    targets = x[-1] if type(x) is tuple and x else x
    nodes = layer.in_channels_l if targets is None else _length(targets, 0)
    depth = layer.in_channels_l if _has_features(x) else layer.out_channels
    in_loop = layer.num_relations * (130_000 + nodes * (depth + layer.out_channels))
    return _pays(in_loop + _length(edge_index, -1) * depth // 2, _FIXED_COST)


def _fast_rgcn_pays(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Stock copies a weight for each edge, and makes a one-hot row of its type."""
    x, edge_index = _first_two(args, kwargs, "x", "edge_index")
    depth = layer.in_channels_l // (layer.num_blocks or 1) if _has_features(x) else 1
    return _pays(_length(edge_index, -1) * (depth * layer.out_channels + layer.num_relations), _FIXED_COST)


def _has_features(x: Any) -> bool:
    sources = x[0] if type(x) is tuple and x else x
    return isinstance(sources, Tensor) and sources.dtype.is_floating_point


def _hgt_pays(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Stock loops over the heads of all relations, and projects all nodes of a relation's source type."""
    x_dict, edge_index_dict = _first_two(args, kwargs, "x_dict", "edge_index_dict")
    if type(x_dict) is not dict or type(edge_index_dict) is not dict:
        return False
    saving = 70_000 * layer.heads * len(layer.edge_types) - 100_000 * len(x_dict)
    for kind, edge_index in edge_index_dict.items():
        nodes = _length(x_dict.get(kind[0]), 0) if type(kind) is tuple and kind else 0
        saving += (4 * _length(edge_index, -1) + 4 * nodes) * layer.out_channels
    return _pays(saving, _FIXED_COST_OF_HGT)


LAYER_RULES: dict[type, Callable[..., bool]] = {
    RGCNConv: _rgcn_pays,
    FastRGCNConv: _fast_rgcn_pays,
    HGTConv: _hgt_pays,
}


def layer_pays(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """None for a layer that the rule on edges decides, which includes a typed one that its fast path would refuse."""
    rule = LAYER_RULES.get(type(layer))
    if rule is None or watch.sharded_jobs or not executor_for().may_run_stock:
        return None
    if not all(isinstance(each, Tensor | dict) for each in args[1:2]):
        return None
    weight = getattr(layer.k_rel if type(layer) is HGTConv else layer, "weight", None)
    suits = isinstance(weight, Tensor) and weight.is_cpu and weight.dtype is torch.float32
    return rule(layer, args, kwargs) if suits else None


def by_row_pays(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    rows = _length(args[0] if args else kwargs.get("x"), 0)
    features = module.in_channels + module.out_channels
    return _pays(16_000 * module.num_types + rows * (features - 32) // 2, _FIXED_COST)


def by_key_pays(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x_dict = args[0] if args else kwargs.get("x_dict")
    largest = 0
    for x in x_dict.values() if type(x_dict) is dict else ():
        if type(x) is Tensor and x.is_cpu and x.numel() > largest:
            largest = x.numel()
    return _pays(largest, _MIN_ELEMENTS_BY_KEY)


def root_saving(targets: int, depth: int, width: int) -> int:
    """Of a relation whose root weight is added to the others', and which has no result of its own."""
    return targets * (depth * width // _MULTIPLY_ADDS_A_NANOSECOND + 3 * width)


def bundle_saving(edges: int, targets: int, depth: int, width: int) -> int:
    """Of a relation that shares a product by type with others."""
    on_edges = max(
        edges * (depth - 44), -100_000
    )  # sorting an edge costs as much as stock's sum of 44 features
    return 110_000 + on_edges + targets * depth + root_saving(targets, depth, width)


def bundle_pays(saving: int) -> bool:
    return _pays(saving, _FIXED_COST_OF_BUNDLE)


def single_pays(saving: int) -> bool:
    return _pays(saving, _FIXED_COST_OF_SUM)


def are_tiny(arguments: Sequence[Any]) -> bool:
    """A first look at the dictionaries among a module's arguments, which takes less time than `joining_pays`."""
    elements = 0
    for values in arguments:
        for value in values.values() if type(values) is dict else ():
            if type(value) is Tensor and not value.is_cpu:  # products by type are for the CPU
                return True
            elements += _ELEMENTS_AN_ENTRY + (
                value.numel() if type(value) is Tensor else _MIN_JOINED_ELEMENTS // 4
            )
    return not (elements and _pays(elements, _MIN_JOINED_ELEMENTS))


def joining_pays(arguments: Sequence[Any], width: int) -> bool:
    """Whether to look at the layers of a module that is given these dictionaries, and whose results are so wide."""
    nodes = {}
    edges = {}
    for values in arguments:
        for key, value in values.items() if type(values) is dict else ():
            if type(key) is not tuple:
                nodes[key] = value
            elif type(value) is Tensor and value.dtype is torch.int64 and len(key) == 3:
                edges[key] = _length(value, -1)
    savings: dict[Any, list[int]] = {}
    for (source, _, target), count in edges.items():
        x = nodes.get(source)
        depth = max(_length(x, -1), width) if _has_features(x) else width
        savings.setdefault(target, []).append(
            bundle_saving(count, _length(nodes.get(target), 0), depth, width)
        )
    gain = sum(
        max(sum(each) - _FIXED_COST_OF_BUNDLE, -_COST_OF_CHECKS * len(each)) for each in savings.values()
    )
    return _pays(gain, 1)
