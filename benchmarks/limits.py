"""The least time that this machine could take for a sparse product, from two measured rates."""

import functools
import time

import torch

from edgefuse.backends.cpu import memory
from edgefuse.jit.builder import Builder
from edgefuse.jit.compiler import compiled

_TABLE_BYTES, _GATHERED, _STREAMED = 256 << 10, 1 << 21, 1 << 29
_SUMS = 8


def _gather(k: Builder, width: int) -> None:
    table, rows, lanes = k.array("table", "float32"), k.array("rows", "uint16"), k.target.vector_bytes // 4
    vectors = -(-width // lanes)
    together = max(1, _SUMS // vectors)
    sums = [k.variable(k.constant(0.0, "float32").broadcast(lanes)) for _ in range(_SUMS)]
    with k.share(k.integer("count") // together) as group:
        for step in range(together):
            row = table + rows[group * together + step] * (vectors * lanes)
            for vector in range(vectors):
                total = sums[(step * vectors + vector) % _SUMS]
                total.value = total.value + (row + vector * lanes).load(lanes, lanes)
    for total in sums:  # so that none of it is dead code
        (k.array("out", "float32")).store(total.value + k.array("out", "float32").load(lanes, lanes), lanes)


def _copy(k: Builder) -> None:
    with k.share(k.integer("count") // 16) as line:
        (k.array("out", "float32") + line * 16).stream((k.array("x", "float32") + line * 16).load(16, 16))


def _fastest(kernel: object, **arguments: torch.Tensor | int) -> float:
    numbers = {name: each if isinstance(each, int) else each.data_ptr() for name, each in arguments.items()}
    times = []
    for _ in range(12):
        started = time.perf_counter()
        kernel.share(True, numbers)  # type: ignore[attr-defined]
        times.append(time.perf_counter() - started)
    return min(times)


@functools.cache
def _seconds_a_row(width: int) -> float:
    padded = -(-width // 16) * 16
    table = torch.zeros(_TABLE_BYTES // 4 // padded, padded)
    rows = torch.randint(len(table), (_GATHERED,), dtype=torch.int16)
    return (
        _fastest(compiled(_gather, width), table=table, rows=rows, out=torch.zeros(16), count=_GATHERED)
        / _GATHERED
    )


@functools.cache
def _seconds_a_byte() -> float:
    x, out = (memory.empty((_STREAMED // 4,), torch.float32).zero_() for _ in range(2))
    return _fastest(compiled(_copy), x=x, out=out, count=len(x)) / (2 * _STREAMED)


def least_seconds(nodes: int, edges: int, width: int) -> float:
    """Every edge gathers a row from the second-level cache; and features, weights and indices move once."""
    return max(edges * _seconds_a_row(width), (2 * nodes * width * 4 + edges * 8) * _seconds_a_byte())
