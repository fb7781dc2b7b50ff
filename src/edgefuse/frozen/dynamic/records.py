"""The parts of a plan's file that only a dynamic plan has. `file.py` writes and reads the rest."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from edgefuse.frozen.consistency import require, sizes_in
from edgefuse.frozen.dynamic.graph import DynamicGraph, Role, Typical
from edgefuse.frozen.dynamic.inputs import Container, Content, RequestInput
from edgefuse.frozen.preparations import Kind, Preparation, RequestEdges
from edgefuse.frozen.results import as_key, is_key
from edgefuse.ir.expressions import Expr, Rows


def of_request(graph: DynamicGraph, number: Callable[[Expr], int]) -> dict[str, Any]:
    return {
        "parameters": graph.parameters,
        "takes_data": graph.takes_data,
        "inputs": [astuple(each) for each in graph.inputs],
        "containers": [astuple(each) for each in graph.containers],
        "preparations": list(map(number, graph.preparations)),
        "typical": [(size, *typical) for size, typical in graph.typical.items()],
    }


def request_of(record: dict[str, Any], values: dict[int, Expr]) -> dict[str, Any]:
    """The fields of a `DynamicGraph`."""
    preparations = tuple(values[number] for number in sizes_in(record["preparations"]))
    require(all(isinstance(each, Preparation) for each in preparations), "a preparation is another step")
    typical = {size: Typical(Role(role), *sizes_in([rows])) for size, role, rows in record["typical"]}
    require(all(each.rows for each in typical.values()), "a size has no typical value")
    return {
        "parameters": tuple(map(str, record["parameters"])),
        "takes_data": bool(record["takes_data"]),
        "inputs": tuple(_input_of(*each) for each in record["inputs"]),
        "containers": tuple(_container_of(*each) for each in record["containers"]),
        "preparations": preparations,
        "typical": typical,
    }


def tensor_count(record: dict[str, Any]) -> int:
    return sum(_input_of(*each).content is not Content.NUMBER for each in record["inputs"])


def _input_of(parameter: Any, keys: Any, name: Any, content: Any, row_shape: Any, size: Any) -> RequestInput:
    require(all(map(is_key, keys)), "an input's keys are not names or numbers")
    parameter, size = sizes_in([parameter, size])
    return RequestInput(
        parameter, tuple(map(as_key, keys)), str(name), Content(content), sizes_in(row_shape), size
    )


def _container_of(parameter: Any, keys: Any, name: Any, held: Any) -> Container:
    require(all(map(is_key, [*keys, *held])), "an input's keys are not names or numbers")
    return Container(sizes_in([parameter])[0], tuple(map(as_key, keys)), str(name), tuple(map(as_key, held)))


def edges_of(record: list[Any]) -> RequestEdges:
    return RequestEdges(*sizes_in(record[:3]), *map(bool, record[3:]))


def of_preparation(step: Preparation) -> dict[str, Any]:
    return {"preparation": step.kind, "terms": step.terms, "defines": step.defines}


def preparation_of(
    record: dict[str, Any], operands: list[Expr], rows: Rows, width: int, edges: RequestEdges | None
) -> Preparation:
    defines = None if record["defines"] is None else sizes_in([record["defines"]])[0]
    terms = sizes_in(record["terms"])
    return Preparation(Kind(record["preparation"]), tuple(operands), rows, width, terms, defines, edges)
