"""The predicted latency of a plan over several workers: each one's stages, and the transfers between them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse.core.units import as_bytes, as_time, count_of
from edgefuse.frozen import latency
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.sharded.graph import ShareGraph
from edgefuse.frozen.sharded.runner import exchanged_in, row_bytes


class Link(NamedTuple):
    """A transfer takes `seconds`, and then its bytes at `bytes_per_second`."""

    seconds: float
    bytes_per_second: float
    is_measured: bool = False


class Span(NamedTuple):
    """A predicted stretch of one worker's time, in seconds from the start of a call."""

    worker: int
    stage: int
    start: float
    end: float
    nbytes: int | None  # the larger of what a transfer sends and receives; None for computing


@dataclass(frozen=True, repr=False)
class SplitEstimate:
    """The predicted latency of one call of a plan over several workers, until the last of them has its rows."""

    seconds: float
    workers: int
    threads: int  # of each worker
    link: Link
    spans: tuple[Span, ...]
    noisy: bool  # whether a machine was busy when it was measured

    def __repr__(self) -> str:
        link = self.link
        kind = "measured" if link.is_measured else "assumed"
        lines = [
            f"{as_time(self.seconds)} predicted on {count_of(self.workers, 'worker')} of "
            f"{count_of(self.threads, 'thread')}, over {kind} links of {as_time(link.seconds)} and "
            f"{as_bytes(link.bytes_per_second)}/s"
        ]
        started = 0.0
        for stage in sorted({span.stage for span in self.spans}):
            spans = [span for span in self.spans if span.stage == stage]
            computed = max(span.end for span in spans if span.nbytes is None)
            end = max(span.end for span in spans)
            sent = max(
                sum(each.nbytes or 0 for each in spans if each.worker == at) for at in range(self.workers)
            )
            waiting = f", then {as_time(end - computed)} for the last of {as_bytes(sent)}" if sent else ""
            lines.append(f"  stage {stage}: {as_time(max(computed - started, 0))} of work{waiting}")
            started = end
        return "\n".join([*lines, *([latency.NOISY] if self.noisy else [])])


def loads_of(graph: ShareGraph, run: FullRun, threads: int) -> tuple[np.ndarray, bool]:
    """For each stage its seconds of work, its number of exchanged values and each chunk's bytes; and if it is noisy."""
    estimate = latency.estimate(run, threads)
    table = np.zeros((len(run.stages.groups), 2 + graph.chunks))
    for step in estimate.steps:
        table[step.stage - 1, 0] += step.seconds
    for stage, row in enumerate(table):
        for value in exchanged_in(graph, run.stages, stage):
            route = graph.routes[value]
            row[1] += 1
            row[2:] += np.maximum(route.sent.sum(1), route.received.sum(1)) * row_bytes(run.stages, value)
        row[0] += estimate.call_seconds * (graph.chunks if row[1] else 1)
    return table, estimate.noisy


def simulated(loads: np.ndarray, threads: int, link: Link, noisy: bool) -> SplitEstimate:
    """`loads` has each worker's table. A chunk travels once all workers have computed it, and the last has arrived."""
    workers = len(loads)
    clocks = np.zeros(workers)
    spans = []
    for stage, load in enumerate(loads.swapaxes(0, 1), 1):
        values = load[0, 1]
        chunks = load[:, 2:].T if values else [None]
        arrived = 0.0
        for nbytes in chunks:
            ends = clocks + load[:, 0] / len(chunks)
            spans += [Span(at, stage, float(clocks[at]), float(ends[at]), None) for at in range(workers)]
            clocks = ends
            if nbytes is not None:
                start = max(arrived, float(clocks.max()))
                arrivals = start + values * link.seconds + nbytes / link.bytes_per_second
                spans += [
                    Span(at, stage, start, float(arrivals[at]), int(nbytes[at])) for at in range(workers)
                ]
                arrived = float(arrivals.max())
        clocks = np.maximum(clocks, arrived)
    return SplitEstimate(float(clocks.max()), workers, threads, link, tuple(spans), noisy)
