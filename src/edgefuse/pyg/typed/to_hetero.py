"""The module that `to_hetero` makes: an FX graph that calls a layer for each relation, and adds up their results.

The module stays as it is. We keep a copy of its graph in which each such run of layers and additions is one call.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch_geometric.nn import MessagePassing

from edgefuse.pyg.preconditions import has_hooks
from edgefuse.pyg.typed import sizes, sums
from edgefuse.pyg.typed.sums import RelationCall
from edgefuse.pyg.typed.terms import KINDS


@dataclass(frozen=True)
class _Rewritten:
    forward: Callable[..., Any]  # which takes the module first
    paths: tuple[str, ...]  # of the layers in its runs
    width: int  # of the widest of their results


_rewritten: weakref.WeakKeyDictionary[Any, _Rewritten | None] = (
    weakref.WeakKeyDictionary()
)  # by the stock forward


def pays(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Every GraphModule comes here, whoever made it. One that is given no dictionary is never looked at."""
    arguments = (*args, *kwargs.values())
    if sizes.are_tiny(arguments):
        return False
    if type(module).forward not in _rewritten:
        return True
    rewritten = _rewritten[type(module).forward]
    return rewritten is not None and sizes.joining_pays(arguments, rewritten.width)


def attempt(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward = type(module).forward
    if forward not in _rewritten:
        _rewritten[forward] = _rewrite(module)
        if not pays(module, args, kwargs):
            return NotImplemented
    rewritten = _rewritten[forward]
    if rewritten is None or "forward" in vars(module) or has_hooks(module):
        return NotImplemented
    return _call_rewritten(module, rewritten, args, kwargs)


def _call_rewritten(module: Any, rewritten: _Rewritten, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not sums.may_join([_submodule(module, path) for path in rewritten.paths]):
        return NotImplemented
    return rewritten.forward(module, *args, **kwargs)


def _submodule(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = module._modules[name] if name in module._modules else getattr(module, name)
    return module


def _call_submodule(module: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
    return _submodule(module, path)(*args, **kwargs)


def _totals(module: Any, *calls: tuple[str, tuple[Any, ...], dict[str, Any], int]) -> dict[Any, Any]:
    relations = [RelationCall(_submodule(module, path), *rest) for path, *rest in calls]  # type: ignore[arg-type]
    return {total: _added_in_pairs(parts) for total, parts in sums.partial_sums(relations).items()}


def _added_in_pairs(parts: list[Any]) -> Any:
    """In `to_hetero`'s order."""
    queue = deque(parts)
    while len(queue) > 1:
        queue.append(torch.add(queue.popleft(), queue.popleft()))
    return queue[0]


def _rewrite(module: Any) -> _Rewritten | None:
    if not any(type(each) in KINDS for each in module.modules()):
        return None
    nodes = list(module.graph.nodes)
    if any(node.op == "get_attr" for node in nodes) or not _is_all_there_is(module):
        return None
    runs = [
        run for run in _runs(module, nodes) if any(_is_addition(user) for node in run for user in node.users)
    ]
    if not runs:
        return None
    graph = Graph()
    root = graph.placeholder("edgefuse_module")
    copies: dict[Node, Any] = {}
    starts = {run[0]: run for run in runs}
    for node in nodes:
        if node in starts:
            copies |= _add_run(graph, root, starts[node], copies)
        elif node in copies:
            continue
        elif node.op == "call_module":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(_call_submodule, (root, node.target, *args), kwargs)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    paths = tuple(str(node.target) for run in runs for node in run)
    width = max(sums.width_of(_submodule(module, path)) for path in paths)
    return _Rewritten(GraphModule(torch.nn.Module(), graph).forward, paths, width)


def _is_all_there_is(module: Any) -> bool:
    """Whether its nodes alone give its forward. They do not if it was edited since, or has a signature of its own."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    is_generated = getattr(type(module).forward, "__code__", None) is not None
    is_generated = is_generated and type(module).forward.__code__.co_filename.startswith("<eval_with_key>")
    return is_generated and graph.python_code("self").src == module.code


def _runs(module: Any, nodes: list[Node]) -> list[list[Node]]:
    """Of consecutive calls of layers, none of which reads the result of another."""
    runs: list[list[Node]] = [[]]
    for node in nodes:
        is_layer = node.op == "call_module" and isinstance(
            _submodule(module, str(node.target)), MessagePassing
        )
        if not is_layer or any(each in runs[-1] for each in node.all_input_nodes):
            runs.append([])
        if is_layer:
            runs[-1].append(node)
    return [run for run in runs if run]


def _is_addition(node: Node) -> bool:
    """Whether it adds two different values that nothing else reads."""
    is_sum = node.op == "call_function" and node.target is torch.add and not node.kwargs
    operands = node.all_input_nodes
    return is_sum and len(operands) == len(node.args) == 2 and all(len(each.users) == 1 for each in operands)


def _add_run(graph: Graph, root: Node, run: list[Node], copies: dict[Node, Any]) -> dict[Node, Any]:
    """Returns the new nodes that stand for the run's totals, and None for each node that they replace."""
    totals = {node: [node] for node in run}  # the layers that each adds up
    replaced: dict[Node, Any] = {}
    waiting = deque(run)
    while waiting:
        for user in waiting.popleft().users:
            if _is_addition(user) and all(each in totals for each in user.all_input_nodes):
                totals[user] = [layer for each in user.all_input_nodes for layer in totals.pop(each)]
                replaced |= dict.fromkeys(user.all_input_nodes)
                waiting.append(user)
    numbers = {layer: number for number, layers in enumerate(totals.values()) for layer in layers}
    calls: list[Any] = [
        (node.target, *torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__), numbers[node])
        for node in run
    ]
    results = graph.call_function(_totals, (root, *calls))
    return replaced | {
        total: graph.call_function(operator.getitem, (results, number)) for number, total in enumerate(totals)
    }
