"""A plan's results, and the tuples, lists and dictionaries in which the model returned them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from edgefuse.frontend.views import NoRule

# It is JSON: a result's number, None, or a list of a container's name and its items, each as a key and a tree.
Tree = Any

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}


def flatten(out: Any, tensors: list[Tensor]) -> Tree:
    """Appends the tensors that it finds. Raises NoRule."""
    if isinstance(out, Tensor):
        tensors.append(out)
        return len(tensors) - 1
    if isinstance(out, Mapping) and all(map(is_key, out)):
        return ["dict", *([key, flatten(item, tensors)] for key, item in out.items())]
    if isinstance(out, tuple | list):
        name = "tuple" if isinstance(out, tuple) else "list"
        return [name, *([at, flatten(item, tensors)] for at, item in enumerate(out))]
    if out is not None:
        raise NoRule(f"it must be tensors in tuples, lists or dictionaries, but holds a {type(out).__name__}")
    return None


def is_key(key: object) -> bool:
    """An edge type is a tuple of names."""
    return all(type(part) in (str, int) for part in (key if isinstance(key, tuple | list) else [key]))


def as_key(key: Any) -> Any:
    return tuple(key) if isinstance(key, list) else key


def unflatten(tree: Tree, tensors: Sequence[Any]) -> Any:
    if not isinstance(tree, list):
        return None if tree is None else tensors[tree]
    name, *items = tree
    if name == "dict":
        return {as_key(key): unflatten(item, tensors) for key, item in items}
    return _CONTAINERS[name]([unflatten(item, tensors) for _, item in items])


def numbers_in(tree: Tree) -> list[Any]:
    """Of its results, in order. Raises ValueError for what `flatten` would not give."""
    if not isinstance(tree, list):
        return [] if tree is None else [tree]
    name, *items = tree
    if name not in _CONTAINERS or not all(is_key(key) for key, _ in items):
        raise ValueError("its results are not in tuples, lists or dictionaries")
    return [number for _, item in items for number in numbers_in(item)]
