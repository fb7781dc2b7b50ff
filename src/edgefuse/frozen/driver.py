"""The one native call of a run. It walks tables that say which kernel gets which rows on which thread.

Stages follow each other with a barrier between. A stage has a *share* for each thread: some rows of each of its
*chains*. A block of those rows goes through all of a chain's kernels before the next block starts.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edgefuse.jit.launch import Kernel

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

COUNTERS_A_LINE = 8
MAX_SLOTS = 4096
_MAX_ARGUMENTS = 1024
_SPINS_BEFORE_YIELDING = 2000


class Base(enum.IntEnum):
    """What changes between runs, threads or blocks."""

    NONE = 0
    ARENA = 1
    INPUT = 2
    OUTPUT = 3
    NODES = 4
    SCRATCH = 5
    FIRST = 6
    LAST = 7


def slot(number: int) -> int:
    """The base for one of the further addresses that each run is given."""
    if number >= MAX_SLOTS:
        raise ValueError(f"a plan may have at most {MAX_SLOTS} inputs, results and buffers")
    return len(Base) + number


class Word(NamedTuple):
    """An argument: a base, plus `offset`, plus `step` times the block's first row."""

    base: int  # a `Base`, or a `slot`
    offset: int = 0
    step: int = 0

    def plus(self, more: int) -> Word:
        return Word(self.base, self.offset + more, self.step)


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: Mapping[str, Word | int]
    keep_alive: object = None


@dataclass(frozen=True)
class Chain:
    calls: Sequence[Call]
    bounds: Sequence[int]  # thread t has the rows from bounds[t] to bounds[t + 1]
    block: int
    counted: Word | None = None  # a list whose places are shared out evenly, in place of `bounds`


def tables(stages: Sequence[Sequence[Chain]], threads: int) -> np.ndarray:
    """Each record starts with its length, and ends with the records that it holds."""

    def record(fields: Sequence[int], children: Sequence[list[int]] = ()) -> list[int]:
        body = [*fields, *(number for child in children for number in child)]
        return [len(body) + 1, *body]

    def of_call(call: Call) -> list[int]:
        given = {"first": Word(Base.FIRST), "last": Word(Base.LAST), **call.arguments}
        words = [given[name] for name in call.kernel.arguments]
        if len(words) >= _MAX_ARGUMENTS:
            raise ValueError(f"a step has {len(words)} arguments")
        triples = (word if isinstance(word, Word) else Word(Base.NONE, word) for word in words)
        return record([call.kernel.address, *(number for triple in triples for number in triple)])

    def of_chain(chain: Chain) -> list[int]:
        assert len(chain.bounds) == threads + 1
        return record(
            [chain.block, *(chain.counted or Word(Base.NONE))[:2], *chain.bounds],
            list(map(of_call, chain.calls)),
        )

    return np.array(record([], [record([], list(map(of_chain, stage))) for stage in stages]), np.int64)


@functools.cache
def yield_address() -> int:
    """Of a function that gives up the core, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
    except (AttributeError, OSError, TypeError):
        return 0


def drive(k: Builder) -> None:
    """The "counters" start at zero. A thread that finishes its share takes those of threads that have not come."""
    table = k.array("table", "int64")
    threads = k.integer("threads")
    bases = k.local("int64", len(Base) + MAX_SLOTS)
    arguments = k.local("int64", _MAX_ARGUMENTS)
    bases[Base.NONE] = k.constant(0)
    for base in (Base.ARENA, Base.INPUT, Base.OUTPUT, Base.NODES):
        bases[base] = k.integer(base.name.lower())
    with k.loop(0, k.integer("slot count")) as number:
        bases[number + len(Base)] = k.array("slots", "int64")[number]
    counters = k.variable(k.constant(1))
    me = k.array("counters", "int64").fetch_add(1)
    bases[Base.SCRATCH] = k.integer("scratch") + me * k.integer("scratch bytes")

    def counter(which: Value) -> Array:
        return k.array("counters", "int64") + (counters.value + which) * COUNTERS_A_LINE

    def each(parent: Value, skipped: Value | int) -> AbstractContextManager[Value]:
        return k.follow(table, parent + skipped, parent + table[parent])

    with k.default_float_mode(), each(k.constant(0), 1) as stage:
        with k.loop(me, me + threads) as turn:
            share = (turn < threads).select(turn, turn - threads)
            with k.when(counter(share).fetch_add(1).equals(0)):
                with each(stage, 1) as chain:
                    start, end = (k.variable(table[chain + share + step]) for step in (4, 5))
                    with k.when(table[chain + 2] > 0):
                        count = (bases[table[chain + 2]] + table[chain + 3]).as_array("int64")[0]
                        start.value, end.value = count * share // threads, count * (share + 1) // threads
                    with k.repeat(lambda: start.value < end.value):
                        bases[Base.FIRST] = first = start.value
                        bases[Base.LAST] = start.value = (first + table[chain + 1]).at_most(end.value)
                        with each(chain, threads + 5) as call:
                            with k.loop(0, (table[call] - 2) // 3) as at:
                                word = table + call + at * 3 + 2
                                arguments[at + 1] = bases[word[0]] + word[1] + word[2] * first
                            k.call(table[call + 1], arguments)
                counter(threads).fetch_add(1)
        spins = k.variable(k.constant(0))
        with k.repeat(lambda: counter(threads).acquire() < threads):
            k.pause()
            spins.value = spins.value + 1
            with k.when((spins.value > _SPINS_BEFORE_YIELDING) & (k.integer("yield") > 0)):
                k.call(k.integer("yield"), arguments)
        counters.value = counters.value + threads + 1
