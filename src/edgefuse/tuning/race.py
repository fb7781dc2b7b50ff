"""The race: challengers take turns with the best schedule so far, on the program's own calls.

Every schedule gives the same bits, so a timed call is also a useful one and there is no tuning pause.
A stored race reopens when the search space offers a schedule that it has not met.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from torch import Tensor

from edgefuse.core import decisions, process, settings
from edgefuse.core.decisions import Choice
from edgefuse.core.errors import CompileError
from edgefuse.graph.topology import Topology
from edgefuse.tuning import store
from edgefuse.tuning.gpu_space import GpuSpace
from edgefuse.tuning.space import Space

_QUIET_CALLS = 2  # by one layer before racing starts, so that a graph seen once costs nothing
_MARGIN = 0.96  # a challenger must win by more than noise
# Whose turn it is; True is the challenger. No pattern of alternating callers favours one side.
_TURNS = (True, False, False, True, True, False)
_HOPELESS = {2: 1.3, 4: 1.05}  # after this many turns, a challenger this much slower is dropped
_PATIENCE = 24  # calls to wait for another race to free its trial layout

Runner: TypeAlias = Any  # of the space's own back end
Schedule: TypeAlias = Any

AHEAD_OF_TIME = decisions.Caller("tune", "tune")  # its choices serve every sum of the same kind


@dataclass
class _Heat:
    challenger: Runner
    turn: int = 0
    fastest: dict[bool, float] = field(default_factory=dict)


class Race:
    """Holds no reference to the graph that holds it, so a dropped graph is freed at once."""

    def __init__(self, space: Space | GpuSpace, topology: Topology, threads: int) -> None:
        self._space = cast(Any, space)
        self._threads, self._key = threads, store.key_for(space, threads)
        kin = store.kin_key(space, threads)
        self._key = kin if kin and decisions.current() is AHEAD_OF_TIME else self._key
        stored = store.load(self._key, space) or (store.load(kin, space) if kin else None)
        first: Schedule = space.fit(stored.best) if stored else space.rule()
        # Finding an order is too dear for a graph seen once.
        self._later = first if space.needs_order(first) else None
        self._best: Runner = self._space.runner(topology, self._space.rule() if self._later else first)
        standing = stored or store.Standing(first, {}, finished=False)
        self._beat, self._skipped = dict(standing.beat), standing.skipped
        self._earlier_losers = len(standing.beat) if standing.finished else standing.earlier_losers
        self._finished = False  # until the graph recurs, when today's search space is asked for challengers
        self._heat: _Heat | None = None
        self._calls: Counter[int] = Counter()
        self._waited = 0
        self._busy = threading.Lock()
        self._rivals: weakref.WeakSet[Race] = topology.memo.once("races", weakref.WeakSet)
        self._rivals.add(self)
        self.choice = Choice("", "")
        self._publish("stored" if stored and not self._later else "rule")

    def run(self, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
        if (self._later or not self._finished) and self._recurs() and self._busy.acquire(blocking=False):
            try:
                if self._later:
                    self._best, self._later = self._space.runner(topology, self._later), None
                    self._publish("stored")
                elif heat := self._heat or self._next_heat(topology):
                    return self._take_turn(heat, tensors)
            finally:
                self._busy.release()
        best = self._best
        return best.run(best.bind(tensors), self._threads)

    def _recurs(self) -> bool:
        caller = id(decisions.current())
        self._calls[caller] += 1
        return self._calls[caller] > _QUIET_CALLS

    def _take_turn(self, heat: _Heat, tensors: Mapping[str, Tensor]) -> Tensor:
        side = _TURNS[heat.turn]
        runner = heat.challenger if side else self._best
        try:
            bound = runner.bind(tensors)
        except CompileError as error:  # a GPU's kernels compile only once they know their tensors' strides
            self._give_up(runner.schedule, error)
            return self._best.run(self._best.bind(tensors), self._threads)
        out, seconds = self._space.timed(lambda: runner.run(bound, self._threads))
        seconds = max(seconds, 1e-9)
        heat.fastest[side] = min(seconds, heat.fastest.get(side, seconds))
        heat.turn += 1
        if len(heat.fastest) == 2:
            ratio = heat.fastest[True] / heat.fastest[False]
            if heat.turn == len(_TURNS) or ratio > _HOPELESS.get(heat.turn, float("inf")):
                self._judge(heat.challenger, ratio)
        return out

    def _judge(self, challenger: Runner, ratio: float) -> None:
        verdict = f"{challenger.schedule} took {ratio:.2f}x the time of {self._best.schedule}"
        settings.debug(settings.DECISIONS, f"{self._space.task.program.name}: {verdict}")
        if ratio < _MARGIN:
            self._beat = {
                loser: past / ratio for loser, past in (self._beat | {self._best.schedule: 1.0}).items()
            }
            self._best = challenger
        else:
            self._beat[challenger.schedule] = ratio
        self._heat = None
        self._finished = not self._untried()
        if self._finished:
            self._skipped |= frozenset(self._new_challengers())
        self._publish("tuned" if self._finished else "racing")
        standing = store.Standing(
            self._best.schedule, self._beat, self._finished, self._skipped, self._earlier_losers
        )
        store.save(self._key, self._space, standing)

    def _new_challengers(self) -> list[Schedule]:
        """What the search space offers and this race has not met. The rule's own choice may be new too."""
        best = self._best.schedule
        met = {best, *self._beat, *self._skipped}
        return [each for each in (self._space.rule(), *self._space.challengers(best)) if each not in met]

    def _untried(self) -> list[Schedule]:
        is_spent = len(self._beat) - self._earlier_losers >= self._space.most_challengers
        return [] if is_spent else self._new_challengers()

    def _next_heat(self, topology: Topology) -> _Heat | None:
        untried = self._untried()
        if not untried:
            self._finished = True
            self._publish("stored" if self.choice.origin == "stored" else "tuned")
            return None
        with process.lock:
            if not self._may_hold(untried[0]):
                return None
            try:
                self._heat = _Heat(self._space.runner(topology, untried[0]))
            except (CompileError, MemoryError) as error:
                self._give_up(untried[0], error)
            else:
                self._publish("racing")
            return self._heat

    def _give_up(self, schedule: Schedule, error: Exception) -> None:
        settings.debug(settings.DECISIONS, f"tuning stops, as {schedule} cannot be built: {error}")
        self._heat, self._finished = None, True
        self._publish("tuned" if self._beat else "rule")

    def _layout(self, schedule: Schedule) -> object:
        return self._space.layout_beyond(self._best.schedule, schedule)

    def _may_hold(self, schedule: Schedule) -> bool:
        """The races on one graph hold one trial layout between them."""
        wanted = self._layout(schedule)
        holders = [
            race
            for race in self._rivals
            if wanted
            and (heat := race._heat)
            and race._layout(heat.challenger.schedule) not in (None, wanted)
        ]
        self._waited = self._waited + 1 if holders else 0
        if (
            self._waited > _PATIENCE
        ):  # their calls have stopped coming; they start that heat anew if they return
            for race in holders:
                race._heat = None
            self._waited = 0
        return not self._waited

    def _publish(self, origin: str) -> None:
        self.choice.schedule, self.choice.origin = str(self._best.schedule), origin
        self.choice.beat = {str(loser): ratio for loser, ratio in self._beat.items()}
