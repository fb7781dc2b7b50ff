"""A plan's static schedule: which steps run together, and where every value lies, for any number of threads."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.frozen.calls import Location, Statistics, schedule_of
from edgefuse.frozen.driver import Base, Word
from edgefuse.frozen.steps import PlanGraph, keeps_edges, loop_rows, reads, row_count
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.program import EdgeKernel

_BLOCK_BYTES = 96 << 10
_MIN_BLOCK_ROWS = 12
_MAX_BLOCK_ROWS = 384
WHOLE_SHARE = 1 << 40  # as a block's rows: all that a thread has


class Lifetime(NamedTuple):
    nbytes: int
    first: int  # the stages that it lives through
    last: int


@dataclass(frozen=True)
class Buffer:
    offset: int
    nbytes: int
    first: int
    last: int


class Output(NamedTuple):
    """A matrix that a step writes."""

    key: Expr | Statistics
    rows: int
    width: int

    @property
    def stride(self) -> int:
        """So that no row straddles a cache line that it need not."""
        return 1 << (self.width - 1).bit_length() if self.width < 16 else -(-self.width // 16) * 16


@dataclass
class Group:
    """Steps of one stage over the same rows. A tiled one needs its thread's whole share at once, and goes first."""

    rows: int
    steps: list[Expr] = field(default_factory=list)
    tiled: list[Expr] = field(default_factory=list)
    block: int = _MAX_BLOCK_ROWS


def _whole_lines(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


def lay_out(needs: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, Buffer], int]:
    """Places the largest buffer first, and each as low as it fits. Also gives the total of bytes."""
    placed: dict[Hashable, Buffer] = {}
    for key, (nbytes, first, last) in sorted(needs.items(), key=lambda item: -item[1][0]):
        offset = 0
        nbytes = _whole_lines(nbytes)
        alive = (other for other in placed.values() if other.first <= last and first <= other.last)
        for other in sorted(alive, key=lambda buffer: buffer.offset):
            if other.offset >= offset + nbytes:
                break
            offset = max(offset, other.offset + other.nbytes)
        placed[key] = Buffer(offset, nbytes, first, last)
    return placed, max((each.offset + each.nbytes for each in placed.values()), default=0)


def outputs_of(step: Expr) -> list[Output]:
    outputs = [Output(step, row_count(step), step.width)]
    if isinstance(step, EdgeKernel) and step.program.score is not None:
        outputs.append(Output(Statistics(step), loop_rows(step), 2 * step.heads))
    return outputs


def given_locations(graph: PlanGraph) -> dict[Hashable, Location]:
    locations: dict[Hashable, Location] = {graph.argument: Location(Word(Base.INPUT), graph.argument.width)}
    for each in graph.constants:
        locations[each] = Location(Word(Base.NONE, address(each.values)), each.width)
    return locations


class Stages:
    def __init__(self, graph: PlanGraph) -> None:
        self.graph = graph
        self.locations = given_locations(graph)
        self.groups: list[dict[int, Group]] = []  # of each stage, by their rows
        self._stage_of: dict[Expr, int] = {}
        self._place_steps()
        self.scratch_bytes = 0
        self.buffers, self.arena_bytes = lay_out(self._place_values())
        for key, buffer in self.buffers.items():
            self.locations[key] = Location(Word(Base.ARENA, buffer.offset), self.locations[key].stride)

    def _place_steps(self) -> None:
        """As early as it can. A step waits for a barrier only to read rows that another thread may have written."""
        for step in self.graph.steps:
            is_tiled = isinstance(step, EdgeKernel) and bool(schedule_of(step).tile)
            stage = 0
            for read in reads(step):
                if read.value in self._stage_of:
                    waits = is_tiled or read.input.domain is not Domain.TARGET or keeps_edges(read.value)
                    stage = max(stage, self._stage_of[read.value] + waits)
            self._stage_of[step] = stage
            self.groups += [{} for _ in range(stage + 1 - len(self.groups))]
            group = self.groups[stage].setdefault(loop_rows(step), Group(loop_rows(step)))
            (group.tiled if is_tiled else group.steps).append(step)

    def _place_values(self) -> dict[Hashable, Lifetime]:
        """Returns what the arena must hold. A value that no later stage reads lives only in each thread's scratch."""
        last_use: defaultdict[Hashable, int] = defaultdict(int)
        for step in self.graph.steps:
            for read in reads(step):
                last_use[read.value] = max(last_use[read.value], self._stage_of[step])
        needs: dict[Hashable, Lifetime] = {}
        for stage, group in (
            (at, group) for at, groups in enumerate(self.groups) for group in groups.values()
        ):
            in_scratch = []
            for step in group.tiled + group.steps:
                for output in outputs_of(step):
                    key = output.key
                    if key is self.graph.result:
                        self.locations[key] = Location(Word(Base.OUTPUT), output.width)
                    elif last_use[key] > stage or keeps_edges(step) or step in group.tiled:
                        self.locations[key] = Location(Word(Base.ARENA), output.stride)
                        needs[key] = Lifetime(
                            4 * output.rows * output.stride, stage, max(last_use[key], stage)
                        )
                    else:
                        in_scratch.append(output)
            self._place_in_scratch(group, in_scratch)
        return needs

    def _place_in_scratch(self, group: Group, outputs: list[Output]) -> None:
        """The scratch holds one block of the group's rows."""
        fitting = _BLOCK_BYTES // (4 * max(sum(output.stride for output in outputs), 1))
        group.block = min(max(fitting // _MIN_BLOCK_ROWS, 1) * _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS)
        offset = 0
        for output in outputs:
            self.locations[output.key] = Location(
                Word(Base.SCRATCH, offset, -4 * output.stride), output.stride
            )
            offset += _whole_lines(4 * output.stride * group.block)
        self.scratch_bytes = max(self.scratch_bytes, offset)
