"""A checksum for a sum that is linear in its rows: the signed sum of the result's rows, worked out from the inputs.

`Auditor` uses it. With random signs r, the sum of r[t] * out[t] is that of c[s] * x[s], where c
depends only on the graph and the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu.lowering import native_lanes, spans
from edgefuse.graph.content import fingerprint
from edgefuse.graph.layouts import address
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Apply, Domain, Expr, Input, Total, inputs_of
from edgefuse.ir.program import Program, Task
from edgefuse.jit.compiler import compiled
from edgefuse.runtime.autograd import execute
from edgefuse.tuning.controls import configure

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_SIGMAS = 4
_EXTRA_ROUNDINGS = 16  # of a row, beyond one for each edge
_MAX_WIDTH = 1024
_BLOCK_ROWS = 32
_MIN_PARALLEL_ELEMENTS = 1 << 18
_MAX_CACHED = 32


def _is_linear(expr: Expr) -> bool:
    """Each term is one wide leaf times scalars."""
    if not isinstance(expr, Apply):
        return isinstance(expr, Input | Total) and expr.wide
    if expr.op == "add":
        return all(map(_is_linear, expr.operands))
    if expr.op not in ("mul", "div"):
        return False
    left, right = expr.operands
    is_commuted = expr.op == "mul" and not left.wide
    return _is_linear(right) and _is_product(left) if is_commuted else _is_linear(left) and _is_product(right)


def _is_product(expr: Expr) -> bool:
    is_inner = isinstance(expr, Apply) and expr.op in ("mul", "div")
    return not expr.wide and (all(map(_is_product, expr.operands)) if is_inner else not expr.operands)


@functools.cache
def _suits(program: Program) -> bool:
    plain = program.reduce == "sum" and program.domain is not Domain.EDGE and not program.side_outputs
    on_edges = any(read.wide and read.domain is Domain.EDGE for read in inputs_of(program.message))
    return plain and not on_edges and _is_linear(program.message) and _is_linear(program.epilogue or Total())


# By input, and under "" for the result: each row's factor in the checksum, and in the square of its bound.
_Coefficients = dict[str, np.ndarray]


class _CoefficientCache:
    """Coefficients cost two passes, so weights that are new at every step must not get any."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[Any, ...], _Coefficients | None] = {}

    def get(self, key: tuple[Any, ...], build: Callable[[], _Coefficients]) -> _Coefficients | None:
        is_worth_it = key in self._by_key or all(other[0] is not key[0] for other in self._by_key)
        found = self._by_key[key] = self._by_key.pop(key, None) or (build() if is_worth_it else None)
        if len(self._by_key) > _MAX_CACHED:
            del self._by_key[next(iter(self._by_key))]
        return found

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for each in self._by_key.values() if each for rows in each.values())


def _coefficients(program: Program, topology: Topology, tensors: Mapping[str, Tensor]) -> _Coefficients:
    """They are the program's gradients at width 1. A row of n edges rounds at most n times its terms' norm."""
    degrees = np.diff(topology.rows(program.domain is Domain.SOURCE).pointers).astype(np.float64)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(degrees))
    found = []
    for power, seed in ((1, signs), (2, (degrees + _EXTRA_ROUNDINGS) ** 2)):
        given = {
            read.name: torch.zeros(
                (*tensors[read.name].shape[:-1], 1), dtype=torch.float64, requires_grad=True
            )
            if read.wide
            else tensors[read.name].detach().double() ** power
            for read in program.inputs
        }
        leaves = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
        out = execute(program, topology, given, torch.float64, snapshot=False)
        gradients = torch.autograd.grad(out, list(leaves.values()), torch.from_numpy(seed)[:, None])
        found.append({name: each.numpy().reshape(-1) for name, each in zip(leaves, gradients, strict=True)})
    rows = {name: np.stack([found[0][name], np.abs(found[1][name])], 1) for name in found[0]}
    return rows | {"": np.stack([-signs, np.ones_like(signs)], 1)}


def _weigh(k: Builder, dtype: str, width: int) -> None:
    x = k.array("x", dtype)
    factors = k.array("factors", "float64")
    sums = k.array("sums", "float64")
    rows = k.integer("rows")
    chunks = k.integer("chunks")
    parts = spans(width, native_lanes(k.target, "float64"))
    group = k.target.registers // 4
    panels = [parts[at : at + group] for at in range(0, len(parts), group)]
    pace = -(-width // len(panels))
    with k.claim(chunks) as chunk:
        end = rows * (chunk + 1) // chunks
        own = sums + chunk * (2 * width)
        with k.loop(rows * chunk // chunks, end, _BLOCK_ROWS) as first:
            for number, panel in enumerate(panels):
                homes = [
                    (span, power, own + power * width + span.offset) for span in panel for power in (0, 1)
                ]
                totals = [k.variable(home.load(span.lanes, span.count)) for span, _, home in homes]
                with k.loop(first, (first + _BLOCK_ROWS).at_most(end)) as row:
                    start = x + row * k.integer("stride")
                    # The CPU cannot foresee reads down a panel, so each fetches its share of the next block.
                    ahead = (row - first + number * _BLOCK_ROWS) * pace
                    (x + (first + _BLOCK_ROWS) * k.integer("stride") + ahead).prefetch()
                    values = {
                        span: (start + span.offset).load(span.lanes, span.count).to("float64")
                        for span in panel
                    }
                    for (span, power, _), total in zip(homes, totals, strict=True):
                        term = values[span] * values[span] if power else values[span]
                        total.value = total.value.plus_product(term, factors[row * 2 + power])
                for (span, _, home), total in zip(homes, totals, strict=True):
                    home.store(total.value, span.count)


def _weighed(x: Tensor, factors: np.ndarray) -> np.ndarray:
    """[2, width]: the weighted sums of the rows and of their squares."""
    x = x.detach().reshape(1, -1) if x.dim() == 1 else x.detach()
    if x.stride(1) != 1 or x.is_neg():
        x = x.resolve_neg().clone(memory_format=torch.contiguous_format)
    assert factors.shape == (len(x), 2)
    chunks = torch.get_num_threads() if x.numel() >= _MIN_PARALLEL_ELEMENTS else 1
    sums = np.zeros((chunks, 2, x.shape[1]))
    kernel = compiled(_weigh, str(x.dtype).removeprefix("torch."), x.shape[1])
    arguments = {"x": x.data_ptr(), "factors": address(factors), "sums": address(sums), "stride": x.stride(0)}
    kernel.launch(chunks, arguments | {"rows": len(x), "chunks": chunks})
    return sums.sum(0)


def excess(task: Task, topology: Topology, tensors: Mapping[str, Tensor], out: Tensor) -> float | None:
    """The checksum's error over its rounding bound; None if this sum has no checksum."""
    program = task.program
    scalars = [tensors[read.name] for read in program.inputs if not read.wide]
    has_checksum = _suits(program) and task.heads is None and 0 < task.width <= _MAX_WIDTH
    if not has_checksum or any(each.requires_grad for each in scalars):
        return None

    def build() -> _Coefficients:
        past_checkpoints = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.inference_mode(False), torch.enable_grad(), past_checkpoints, configure(tune=False):
            return _coefficients(program, topology, tensors)

    key = (program, *(fingerprint(each.reshape(-1)) for each in scalars))
    if (rows := topology.memo.once("checksums", _CoefficientCache).get(key, build)) is None:
        return None
    with np.errstate(all="ignore"):
        expected, squares = sum(_weighed(tensors[name], each) for name, each in rows.items() if name)  # type: ignore[misc]
        own, own_squares = _weighed(out, rows[""])
        limits = torch.finfo(getattr(torch, task.arithmetic)), torch.finfo(out.dtype)
        if not np.sqrt(squares).max() < limits[1].max:  # the inputs are not finite, or the sum may overflow
            return None
        bound = limits[0].eps * np.sqrt(squares) + limits[1].tiny * np.sqrt(len(out))
        bound += limits[1].eps * np.sqrt(np.minimum(own_squares, squares))
        return float(np.nan_to_num(np.abs(expected + own) / (_SIGMAS * bound), nan=np.inf).max())
