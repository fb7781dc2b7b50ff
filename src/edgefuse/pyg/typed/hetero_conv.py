"""HeteroConv with a sum or a mean over its relations."""

import functools
from typing import Any

import torch
from torch_geometric.nn import HeteroConv
from torch_geometric.nn.conv import hetero_conv

from edgefuse.pyg import replacements
from edgefuse.pyg.blocks.typed_modules import check_stock
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.typed import sizes, sums
from edgefuse.pyg.typed.sums import RelationCall

_ABSENT = object()


def pays(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    arguments = (*args, *kwargs.values())
    if sizes.are_tiny(arguments) or type(module) is not HeteroConv:
        return False
    return sizes.joining_pays(arguments, sums.width_of(next(module.convs.children(), None)))


def attempt(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        check_stock(module, HeteroConv)
    except Unsupported:
        return NotImplemented
    are_dictionaries = all(type(each) is dict for each in (*args, *kwargs.values()))
    are_named_so = all(name.endswith("_dict") for name in kwargs)
    if not (module.aggr in ("sum", "mean") and are_dictionaries and are_named_so):
        return NotImplemented
    return _call_hetero_conv(module, args, kwargs)


def _call_hetero_conv(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (replacements.is_stock_code(hetero_conv.group) and sums.may_join(list(module.convs.values()))):
        return NotImplemented
    calls = []
    for kind, layer in module.convs.items():
        if any(kind in each for each in (*args, *kwargs.values())):
            given = [found for each in args if (found := _argument(each, kind)) is not _ABSENT]
            named = {name.removesuffix("_dict"): _argument(each, kind) for name, each in kwargs.items()}
            named = {name: found for name, found in named.items() if found is not _ABSENT}
            calls.append(RelationCall(layer, tuple(given), named, kind[-1]))
    results = {}
    for key, parts in sums.partial_sums(calls).items():
        count = sum(call.total == key for call in calls)
        if len(parts) == count:
            results[key] = _grouped(parts, module.aggr)
        else:
            results[key] = _grouped(parts, "sum") / count if module.aggr == "mean" else _grouped(parts, "sum")
    return results


def _grouped(parts: list[Any], aggr: str) -> Any:
    """As stock's `group`, but a sum is not stacked first, so that lazy tensors stay lazy."""
    if aggr == "sum" and _are_alike(parts):
        return functools.reduce(torch.add, parts)
    return hetero_conv.group(parts, aggr)


def _argument(values: dict[Any, Any], kind: tuple[str, str, str]) -> Any:
    """What a relation's layer gets of a dictionary, which holds values for relations or for types of node."""
    source, _, target = kind
    if kind in values:
        return values[kind]
    if source == target:
        return values.get(source, _ABSENT)
    return (values.get(source), values.get(target)) if source in values or target in values else _ABSENT


def _are_alike(parts: list[Any]) -> bool:
    """Whether adding them is what stock's `stack` and `sum` do, which neither broadcast nor round between terms."""
    return all(
        isinstance(each, torch.Tensor) and each.dtype == torch.float32 and each.shape == parts[0].shape
        for each in parts
    )
