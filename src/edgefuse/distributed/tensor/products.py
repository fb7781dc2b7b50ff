"""Rules for matrix products. One that sums over the rows is added up across the workers."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.exchange import total
from edgefuse.distributed.tensor.placing import sharded
from edgefuse.distributed.tensor.sharded import Sharded

_BATCH = "0123456789"


def _contracted(
    call: Call,
    product: Callable[..., Tensor],
    operands: Sequence[Tensor],
    letters: Sequence[str],
    result: str,
) -> Tensor:
    spread = [pair for pair in zip(operands, letters, strict=True) if isinstance(pair[0], Sharded)]
    lead, own = min(spread, key=lambda pair: pair[0].is_made)  # type: ignore[attr-defined]
    assert isinstance(lead, Sharded)
    letter = own[lead.axis]
    if any(each.count(letter) > 1 for each in letters):
        call.refuse()
    out = product(
        *(call.aligned(t, lead.space, each.find(letter)) for t, each in zip(operands, letters, strict=True))
    )
    return (
        sharded(out, lead.space, result.index(letter))
        if letter in result
        else total(lead.space.world.group, out)
    )


def _batch(count: int) -> str:
    return _BATCH[len(_BATCH) - max(count, 0) :]


@rule("matmul rmatmul mm bmm mv dot")
def _matmul(call: Call) -> Tensor:
    left, right = call.x, call.given(1, "other mat2 vec tensor")
    left, right = (right, left) if call.stem == "rmatmul" else (left, right)
    rows, columns = "i" * (left.dim() > 1), "j" * (right.dim() > 1)
    letters = (f"{_batch(left.dim() - 2)}{rows}k", f"{_batch(right.dim() - 2)}k{columns}")
    result = _batch(max(left.dim(), right.dim()) - 2) + rows + columns
    return _contracted(call, torch.matmul, (left, right), letters, result)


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
    counts = [
        t.dim() - sum(map(each.count, string.ascii_letters))
        for t, each in zip(operands, given.split(","), strict=True)
    ]
    letters = [
        each.replace("...", _batch(count)) for each, count in zip(given.split(","), counts, strict=True)
    ]
    result = result.replace("...", _batch(max(counts)))
    return _contracted(call, lambda *local: torch.einsum(equation, *local), operands, letters, result)
