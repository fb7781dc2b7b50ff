"""The static schedule: which steps run together, and where every value lies. It holds for any number of threads."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from edgefuse.frozen.calls import Home, constant_home, schedule_of, statistics_of
from edgefuse.frozen.driver import Base, Word
from edgefuse.frozen.recipe import INPUT, Recipe, Step
from edgefuse.ir.expressions import Domain

_BLOCK_BYTES, _FEWEST_ROWS, _MOST_ROWS = 96 << 10, 12, 384
WHOLE_SHARE = 1 << 40


@dataclass(frozen=True)
class Buffer:
    offset: int
    nbytes: int
    first: int  # the stages that it lives through
    last: int


@dataclass
class Group:
    """Steps of one stage over the same rows. A tiled one needs its thread's whole share at once, and goes first."""

    rows: int
    steps: list[Step] = field(default_factory=list)
    tiled: list[Step] = field(default_factory=list)
    block: int = _MOST_ROWS


def stride_for(width: int) -> int:
    """So that no row straddles a cache line that it need not."""
    return 1 << (width - 1).bit_length() if width < 16 else -(-width // 16) * 16


def lay_out(needs: Mapping[Hashable, tuple[int, int, int]]) -> tuple[dict[Hashable, Buffer], int]:
    """From bytes and lifetimes to places: the largest first, each as low as it fits. Also gives the total."""
    placed: dict[Hashable, Buffer] = {}
    for key, (nbytes, first, last) in sorted(needs.items(), key=lambda item: -item[1][0]):
        offset, nbytes = 0, -(-nbytes // 64) * 64
        for other in sorted(
            (b for b in placed.values() if b.first <= last and first <= b.last), key=lambda b: b.offset
        ):
            if other.offset >= offset + nbytes:
                break
            offset = max(offset, other.offset + other.nbytes)
        placed[key] = Buffer(offset, nbytes, first, last)
    return placed, max((each.offset + each.nbytes for each in placed.values()), default=0)


def shapes_written(recipe: Recipe, step: Step) -> dict[int, tuple[int, int]]:
    softmax = step.program is not None and step.program.score is not None
    return {step.out: recipe.shapes[step.out]} | (
        {statistics_of(step): (recipe.rows_of(step), 2 * step.heads)} if softmax else {}
    )


def given_homes(recipe: Recipe) -> dict[int, Home]:
    homes = {value: constant_home(array) for value, array in recipe.constants.items()}
    return homes | {INPUT: Home(Word(Base.INPUT), recipe.shapes[INPUT][1])}


class Staging:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.homes = recipe, given_homes(recipe)
        self.stages: list[dict[int, Group]] = []
        self.stage_of: dict[int, int] = {}  # by a step's value
        self._place_steps()
        self.scratch_bytes = 0
        self.buffers, self.arena_bytes = lay_out(self._place_values())
        for value, buffer in self.buffers.items():
            assert isinstance(value, int)
            self.homes[value] = Home(Word(Base.ARENA, buffer.offset), self.homes[value].stride)

    def _place_steps(self) -> None:
        """As early as it can. A step waits for a barrier only to read rows that another thread may have written."""
        recipe, on_edges = self.recipe, {step.out for step in self.recipe.steps if step.keeps_edges}
        for step in recipe.steps:
            tiled = step.kind == "sparse" and schedule_of(recipe, step).tile
            stage = max(
                (
                    self.stage_of[each.value]
                    + bool(tiled or read.domain is not Domain.TARGET or each.value in on_edges)
                    for each, read in step.reads()
                    if each.value in self.stage_of
                ),
                default=0,
            )
            self.stage_of[step.out] = stage
            self.stages += [{} for _ in range(stage + 1 - len(self.stages))]
            group = self.stages[stage].setdefault(recipe.rows_of(step), Group(recipe.rows_of(step)))
            (group.tiled if tiled else group.steps).append(step)

    def _place_values(self) -> dict[Hashable, tuple[int, int, int]]:
        """A value that no later stage reads lives only as a block of rows in each thread's scratch."""
        recipe, last_use, needs = (
            self.recipe,
            defaultdict[int, int](int),
            dict[Hashable, tuple[int, int, int]](),
        )
        for step in recipe.steps:
            for each in step.inputs:
                last_use[each.value] = max(last_use[each.value], self.stage_of[step.out])
        result = recipe.steps[-1].out
        for at, group in ((at, group) for at, stage in enumerate(self.stages) for group in stage.values()):
            local = {}
            for step in group.tiled + group.steps:
                for value, (rows, width) in shapes_written(recipe, step).items():
                    stride = stride_for(width)
                    self.homes[value] = Home(Word(Base.OUTPUT), width if value == result else stride)
                    if value != result and (last_use[value] > at or step.keeps_edges or step in group.tiled):
                        needs[value] = (4 * rows * stride, at, max(last_use[value], at))
                    elif value != result:
                        local[value] = stride
            fitting = _BLOCK_BYTES // (4 * max(sum(local.values()), 1))
            group.block, offset = min(max(fitting // _FEWEST_ROWS, 1) * _FEWEST_ROWS, _MOST_ROWS), 0
            for value, stride in local.items():
                self.homes[value] = Home(Word(Base.SCRATCH, offset, -4 * stride), stride)
                offset += -(-4 * stride * group.block // 64) * 64
            self.scratch_bytes = max(self.scratch_bytes, offset)
        return needs
