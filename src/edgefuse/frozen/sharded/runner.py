"""Runs a share: each chunk of a stage is one native call, and its rows then travel while the next is computed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.frozen import driver, kernels
from edgefuse.frozen.calls import Location
from edgefuse.frozen.driver import Base, Call, Chain, Word
from edgefuse.frozen.runner import FullRun, Runner
from edgefuse.frozen.sharded.graph import ShareGraph
from edgefuse.frozen.stages import WHOLE_SHARE, Stages
from edgefuse.frozen.steps import keeps_edges, row_count
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Expr
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count


class Transfer(NamedTuple):
    """The arguments of one `all_to_all_single`."""

    into: Tensor
    packed: Tensor
    received: list[int]
    sent: list[int]


class _Call(NamedTuple):
    table: np.ndarray
    transfers: list[Transfer]  # that start after it
    ends_stage: bool


def exchanged_in(graph: ShareGraph, stages: Stages, stage: int) -> list[Expr]:
    """In one order on every worker."""
    return [step for step in graph.steps if step in graph.routes and stages.stage_of[step] == stage]


def row_bytes(stages: Stages, value: Expr) -> int:
    return 4 * stages.locations[value].stride


class ShareRun:
    """Its arena, and so every buffer of an exchange, is made once. One call may run at a time."""

    def __init__(self, graph: ShareGraph) -> None:
        self.graph = graph
        self.full_run = FullRun(Stages(graph))
        self.stages = self.full_run.stages
        # Fresh results would fragment the heap, with the transfers' small blocks between them.
        self._results = memory.Results(edges=0)
        self.threads = 0
        self.bind()

    def bind(self) -> None:
        """To the current number of threads."""
        threads = self.full_run.threads_of(thread_count())
        if threads == self.threads:
            return
        stages = self.stages
        sent_bytes = max(map(self._sent_bytes, range(len(stages.groups))))
        self._runner = Runner([[], []], threads, stages.arena_bytes + sent_bytes, stages.scratch_bytes)
        self._keep_alive: list[object] = []
        self._calls = [call for stage in range(len(stages.groups)) for call in self._calls_of(stage, threads)]
        self.threads = threads

    def _sent_bytes(self, stage: int) -> int:
        values = exchanged_in(self.graph, self.stages, stage)
        return (
            -(-sum(len(self.graph.routes[each].rows) * row_bytes(self.stages, each) for each in values) // 64)
            * 64
        )

    def _calls_of(self, stage: int, threads: int) -> list[_Call]:
        graph = self.graph
        values = exchanged_in(graph, self.stages, stage)
        chunks = graph.chunks if values else 1
        free = self.stages.arena_bytes
        calls = []
        for chunk in range(chunks):
            chains = [
                chain
                for group in self.stages.groups[stage].values()
                for chain in self.full_run.chains(
                    group, threads, range(group.rows * chunk // chunks, group.rows * (chunk + 1) // chunks)
                )
            ]
            packing = []
            transfers = []
            for value in values:
                # A kernel's edges are not in the order of its chunks, so all of them go after the last.
                for part in ([], range(chunks))[chunk == chunks - 1] if keeps_edges(value) else [chunk]:
                    chain, transfer = self._exchange(value, part, free, threads)
                    free += transfer.packed.nbytes
                    packing.append(chain)
                    transfers.append(transfer)
            calls.append(_Call(driver.tables([chains, packing], threads), transfers, chunk == chunks - 1))
        return calls

    def _exchange(self, value: Expr, chunk: int, packed_at: int, threads: int) -> tuple[Chain, Transfer]:
        route = self.graph.routes[value]
        location = self.stages.locations[value]
        sent = route.sent[chunk]
        rows = route.rows[route.sent[:chunk].sum() :][: sent.sum()]
        listed = np.concatenate([[len(rows)], rows]).astype(np.int64)
        self._keep_alive.append(listed)
        arguments = location.arguments("x0") | Location(
            Word(Base.ARENA, packed_at), location.stride
        ).arguments("out")
        call = Call(compiled(kernels.copy_listed_rows), arguments | {"list": address(listed)})
        chain = Chain([call], [len(rows) * at // threads for at in range(threads + 1)], WHOLE_SHARE)
        first = row_count(value) + int(route.received[:chunk].sum())
        halo_at = location.start.offset + first * 4 * location.stride
        into = self._runner.rows_at(halo_at, int(route.received[chunk].sum()), location.stride)
        packed = self._runner.rows_at(packed_at, len(rows), location.stride)
        return chain, Transfer(into, packed, route.received[chunk].tolist(), sent.tolist())

    def run(
        self, x: Tensor, start: Callable[[Transfer], object], wait: Callable[[Sequence[object]], None]
    ) -> list[Tensor]:
        """`x` is contiguous float32 of the share's input shape."""
        self.bind()
        outs = [self._results.empty(shape, torch.float32) for shape in self.graph.output_shapes]
        more = np.array([out.data_ptr() for out in outs[1:]], np.int64)
        travelling: list[object] = []
        for call in self._calls:
            self._runner.run(x.data_ptr(), outs[0].data_ptr(), more=more, table=call.table)
            travelling += map(start, call.transfers)
            if call.ends_stage:
                wait(travelling)
                travelling = []
        return outs
