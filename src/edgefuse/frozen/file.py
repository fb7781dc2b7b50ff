"""A recipe as one safetensors file: constants and edges as tensors, and the steps as JSON in its metadata."""

import dataclasses
import hashlib
import json
import math
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from edgefuse.core import limits
from edgefuse.frozen import consistency
from edgefuse.frozen.recipe import Recipe, Slice, Step
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Input, Total
from edgefuse.ir.program import Program

FORMAT, VERSION = "edgefuse plan", 1
_ARITY = {
    **dict.fromkeys(("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div"), 2),
    **dict.fromkeys(("if_less", "if_equal"), 4),
}
_PARTS = ("message", "finish", "score")


def _written(expr: Expr) -> list[Any]:
    match expr:
        case Input(name, domain, wide):
            return ["read", name, domain.value, wide]
        case Const(number):
            return ["const", float(number).hex()]
        case Total(wide):
            return ["total", wide]
        case Apply(op):
            return [op, *map(_written, expr.operands)]
        case FeatureSum(operand):
            return ["feature_sum", _written(operand)]
    raise TypeError(f"a plan cannot hold {expr}")


def _expression(tree: Any, may_total: bool, wide: bool) -> Expr:
    match tree:
        case ["read", str(name), domain, bool(is_wide)]:
            return Input(name, Domain(domain), is_wide)
        case ["const", str(number)]:
            return Const(float.fromhex(number))
        case ["total", bool(is_wide)] if may_total and is_wide == wide:
            return Total(is_wide)
        case ["feature_sum", operand] if (inner := _expression(operand, False, wide)).wide:
            return FeatureSum(inner)
        case [str(op), *operands] if _ARITY.get(op) == len(operands):
            return Apply(op, tuple(_expression(operand, may_total, wide) for operand in operands))
    raise ValueError(f"{str(tree)[:60]} is not an expression")


def _step_record(step: Step) -> dict[str, Any]:
    record = vars(step) | {"inputs": [dataclasses.astuple(each) for each in step.inputs]}
    if program := step.program:
        parts = {
            name: _written(expr)
            for name in _PARTS
            if (expr := getattr(program, name.replace("finish", "epilogue")))
        }
        record["program"] = {"place": program.domain.value, "reduce": program.reduce, **parts}
    return record


def _whole_numbers(values: Any) -> tuple[Any, ...]:
    if not all(type(value) is int and 0 <= value < 1 << 48 for value in values):
        raise ValueError(f"{str(values)[:60]} are not sizes")
    return tuple(values)


def _step(record: dict[str, Any]) -> Step:
    program = None
    if (listed := record["program"]) is not None:
        message = _expression(listed["message"], False, False)
        rest = {
            name.replace("finish", "epilogue"): _expression(listed[name], name == "finish", message.wide)
            for name in _PARTS[1:]
            if name in listed
        }
        program = Program("frozen", message, Domain(listed["place"]), listed["reduce"], **rest)  # type: ignore[arg-type]
    out, heads, width = _whole_numbers([record[name] for name in ("out", "heads", "width")])
    (graph,) = (None,) if record["graph"] is None else _whole_numbers([record["graph"]])
    inputs = tuple(Slice(*_whole_numbers(each)) for each in record["inputs"])
    kind, label, module = (str(record[name]) for name in ("kind", "label", "module"))
    return Step(kind, out, inputs, label, module, program, heads, width, graph, float(record["density"]))


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def to_bytes(recipe: Recipe) -> bytes:
    arrays = {f"constant {value}": array for value, array in recipe.constants.items()}
    arrays |= {
        f"edges {at}": graph.edges().astype(graph.index_dtype) for at, graph in enumerate(recipe.graphs)
    }
    body = {name: getattr(recipe, name) for name in ("input_shape", "output_shape", "shapes")}
    body["graphs"] = [(graph.num_sources, graph.num_targets) for graph in recipe.graphs]
    text = json.dumps(body | {"steps": list(map(_step_record, recipe.steps))})
    metadata = {"format": FORMAT, "version": str(VERSION), "plan": text, "sha256": _digest(text, arrays)}
    return safetensors.numpy.save(arrays, metadata)


def from_bytes(data: bytes) -> Recipe:
    """Raises ValueError, whose text completes "the file ...". No kernel has seen any of it."""
    try:
        arrays = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"is cut short, damaged, or no safetensors file: {error}") from None
    if metadata.get("format") != FORMAT:
        raise ValueError("is not a plan that edgefuse saved")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"has version {metadata.get('version')!r}, and this edgefuse reads {VERSION}; upgrade it"
        )
    if metadata.get("sha256") != _digest(metadata.get("plan", ""), arrays):
        raise ValueError("is damaged: its digest does not match its content")
    try:
        recipe = _recipe(json.loads(metadata["plan"]), arrays)
        consistency.check(recipe)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"is inconsistent: {'it lacks ' * isinstance(error, KeyError)}{error}") from None
    return recipe


def _recipe(body: dict[str, Any], arrays: dict[str, np.ndarray]) -> Recipe:
    shapes, sizes = ([(a, b) for a, b in map(_whole_numbers, body[name])] for name in ("shapes", "graphs"))
    if 4 * max(map(math.prod, shapes)) + 8 * sum(map(sum, sizes)) > limits.total_memory():
        raise ValueError("it needs more memory than this machine has")
    recipe = Recipe(
        _whole_numbers(body["input_shape"]), shapes, output_shape=_whole_numbers(body["output_shape"])
    )
    for at, size in enumerate(sizes):
        edges = arrays.pop(f"edges {at}")
        if edges.dtype.kind != "i" or edges.shape[:-1] != (2,):
            raise ValueError(f"the edges of graph {at} are {edges.dtype} of shape {list(edges.shape)}")
        recipe.graphs.append(Topology(edges[0], edges[1], *size))
    for name, array in arrays.items():
        if array.dtype != np.float32:
            raise ValueError(f"{name} is {array.dtype}")
        recipe.constants[int(name.removeprefix("constant "))] = array.copy()
    recipe.steps = list(map(_step, body["steps"]))
    return recipe
