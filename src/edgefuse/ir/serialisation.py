"""Programs as plain JSON data, for a plan's file and for the ops of `torch.compile`.

The keys and tags here are part of the plan's stored format.
"""

import inspect
from typing import Any

from edgefuse.ir.elementwise import OPS
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Input, Round, Total
from edgefuse.ir.program import Program, interned


def encode(program: Program) -> dict[str, Any]:
    parts = {"message": program.message, "finish": program.epilogue, "score": program.score}
    trees = {key: _encode(expr) for key, expr in parts.items() if expr is not None}
    return {"place": program.domain.value, "reduce": program.reduce, **trees}


def _encode(expr: Expr) -> list[Any]:
    match expr:
        case Input(name, domain, wide):
            return ["read", name, domain.value, wide]
        case Const(number):
            return ["const", float(number).hex()]
        case Total(wide):
            return ["total", wide]
        case Apply(op):
            return [op, *map(_encode, expr.operands)]
        case Round(operand, dtype):
            return ["round", dtype, _encode(operand)]
        case FeatureSum(operand):
            return ["feature_sum", _encode(operand)]
    raise TypeError(f"a program cannot hold {expr!r}")


def decode(name: str, record: dict[str, Any]) -> Program:
    """Raises ValueError, KeyError or TypeError if the record is no well-formed program."""
    message = _decode(record["message"])
    epilogue = _decode(record["finish"], Total(message.wide)) if "finish" in record else None
    score = _decode(record["score"]) if "score" in record else None
    return interned(name, message, Domain(record["place"]), record["reduce"], epilogue, score)


def _decode(tree: Any, total: Total | None = None) -> Expr:
    match tree:
        case ["read", str(name), domain, bool(wide)]:
            return Input(name, Domain(domain), wide)
        case ["const", str(number)]:
            return Const(float.fromhex(number))
        case ["total", bool(wide)] if total is not None and wide == total.wide:
            return total
        case ["round", "float32" | "float16" | "bfloat16" as dtype, operand]:
            return Round(_decode(operand, total), dtype)
        case ["feature_sum", operand] if (inner := _decode(operand)).wide:
            return FeatureSum(inner)
        case [str(op), *operands] if op in OPS and len(operands) == _operand_count(op):
            return Apply(op, tuple(_decode(operand, total) for operand in operands))
    raise ValueError(f"{str(tree)[:60]} is not an expression")


def _operand_count(name: str) -> int | None:
    """None for an op that never stays whole in a program."""
    op = OPS[name]
    if op.cpu is None:
        return 1 if op.gradient else None
    return len(inspect.signature(op.cpu).parameters)
