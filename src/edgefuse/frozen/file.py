"""A plan's graph as one safetensors file: constants and edges as tensors, and the steps as JSON in its metadata.

The file numbers its values, the arguments first. A step names each input as [value, first column, width], and its
program reads input i under the name str(i). A product's last input holds its weight, with the bias as a final row.

Version 1 has one result, which is its last step. Version 2 lists its "results". A dynamic plan also has a "request",
and one worker's part of a plan a "share".
"""

import hashlib
import json
import math
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from edgefuse.core import files, formats, limits
from edgefuse.frozen import consistency
from edgefuse.frozen.consistency import require, sizes_in
from edgefuse.frozen.dynamic import graph as dynamic_graph
from edgefuse.frozen.dynamic import records
from edgefuse.frozen.dynamic.graph import DynamicGraph
from edgefuse.frozen.preparations import Preparation
from edgefuse.frozen.sharded import graph as share_graph
from edgefuse.frozen.sharded import records as share_records
from edgefuse.frozen.sharded.graph import ShareGraph
from edgefuse.frozen.steps import PlanGraph, StepGraph, graph_of, reads, row_count
from edgefuse.graph.topology import Topology
from edgefuse.ir import serialisation
from edgefuse.ir.expressions import Expr, Origin, Rows
from edgefuse.ir.primitives import Argument, Columns, Concat, Data, FeatureMax, MatMul
from edgefuse.ir.program import EdgeKernel, Fused, RowKernel
from edgefuse.passes.weights import constant, weight_and_bias

_KINDS = {
    MatMul: "product",
    RowKernel: "map",
    FeatureMax: "peak",
    EdgeKernel: "sparse",
    Concat: "join",
    Preparation: "prepare",
}
_CHECKS: dict[type, Any] = {
    PlanGraph: consistency.check,
    DynamicGraph: dynamic_graph.check,
    ShareGraph: share_graph.check,
}


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def to_bytes(graph: StepGraph) -> bytes:
    text, arrays = _parts_of(graph)
    return safetensors.numpy.save(arrays, formats.PLAN.metadata(plan=text, sha256=_digest(text, arrays)))


def save(graph: StepGraph, path: Path) -> None:
    files.replace(path, to_bytes(graph), durable=True)


def digest_of(graph: StepGraph) -> str:
    return _digest(*_parts_of(graph))


def _parts_of(graph: StepGraph) -> tuple[str, dict[str, np.ndarray]]:
    numbers: dict[Expr, int] = {argument: at for at, argument in enumerate(graph.arguments)}
    graphs = [
        each.edges for each in graph.steps if isinstance(each, Preparation) and each.edges
    ] or graph.topologies
    steps = [_record_of(step, numbers, graphs) for step in graph.steps]
    arrays = {f"constant {at}": value.values for value, at in numbers.items() if isinstance(value, Data)}
    body: dict[str, Any] = {
        "shapes": [(row_count(value), value.width) for value in numbers],
        "steps": steps,
        "results": [
            (numbers[each], shape) for each, shape in zip(graph.results, graph.output_shapes, strict=True)
        ],
        "tree": graph.tree,
    }
    if isinstance(graph, DynamicGraph):
        body |= {
            "graphs": list(map(astuple, graphs)),
            "request": records.of_request(graph, numbers.__getitem__),
        }
    elif isinstance(graph, PlanGraph):
        held = graph.topologies
        body |= {
            "graphs": [(each.num_sources, each.num_targets) for each in held],
            "input_shape": graph.input_shape,
        }
        if isinstance(graph, ShareGraph):
            body["share"], more = share_records.of_share(graph, numbers.__getitem__)
        else:
            more = {f"edges {at}": each.edges().astype(each.index_dtype) for at, each in enumerate(held)}
        arrays |= more
    return json.dumps(body), arrays


def _record_of(step: Expr, numbers: dict[Expr, int], topologies: list[Any]) -> dict[str, Any]:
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
    elif isinstance(step, Preparation):
        fields |= records.of_preparation(step) | {"width": step.width}
    if edges := step.edges if isinstance(step, Preparation) else graph_of(step):
        fields["graph"] = topologies.index(edges)
    label, module = step.origin or Origin("")
    return {
        "kind": _KINDS[type(step)],
        "out": number(step),
        "inputs": inputs,
        "label": label,
        "module": module,
    } | fields


def from_bytes(data: bytes) -> PlanGraph | DynamicGraph:
    """Raises ValueError, whose text completes "the file ...". No kernel has seen any of it."""
    metadata, arrays = formats.PLAN.parse_safetensors(
        data,
        safetensors.numpy.load,
        lambda header, found: header.get("sha256") == _digest(header.get("plan", ""), found),
    )
    try:
        graph = _graph_of(json.loads(metadata["plan"]), arrays)
        _CHECKS[type(graph)](graph)
    except KeyError as error:
        raise ValueError(f"is inconsistent: it lacks {error}") from None
    except (TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"is inconsistent: {error}") from None
    return graph


def _held_graphs(body: dict[str, Any], arrays: dict[str, np.ndarray], largest_value: int) -> dict[int, Any]:
    node_counts = [(sources, targets) for sources, targets in map(sizes_in, body["graphs"])]
    needed_bytes = 4 * largest_value + 8 * sum(map(sum, node_counts))
    require(needed_bytes <= limits.total_memory(), "it needs more memory than this machine has")
    if "share" in body:
        return {at: share_records.topology_of(arrays, at, *counts) for at, counts in enumerate(node_counts)}
    topologies = {}
    for at, counts in enumerate(node_counts):
        edges = arrays.pop(f"edges {at}")
        is_pairs = edges.dtype.kind == "i" and edges.shape[:-1] == (2,)
        require(is_pairs, f"the edges of graph {at} are {edges.dtype} of shape {list(edges.shape)}")
        topologies[at] = Topology(edges[0], edges[1], *counts)
    return topologies


def _graph_of(body: dict[str, Any], arrays: dict[str, np.ndarray]) -> PlanGraph | DynamicGraph:
    shapes = {at: (rows, width) for at, (rows, width) in enumerate(map(sizes_in, body["shapes"]))}
    if request := body.get("request"):
        topologies = dict(enumerate(map(records.edges_of, body["graphs"])))
    else:
        topologies = _held_graphs(body, arrays, max(map(math.prod, shapes.values())))
    count = records.tensor_count(request) if request else 1
    arguments = tuple(Argument(Rows(shapes[at][0]), shapes[at][1]) for at in range(count))
    values: dict[int, Expr] = dict(enumerate(arguments))
    out = 0
    share, routes = share_records.share_of(body["share"], arrays) if "share" in body else ({}, {})
    halos: dict[Expr, int] = {}
    for name, array in arrays.items():
        number = int(name.removeprefix("constant "))
        require(array.dtype == np.float32, f"{name} is {array.dtype}")
        require(
            number not in values and array.shape == shapes.get(number),
            f"constant {number} has the wrong shape",
        )
        values[number] = constant(array)
    for at, record in enumerate(body["steps"]):
        try:
            (out,) = sizes_in([record["out"]])
            require(out in shapes and out not in values, "its result has no place of its own")
            values[out] = result = _step_of(record, values, topologies, Rows(shapes[out][0]))
            consistency.check_step(result, lambda value: halos.get(value, 0))
            halos[result] = int(routes[out].received.sum()) if out in routes else 0
            require((row_count(result), result.width) == shapes[out], "its result has the wrong shape")
        except ValueError as error:
            raise ValueError(f"step {at}: {error}") from None
        result.origin = Origin(str(record["label"]), str(record["module"]))
    results = body["results"] if "results" in body else [(out, body["output_shape"])]
    shared: dict[str, Any] = {
        "arguments": arguments,
        "results": tuple(values[number] for number in sizes_in([number for number, _ in results])),
        "output_shapes": tuple(sizes_in(shape) for _, shape in results),
        "tree": body.get("tree", 0),
    }
    if request:
        return DynamicGraph(**shared, **records.request_of(request, values))
    shared["input_shape"] = sizes_in(body["input_shape"])
    if share:
        return ShareGraph(**shared, **share, routes={values[number]: each for number, each in routes.items()})
    return PlanGraph(**shared)


def _step_of(record: dict[str, Any], values: dict[int, Expr], topologies: dict[int, Any], rows: Rows) -> Expr:
    inputs = []
    for number, start, width in map(sizes_in, record["inputs"]):
        require(number in values, f"it reads value {number}, which nothing has written")
        require(start < start + width <= values[number].width, "it reads past a row")
        inputs.append(
            values[number] if width == values[number].width else Columns(values[number], start, width)
        )
    heads, width = sizes_in([record["heads"], record["width"]])
    match record["kind"], inputs:
        case "product", [first, *others, Data(matrix)]:
            return MatMul(
                (first, *others), constant(matrix[:-1]), constant(matrix[-1:]), float(record["density"])
            )
        case "peak", [operand]:
            require(operand.width == heads * width, "its input does not split into its heads")
            return FeatureMax(operand, heads)
        case "prepare", _:
            edges = None if record["graph"] is None else topologies[record["graph"]]
            require(not isinstance(edges, Topology), "only a dynamic plan prepares edges")
            return records.preparation_of(record, inputs, rows, width, edges)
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
