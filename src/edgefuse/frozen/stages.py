"""A plan's static schedule: which steps run together, and where every value lies, for any number of threads."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.frozen.calls import Location, Statistics, schedule_of
from edgefuse.frozen.driver import Base, Word, slot
from edgefuse.frozen.preparations import Preparation
from edgefuse.frozen.steps import ONE_THREAD, StepGraph, keeps_edges, loop_rows, reads, row_count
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


class Arena(NamedTuple):
    buffers: dict[Hashable, Buffer]
    nbytes: int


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


def lay_out(needs: Mapping[Hashable, Lifetime]) -> Arena:
    """Places the largest buffer first, and each as low as it fits."""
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
    return Arena(placed, max((each.offset + each.nbytes for each in placed.values()), default=0))


def outputs_of(step: Expr) -> list[Output]:
    outputs = [Output(step, row_count(step), step.width)]
    if isinstance(step, EdgeKernel) and step.program.score is not None:
        outputs.append(Output(Statistics(step), loop_rows(step), 2 * step.heads))
    return outputs


def constant_locations(graph: StepGraph) -> dict[Hashable, Location]:
    return {each: Location(Word(Base.NONE, address(each.values)), each.width) for each in graph.constants}


def given_locations(graph: StepGraph) -> dict[Hashable, Location]:
    """Of a fixed plan's argument and constants."""
    (argument,) = graph.arguments
    return constant_locations(graph) | {argument: Location(Word(Base.INPUT), argument.width)}


class StagePlan:
    """The stages, and which values the arena holds. One that no later stage reads lives in each thread's scratch."""

    def __init__(self, graph: StepGraph, locations: dict[Hashable, Location]) -> None:
        """`locations` has those of the values that are given, and of any result that has memory of its own."""
        self.graph = graph
        self.locations = locations
        self.groups: list[dict[int, Group]] = []  # of each stage, by their rows
        self.stage_of: dict[Expr, int] = {}
        self.last_use: defaultdict[Hashable, int] = defaultdict(int)
        self.in_arena: list[tuple[Output, int]] = []  # each with the stage that writes it
        self.scratch_bytes = 0
        self._place_steps()
        self._place_values()

    def _place_steps(self) -> None:
        """As early as it can. A step waits for a barrier only to read rows that another thread may have written."""
        for step in self.graph.steps:
            is_tiled = isinstance(step, EdgeKernel) and bool(schedule_of(step).tile)
            is_preparation = isinstance(step, Preparation)
            waits: list[tuple[Expr, bool]] = [
                (each, not is_preparation) for each in self.graph.prerequisites(step)
            ]
            for read in reads(step):
                reads_other_rows = (
                    is_tiled or read.input.domain is not Domain.TARGET or keeps_edges(read.value)
                )
                waits.append(
                    (read.value, reads_other_rows or isinstance(read.value, Preparation) != is_preparation)
                )
            stage = max(
                (self.stage_of[each] + wait for each, wait in waits if each in self.stage_of), default=0
            )
            self.stage_of[step] = stage
            for each, _ in waits:
                self.last_use[each] = max(self.last_use[each], stage)
            self.groups += [{} for _ in range(stage + 1 - len(self.groups))]
            group = self.groups[stage].setdefault(loop_rows(step), Group(loop_rows(step)))
            (group.tiled if is_tiled else group.steps).append(step)
        self.last_use.update(dict.fromkeys(self.graph.results, len(self.groups)))

    def _place_values(self) -> None:
        for stage, groups in enumerate(self.groups):
            for group in groups.values():
                in_scratch = []
                for step in group.tiled + group.steps:
                    needs_all_rows = keeps_edges(step) or step in group.tiled or group.rows == ONE_THREAD
                    for output in outputs_of(step):
                        if output.key in self.locations:
                            continue
                        if needs_all_rows or self.last_use[output.key] > stage:
                            self.in_arena.append((output, stage))
                        else:
                            in_scratch.append(output)
                self._place_in_scratch(group, in_scratch)

    def lifetime(self, key: Hashable, nbytes: int, stage: int) -> Lifetime:
        return Lifetime(nbytes, stage, min(max(self.last_use[key], stage), len(self.groups) - 1))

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


class Stages(StagePlan):
    """A fixed plan's schedule, with each value's place in the arena."""

    def __init__(self, graph: StepGraph) -> None:
        locations = given_locations(graph)
        for at, result in enumerate(graph.results):
            locations[result] = Location(Word(slot(at - 1) if at else Base.OUTPUT), result.width)
        super().__init__(graph, locations)
        needs: dict[Hashable, Lifetime] = {
            each.key: self.lifetime(
                each.key, 4 * (each.rows + graph.halo_rows(each.key)) * each.stride, stage
            )
            for each, stage in self.in_arena
        }
        self.buffers, self.arena_bytes = lay_out(needs)
        for each, _ in self.in_arena:
            self.locations[each.key] = Location(Word(Base.ARENA, self.buffers[each.key].offset), each.stride)
