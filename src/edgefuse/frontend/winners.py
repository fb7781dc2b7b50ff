"""The max or min of lazy messages, and a record of the edges that gave it.

Backward reads that record and never compares messages itself. It would compute them as part of another
expression, whose last bit may differ, and one bit loses a winner.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.frontend import evaluation, terms
from edgefuse.frontend.route import Route
from edgefuse.frontend.terms import Term
from edgefuse.ir import derivatives
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import BITS
from edgefuse.runtime.launch import DTYPES


@dataclass(frozen=True)
class Extreme:
    values: Tensor  # [nodes, size]
    ties: Tensor  # [nodes, size]: how many edges gave each value
    record: Tensor  # which edges did; `as_term` reads it
    heads: int


def find(route: Route, term: Term, end: Domain, how: str, dtype: torch.dtype) -> Extreme:
    found = _find(route, term, end, how, dtype)
    has_lost_winner = (found.ties == 0) & (found.values.abs() > 0)  # an empty row's 0 and a NaN have none
    if has_lost_winner.any():  # the two kernels ran on different back ends, as one did not compile
        route.note_real("a max or min whose kernels disagree", term.size)
        return _find(route, terms.leaf(Domain.EDGE, evaluation.evaluate(route, term, dtype)), end, how, dtype)
    return found


def _find(route: Route, term: Term, end: Domain, how: str, dtype: torch.dtype) -> Extreme:
    """Both kernels evaluate one lowered expression, and so get the same bits."""
    lowered = evaluation.Lowering(route, term, dtype)
    program = lowered.program(end, how)
    values = lowered.run(program, dtype)
    record = lowered.run(
        derivatives.winners(program, DTYPES[dtype]),
        getattr(torch, BITS) if program.wide else evaluation.exact(dtype),
        {derivatives.extra(program, "result").name: values},
    )
    record = record.view(len(record), -1)
    won = as_term(record, lowered.heads, term.size)
    ties = evaluation.run(route, won, end, "sum", evaluation.exact(dtype))
    return Extreme(lowered.as_rows(values), ties, record, lowered.heads)


def as_term(record: Tensor, heads: int, size: int) -> Term:
    """1 where an edge won, and 0 elsewhere."""
    if record.is_floating_point():  # one number for each head, since its features are all alike
        return terms.take(terms.leaf(Domain.EDGE, record), np.arange(size) // (size // heads))
    return terms.Mask(size, words=record, positions=bit_masks.positions(heads, size // heads))
