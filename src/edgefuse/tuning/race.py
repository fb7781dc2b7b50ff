"""Online tuning of one task on one graph. `tuner.py` sends it the program's own calls, and it times them.

In each heat, one challenger takes turns with the best schedule so far. Every schedule gives the same bits, so a timed
call is also a useful one and there is no tuning pause. A stored race reopens when the search space has a new schedule.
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

_CALLS_BEFORE_RACING = 2  # by one layer, so that a graph seen once costs nothing
_MAX_WINNING_RATIO = 0.96  # of the challenger's time to the best one's: it must win by more than noise
# For each turn of a heat, whether the challenger runs. No pattern of alternating callers favours one side.
_IS_CHALLENGERS_TURN = (True, False, False, True, True, False)
_EARLY_STOP_RATIOS = {2: 1.3, 4: 1.05}  # after this many turns, a challenger this much slower is dropped
_MAX_WAITING_CALLS = 24  # for another race to free its trial layout

Runner: TypeAlias = Any  # of the space's own back end
Schedule: TypeAlias = Any

AHEAD_OF_TIME = decisions.Caller("tune", "tune")  # its choices are stored under `store.family_key`


@dataclass
class _Heat:
    challenger: Runner
    turn: int = 0
    fastest: dict[bool, float] = field(default_factory=dict)  # seconds, by whether it is the challenger's


class Race:
    """Holds no reference to the graph that holds it, so a dropped graph is freed at once."""

    def __init__(self, space: Space | GpuSpace, topology: Topology, threads: int) -> None:
        self._space = cast(Any, space)
        self._threads = threads
        family_key = store.family_key(space, threads)
        is_for_family = decisions.current() is AHEAD_OF_TIME
        self._key = family_key if family_key and is_for_family else store.key_for(space, threads)
        stored = store.load(self._key, space) or (store.load(family_key, space) if family_key else None)
        first: Schedule = space.fit(stored.best) if stored else space.rule()
        # Reordering the rows costs too much for a graph seen once, so such a schedule waits until the graph recurs.
        self._deferred = first if space.needs_order(first) else None
        self._best: Runner = self._space.runner(topology, self._space.rule() if self._deferred else first)
        state = stored or store.RaceState(first, {}, finished=False)
        self._losers = dict(state.losers)
        self._skipped = state.skipped
        self._earlier_losers = len(state.losers) if state.finished else state.earlier_losers
        self._finished = False  # until the graph recurs, when today's search space is asked for challengers
        self._heat: _Heat | None = None
        self._calls: Counter[int] = Counter()
        self._waiting_calls = 0
        self._lock = threading.Lock()
        self._races_on_graph: weakref.WeakSet[Race] = topology.memo.once("races", weakref.WeakSet)
        self._races_on_graph.add(self)
        self.choice = Choice("", "")
        self._publish("stored" if stored and not self._deferred else "rule")

    def run(self, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
        has_work = self._deferred or not self._finished
        if has_work and self._count_call() and self._lock.acquire(blocking=False):
            try:
                if self._deferred:
                    self._best = self._space.runner(topology, self._deferred)
                    self._deferred = None
                    self._publish("stored")
                elif heat := self._heat or self._next_heat(topology):
                    return self._take_turn(heat, tensors)
            finally:
                self._lock.release()
        best = self._best
        return best.run(best.bind(tensors), self._threads)

    def _count_call(self) -> bool:
        """Returns whether the current layer has used this graph often enough for tuning to pay."""
        caller = id(decisions.current())
        self._calls[caller] += 1
        return self._calls[caller] > _CALLS_BEFORE_RACING

    def _take_turn(self, heat: _Heat, tensors: Mapping[str, Tensor]) -> Tensor:
        is_challenger = _IS_CHALLENGERS_TURN[heat.turn]
        runner = heat.challenger if is_challenger else self._best
        try:
            bound = runner.bind(tensors)
        except CompileError as error:  # a GPU's kernels compile only once they know their tensors' strides
            self._give_up(runner.schedule, error)
            return self._best.run(self._best.bind(tensors), self._threads)
        out, seconds = self._space.timed(lambda: runner.run(bound, self._threads))
        seconds = max(seconds, 1e-9)
        heat.fastest[is_challenger] = min(seconds, heat.fastest.get(is_challenger, seconds))
        heat.turn += 1
        if len(heat.fastest) == 2:
            ratio = heat.fastest[True] / heat.fastest[False]
            is_over = heat.turn == len(_IS_CHALLENGERS_TURN)
            if is_over or ratio > _EARLY_STOP_RATIOS.get(heat.turn, float("inf")):
                self._judge(heat.challenger, ratio)
        return out

    def _judge(self, challenger: Runner, ratio: float) -> None:
        """Ends a heat. `ratio` is the challenger's time over the best one's."""
        verdict = f"{challenger.schedule} took {ratio:.2f}x the time of {self._best.schedule}"
        settings.debug(settings.DECISIONS, f"{self._space.task.program.name}: {verdict}")
        if ratio < _MAX_WINNING_RATIO:
            losers = self._losers | {self._best.schedule: 1.0}
            self._losers = {loser: past / ratio for loser, past in losers.items()}
            self._best = challenger
        else:
            self._losers[challenger.schedule] = ratio
        self._heat = None
        self._finished = not self._untried()
        if self._finished:
            self._skipped |= frozenset(self._new_challengers())
        self._publish("tuned" if self._finished else "racing")
        state = store.RaceState(
            self._best.schedule, self._losers, self._finished, self._skipped, self._earlier_losers
        )
        store.save(self._key, self._space, state)

    def _new_challengers(self) -> list[Schedule]:
        """What the search space offers and this race has not seen. The rule's own choice may be new too."""
        best = self._best.schedule
        seen = {best, *self._losers, *self._skipped}
        return [each for each in (self._space.rule(), *self._space.challengers(best)) if each not in seen]

    def _untried(self) -> list[Schedule]:
        is_at_limit = len(self._losers) - self._earlier_losers >= self._space.max_challengers
        return [] if is_at_limit else self._new_challengers()

    def _next_heat(self, topology: Topology) -> _Heat | None:
        untried = self._untried()
        if not untried:
            self._finished = True
            self._publish("stored" if self.choice.origin == "stored" else "tuned")
            return None
        with process.lock:
            if not self._may_build_layout(untried[0]):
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
        self._heat = None
        self._finished = True
        self._publish("tuned" if self._losers else "rule")

    def _extra_layout(self, schedule: Schedule) -> object:
        return self._space.extra_layout(self._best.schedule, schedule)

    def _holds_other_layout(self, wanted: object) -> bool:
        heat = self._heat
        return heat is not None and self._extra_layout(heat.challenger.schedule) not in (None, wanted)

    def _may_build_layout(self, schedule: Schedule) -> bool:
        """To bound memory, the races on one graph hold one trial layout between them."""
        wanted = self._extra_layout(schedule)
        holders = [race for race in self._races_on_graph if wanted and race._holds_other_layout(wanted)]
        self._waiting_calls = self._waiting_calls + 1 if holders else 0
        if self._waiting_calls > _MAX_WAITING_CALLS:
            for race in holders:  # their calls have stopped coming; they start that heat anew if they return
                race._heat = None
            self._waiting_calls = 0
        return not self._waiting_calls

    def _publish(self, origin: str) -> None:
        """Updates what `report()` shows."""
        self.choice.schedule = str(self._best.schedule)
        self.choice.origin = origin
        self.choice.beat = {str(loser): ratio for loser, ratio in self._losers.items()}
