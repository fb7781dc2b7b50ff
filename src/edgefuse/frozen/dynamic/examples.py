"""From the user's sample to an example on which a dynamic plan is captured.

Torch's ops take numbers of rows as plain integers, as in `x.new_zeros(len(x))`. So the example repeats the sample's
rows until each kind of row has a number of its own, a prime that is no width of the model.
"""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frozen.dynamic.graph import Role, Typical
from edgefuse.frozen.dynamic.inputs import (
    MASK_DTYPES,
    Container,
    Content,
    RequestInput,
    attribute_of,
    is_data,
    keys_of,
)
from edgefuse.frozen.results import is_key
from edgefuse.graph.indices import plain_index
from edgefuse.runtime.torch_state import holds_plain_values

_LEAST_SIZE = 200
_LARGEST_SIZE = 2000  # at least, so that the sizes keep about the ratios of the sample's rows
_MIN_GROWTH = 1.5
_LARGE_PROBE_ROWS = 1 << 15
_NUMBERS = ("num_nodes", "batch_size")  # the attributes of a `Data` that count rows
_NODE_NAMES = ("x", "x_dict", "z", "pos", "num_nodes")
_FEATURE_NAMES = ("x", "x_dict", "edge_attr", "edge_attr_dict", "y", "pos")


@dataclass
class Sizes:
    taken: set[int]  # the widths of the model and the sample, and the sizes so far
    growth: float
    typical: dict[int, Typical] = field(default_factory=dict)  # of each size

    def new(self, at_least: float, typical: Typical) -> int:
        primes = (
            number
            for number in itertools.count(math.ceil(max(at_least, _LEAST_SIZE * self.growth)))
            if all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
        )
        size = next(prime for prime in primes if prime not in self.taken)
        self.taken.add(size)
        self.typical[size] = typical
        return size


class _Found(NamedTuple):
    """A tensor or a number in the sample."""

    parameter: int
    keys: tuple[Any, ...]
    name: str  # for messages
    attribute: str  # the parameter's name, or the attribute's in a `Data`
    type_key: tuple[Any, ...]  # the other keys, such as a node type
    value: Any

    @property
    def content(self) -> Content:
        if not isinstance(self.value, Tensor):
            return Content.NUMBER
        if self.value.is_floating_point():
            return Content.FLOATS
        if self.value.dtype in MASK_DTYPES:
            return Content.MASK
        is_pairs = self.value.shape[:-1] == (2,) and self.attribute not in _FEATURE_NAMES
        return Content.EDGE_LIST if is_pairs else Content.INTEGERS

    @property
    def rows(self) -> int:
        return (
            self.value
            if self.content is Content.NUMBER
            else self.value.shape[self.content is Content.EDGE_LIST]
        )


class Sample:
    """The arguments of `freeze`."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model = model
        self._positional = len(args)
        given = dict(zip(_parameter_names(model, len(args)), args, strict=True)) | kwargs
        self._given = {name: _as_batch(each) for name, each in given.items()}
        self.parameters = tuple(
            name for name, each in self._given.items() if is_data(each) or tensors_in(each)
        )
        self.arguments = [self._given[name] for name in self.parameters]
        self.takes_data = any(map(is_data, self.arguments))
        self._found = [
            _checked(each)
            for at, name in enumerate(self.parameters)
            for each in _search(_Found(at, (), name, name, (), self._given[name]))
        ]
        self.containers = [
            each
            for at, name in enumerate(self.parameters)
            for each in _containers(at, (), name, self._given[name])
        ]
        if not self._found:
            raise TypeError("a dynamic plan's inputs are the tensors among the arguments, but there are none")

    def run(self, arguments: Iterable[Any]) -> Any:
        given = list((self._given | dict(zip(self.parameters, arguments, strict=True))).items())
        return self._model(
            *(value for _, value in given[: self._positional]), **dict(given[self._positional :])
        )

    def changed(self, change: Callable[[Any], Any]) -> list[Any]:
        """The arguments, with each tensor and number replaced. A `Data`'s other attributes cannot be used."""
        return self._with({(each.parameter, *each.keys): change(each.value) for each in self._found})

    def probes(self) -> Iterator[tuple[str, list[Any]]]:
        """Requests of extreme sizes, on which a branch in the model may go another way than on the examples."""
        for name, rows, edges in (("one node", 1, 0), ("one node with a loop", 1, 1), ("three nodes", 3, 2)):
            values = {}
            for each in self._found:
                role = self._rows_of(each, shares_sizes=False)[0]
                count = {Role.NODES: rows, Role.EDGES: edges, Role.GRAPHS: 1}[role]
                value = _grown(each, count)[1]
                is_index = each.content in (Content.INTEGERS, Content.EDGE_LIST)
                values[(each.parameter, *each.keys)] = torch.zeros_like(value) if is_index else value
            yield f"a graph of {name}", self._with(values)
        if (times := _LARGE_PROBE_ROWS // max(each.rows for each in self._found)) > 1:
            counts = {(each.parameter, *each.keys): each.rows * times for each in self._found}
            grown = {
                path: _grown(each, count)[1]
                for each, (path, count) in zip(self._found, counts.items(), strict=True)
            }
            yield "a large graph", self._with(grown)

    def _with(self, values: dict[tuple[Any, ...], Any]) -> list[Any]:
        return [_rebuilt(argument, (at,), values) for at, argument in enumerate(self.arguments)]

    def example(self, growth: float, shares_sizes: bool) -> "Example":
        """With `shares_sizes`, tensors under different keys are taken to have the same rows if the sample's do."""
        weights = self._model.state_dict() if isinstance(self._model, torch.nn.Module) else {}
        tensors = [
            *weights.values(),
            *(each.value for each in self._found),
        ]
        shapes = (each.shape for each in tensors if type(each) is Tensor)
        sizes = Sizes(set(itertools.chain.from_iterable(shapes)), growth)
        scale = growth * max(_MIN_GROWTH, _LARGEST_SIZE / max(each.rows for each in self._found))
        by_rows: dict[Any, int] = {}
        grown = {}
        for each in sorted(self._found, key=lambda each: (each.rows, each.content is not Content.NUMBER)):
            role, key = self._rows_of(each, shares_sizes)
            size = by_rows[key] = by_rows.get(key) or sizes.new(each.rows * scale, Typical(role, each.rows))
            grown[(each.parameter, *each.keys)] = _grown(each, size)
        inputs = dict(grown[(each.parameter, *each.keys)] for each in self._found)
        return Example(self._with({path: value for path, (_, value) in grown.items()}), inputs, sizes)

    def _rows_of(self, found: _Found, shares_sizes: bool) -> tuple[Role, Any]:
        """What its rows stand for, and a key that is equal for inputs which always have the same rows."""
        if found.content is Content.EDGE_LIST:
            return Role.EDGES, (found.parameter, found.keys)
        type_key = () if shares_sizes else found.type_key
        if found.content is Content.NUMBER and found.attribute != "num_nodes":
            role = Role.GRAPHS if found.attribute == "num_graphs" else Role.NODES
            return role, ((type_key, found.rows) if shares_sizes else (found.parameter, found.keys))
        alike = [each for each in self._found if each.rows == found.rows]
        alike = [each for each in alike if shares_sizes or each.type_key == type_key]
        edge_lists = [each for each in alike if each.content is Content.EDGE_LIST]
        could_be_nodes = any(each.attribute in _NODE_NAMES for each in alike)
        if not edge_lists or (could_be_nodes and not found.attribute.startswith("edge")):
            return Role.NODES, (type_key, found.rows)
        nearest = max(
            edge_lists,
            key=lambda each: (
                each.type_key == found.type_key,
                _common_start(each, found),
            ),
        )
        return self._rows_of(nearest, shares_sizes)


class Example(NamedTuple):
    arguments: list[Any]
    inputs: dict[RequestInput, Any]  # each with its tensor or number among the arguments
    sizes: Sizes


def _common_start(one: _Found, other: _Found) -> int:
    """How many words their names begin with, as `edge_label` and `edge_label_index` do with two."""
    pairs = zip(one.attribute.split("_"), other.attribute.split("_"), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _parameter_names(model: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return [*names[:count], *(f"argument {at + 1}" for at in range(len(names), count))]


def _stores(data: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The keys of each part of a `Data` or `HeteroData`, and its attributes."""
    if not hasattr(type(data), "node_types"):
        yield (), data.to_dict()
        return
    types = [*data.node_types, *data.edge_types]
    yield from (((key,) if key in types else (), attributes) for key, attributes in data.to_dict().items())


class _Unusable:
    """Takes the place of a `Data`'s attribute that is no input, since the sample's value would stay in the plan."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"the Data's {self._name} is not a tensor with rows, so it cannot be an input")

    __bool__ = __eq__ = __float__ = __index__ = __len__ = __getitem__ = __lt__ = __gt__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


def _as_batch(value: Any) -> Any:
    """A single graph gets a `batch`, or a model would pool all of a later batch into one row."""
    if not is_data(value):
        return value
    data = copy.copy(value)
    for store in data.node_stores:
        if "batch" not in store and (batch := attribute_of(store, "batch")) is not None:
            store["batch"] = batch
    return data


def _containers(parameter: int, keys: tuple[Any, ...], name: str, value: Any) -> Iterator[Container]:
    is_typed = hasattr(type(value), "node_types")
    if is_data(value) or hasattr(value, "keys"):
        yield Container(parameter, keys, name, tuple(keys_of(value)))
    places = range(len(value)) if isinstance(value, list | tuple) else ()
    for key in keys_of(value) if is_typed or isinstance(value, dict) else places:
        yield from _containers(parameter, (*keys, key), f"{name}[{key!r}]", value[key])


def _search(at: _Found) -> Iterator[_Found]:
    value = at.value
    if is_data(value):
        for keys, attributes in _stores(value):
            if not keys and hasattr(type(value), "num_graphs"):
                attributes = attributes | {"num_graphs": value.num_graphs}
            for name, each in attributes.items():
                has_rows = isinstance(each, Tensor) and each.dim() > 0 and each.numel() > 0
                if has_rows or (name in (*_NUMBERS, "num_graphs") and type(each) is int):
                    shown = f"{at.name}{''.join(f'[{key!r}]' for key in keys)}.{name}"
                    yield _Found(
                        at.parameter, (*at.keys, *keys, name), shown, name, (*at.type_key, *keys), each
                    )
    elif isinstance(value, Tensor):
        yield at
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if not is_key(key):
                raise TypeError(
                    f"the keys of {at.name} must be names, numbers or tuples of them, but one is {key!r}"
                )
            keys = (*at.keys, key)
            yield from _search(_Found(at.parameter, keys, f"{at.name}[{key!r}]", at.attribute, keys, each))


def _checked(found: _Found) -> _Found:
    if found.content is not Content.NUMBER:
        tensor = for_reading(plain_index(found.value))
        if not holds_plain_values(tensor):
            raise TypeError(
                f"{found.name} must be a dense tensor, but is {tensor.layout}; pass an edge_index"
            )
        if not tensor.is_cpu or tensor.is_complex():
            raise TypeError(
                f"a plan computes on the CPU, but {found.name} is {tensor.dtype} on {tensor.device}"
            )
        found = found._replace(value=tensor.detach())
    if (
        isinstance(found.value, Tensor) and not (found.value.dim() and found.value.numel())
    ) or not found.rows:
        raise ValueError(
            f"{found.name} has no rows; freeze on a typical request, in which every input has some"
        )
    return found


def _grown(found: _Found, size: int) -> tuple[RequestInput, Any]:
    if found.content is Content.NUMBER:
        return RequestInput(found.parameter, found.keys, found.name, found.content, (), size), size
    axis = int(found.content is Content.EDGE_LIST)
    row_shape = tuple(found.value.shape[:1] if axis else found.value.shape[1:])
    rows = torch.arange(size, device="cpu") * found.rows // max(size, 1)
    grown = found.value.index_select(axis, rows).contiguous()
    return RequestInput(found.parameter, found.keys, found.name, found.content, row_shape, size), grown


def _rebuilt(value: Any, path: tuple[Any, ...], values: dict[tuple[Any, ...], Any]) -> Any:
    if path in values:
        return values[path]
    if isinstance(value, dict):
        return {key: _rebuilt(each, (*path, key), values) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(
            _rebuilt(each, (*path, at), values) for at, each in enumerate(value)
        )
    if not is_data(value):
        return value
    data = copy.copy(value)
    for keys, attributes in _stores(value):
        store = data[keys[0]] if keys else data
        for name in attributes:
            if (*path, *keys, name) in values:
                store[name] = values[(*path, *keys, name)]
            else:
                store[name] = _Unusable(name)
    if graphs := values.get((*path, "num_graphs")):
        vars(data.stores[0]).update(_num_graphs=graphs)  # as PyG's own batching does
    return data
