"""Rules for matrix products. One that sums over the rows is added up across the workers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.exchange import all_reduce
from edgefuse.distributed.tensor.placement import from_local
from edgefuse.distributed.tensor.sharded import Sharded

_BATCH = "0123456789"


def _contracted(call: Call, product: Callable[..., Tensor], operands: Sequence[Any], equation: str) -> Tensor:
    """`equation` is the product as einsum would write it, with a digit for each batch dimension."""
    *letters, result = equation.replace("->", ",").split(",")
    candidates = [pair for pair in zip(operands, letters, strict=True) if isinstance(pair[0], Sharded)]
    primary, own = min(candidates, key=lambda pair: pair[0].is_factory_result)
    letter = own[primary.axis]
    if any(each.count(letter) > 1 for each in letters):
        call.refuse()
    axes = [each.find(letter) for each in letters]
    out = product(*(call.aligned(t, primary.sharding, axis) for t, axis in zip(operands, axes, strict=True)))
    if letter in result:
        return from_local(out, primary.sharding, result.index(letter))
    return all_reduce(primary.sharding.comm, out)


def _batch(count: int) -> str:
    return _BATCH[len(_BATCH) - max(count, 0) :]


@rule("matmul rmatmul mm bmm mv dot")
def _matmul(call: Call) -> Tensor:
    other = call.given(1, "other mat2 vec tensor")
    left, right = (other, call.x) if call.stem == "rmatmul" else (call.x, other)
    rows = "i" if left.dim() > 1 else ""
    columns = "j" if right.dim() > 1 else ""
    letters = f"{_batch(left.dim() - 2)}{rows}k,{_batch(right.dim() - 2)}k{columns}"
    result = _batch(max(left.dim(), right.dim()) - 2) + rows + columns
    return _contracted(call, torch.matmul, (left, right), f"{letters}->{result}")


rule("outer")(lambda call: call.x[:, None] * call.given(1, "vec2")[None])


@rule("addmm")
def _addmm(call: Call) -> Tensor:
    product = call.given(1, "mat1") @ call.given(2, "mat2")
    return call.x * call.kwargs.get("beta", 1) + product * call.kwargs.get("alpha", 1)


@rule("einsum")
def _einsum(call: Call) -> Any:
    equation, *operands = call.args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation:
        call.refuse("needs an equation with an explicit result")
    given, result = equation.replace(" ", "").split("->")
    terms = given.split(",")
    counts = [t.dim() - sum(map(str.isalpha, term)) for t, term in zip(operands, terms, strict=True)]
    letters = [term.replace("...", _batch(count)) for term, count in zip(terms, counts, strict=True)]
    spelled_out = f"{','.join(letters)}->{result.replace('...', _batch(max(counts)))}"
    return _contracted(call, lambda *local: torch.einsum(equation, *local), operands, spelled_out)
