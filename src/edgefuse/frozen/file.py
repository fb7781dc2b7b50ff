"""A plan's graph as one safetensors file: constants and edges as tensors, and the steps as JSON in its metadata.

The file numbers its values, and 0 is the argument. A step names each input as [value, first column, width], and its
program reads input i under the name str(i). A product's last input holds its weight, with the bias as a final row.
"""

import hashlib
import json
import math
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from edgefuse.core import formats, limits
from edgefuse.frozen import consistency
from edgefuse.frozen.consistency import require
from edgefuse.frozen.steps import PlanGraph, reads, row_count
from edgefuse.graph.topology import Topology
from edgefuse.ir import serialisation
from edgefuse.ir.expressions import Expr, Origin, Rows
from edgefuse.ir.primitives import Argument, Columns, Concat, Data, FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, Fused, RowKernel
from edgefuse.passes.weights import constant, weight_and_bias

_KINDS = {MatMul: "product", RowKernel: "map", FeatureMax: "peak", EdgeKernel: "sparse", Concat: "join"}
_MAX_SIZE = 1 << 48


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def to_bytes(graph: PlanGraph) -> bytes:
    numbers: dict[Expr, int] = {graph.argument: 0}
    steps = [_record_of(step, numbers, graph.topologies) for step in graph.steps]
    arrays = {f"constant {at}": value.values for value, at in numbers.items() if isinstance(value, Data)}
    arrays |= {
        f"edges {at}": each.edges().astype(each.index_dtype) for at, each in enumerate(graph.topologies)
    }
    body = {
        "input_shape": graph.input_shape,
        "output_shape": graph.output_shape,
        "shapes": [(row_count(value), value.width) for value in numbers],
        "graphs": [(each.num_sources, each.num_targets) for each in graph.topologies],
        "steps": steps,
    }
    text = json.dumps(body)
    return safetensors.numpy.save(arrays, formats.PLAN.metadata(plan=text, sha256=_digest(text, arrays)))


def _record_of(step: Expr, numbers: dict[Expr, int], topologies: list[Topology]) -> dict[str, Any]:
    def number(value: Expr) -> int:
        return numbers.setdefault(value, len(numbers))

    inputs = [(number(read.value), read.start, read.width) for read in reads(step)]
    fields: dict[str, Any] = {"program": None, "heads": 1, "width": 1, "graph": None, "density": 1.0}
    if isinstance(step, MatMul):
        inputs.append((number(constant(np.vstack(weight_and_bias(step)))), 0, step.width))
        fields["density"] = step.density
    elif isinstance(step, FeatureMax):
        fields |= {"heads": step.heads, "width": step.operand.width // step.heads}
    elif isinstance(step, Fused):
        names: dict[Expr, Expr] = {
            each: replace(each, name=str(at)) for at, each in enumerate(step.program.inputs)
        }
        program = serialisation.encode(step.program.with_inputs(names))
        fields |= {"program": program, "heads": step.heads, "width": step.head_width}
        if isinstance(step, EdgeKernel) and step.graph:
            fields["graph"] = topologies.index(step.graph)
    label, module = step.origin or Origin("")
    return {
        "kind": _KINDS[type(step)],
        "out": number(step),
        "inputs": inputs,
        "label": label,
        "module": module,
    } | fields


def from_bytes(data: bytes) -> PlanGraph:
    """Raises ValueError, whose text completes "the file ...". No kernel has seen any of it."""
    metadata, arrays = formats.PLAN.parse_safetensors(
        data,
        safetensors.numpy.load,
        lambda header, found: header.get("sha256") == _digest(header.get("plan", ""), found),
    )
    try:
        graph = _graph_of(json.loads(metadata["plan"]), arrays)
        consistency.check(graph)
    except KeyError as error:
        raise ValueError(f"is inconsistent: it lacks {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"is inconsistent: {error}") from None
    return graph


def _sizes(values: Any) -> tuple[Any, ...]:
    require(
        all(type(each) is int and 0 <= each < _MAX_SIZE for each in values),
        f"{str(values)[:60]} are not sizes",
    )
    return tuple(values)


def _graph_of(body: dict[str, Any], arrays: dict[str, np.ndarray]) -> PlanGraph:
    shapes = {at: (rows, width) for at, (rows, width) in enumerate(map(_sizes, body["shapes"]))}
    node_counts = [(sources, targets) for sources, targets in map(_sizes, body["graphs"])]
    needed_bytes = 4 * max(map(math.prod, shapes.values())) + 8 * sum(map(sum, node_counts))
    require(needed_bytes <= limits.total_memory(), "it needs more memory than this machine has")
    topologies = {}
    for at, counts in enumerate(node_counts):
        edges = arrays.pop(f"edges {at}")
        is_pairs = edges.dtype.kind == "i" and edges.shape[:-1] == (2,)
        require(is_pairs, f"the edges of graph {at} are {edges.dtype} of shape {list(edges.shape)}")
        topologies[at] = Topology(edges[0], edges[1], *counts)

    result = argument = Argument(Rows(shapes[0][0]), shapes[0][1])
    values: dict[int, Expr] = {0: argument}
    for name, array in arrays.items():
        number = int(name.removeprefix("constant "))
        require(array.dtype == np.float32, f"{name} is {array.dtype}")
        require(number and array.shape == shapes.get(number), f"constant {number} has the wrong shape")
        values[number] = constant(array)
    for at, record in enumerate(body["steps"]):
        try:
            (out,) = _sizes([record["out"]])
            require(out in shapes and out not in values, "its result has no place of its own")
            values[out] = result = _step_of(record, values, topologies, Rows(shapes[out][0]))  # type: ignore[assignment]
            consistency.check_step(result)
            require((row_count(result), result.width) == shapes[out], "its result has the wrong shape")
        except ValueError as error:
            raise ValueError(f"step {at}: {error}") from None
        result.origin = Origin(str(record["label"]), str(record["module"]))
    return PlanGraph(argument, result, _sizes(body["input_shape"]), _sizes(body["output_shape"]))


def _step_of(
    record: dict[str, Any], values: dict[int, Expr], topologies: dict[int, Topology], rows: Rows
) -> Expr:
    inputs = []
    for number, start, width in map(_sizes, record["inputs"]):
        require(number in values, f"it reads value {number}, which nothing has written")
        require(start < start + width <= values[number].width, "it reads past a row")
        inputs.append(
            values[number] if width == values[number].width else Columns(values[number], start, width)
        )
    heads, width = _sizes([record["heads"], record["width"]])
    match record["kind"], inputs:
        case "product", [first, *others, Data(matrix)]:
            return MatMul(
                (first, *others), constant(matrix[:-1]), constant(matrix[-1:]), float(record["density"])
            )
        case "peak", [operand]:
            require(operand.width == heads * width, "its input does not split into its heads")
            return FeatureMax(operand, heads)
        case "join", [_, *_]:
            return Concat(tuple(inputs))
        case "map" | "sparse" as kind, [_, *_]:
            program = serialisation.decode("frozen", record["program"])
            by_name = {str(at): operand for at, operand in enumerate(inputs)}
            require({each.name for each in program.inputs} == by_name.keys(), "its names are not its inputs")
            operands = tuple(by_name[each.name] for each in program.inputs)
            if kind == "map":
                return RowKernel(program, operands, rows, heads, width)
            require(record["graph"] in topologies, "its graph is missing")
            return EdgeKernel(program, operands, rows, heads, width, topologies[record["graph"]])
    raise ValueError("it is of no known kind, or its inputs do not fit its kind")
