"""Online tuning of one task on one graph. `tuner.py` sends it the program's own calls, and it times them.

In each heat, one challenger takes turns with the best schedule so far. Every schedule gives the same bits, so a timed
call is also a useful one and there is no tuning pause. A race settles when its calls or its budget of time are used up,
and leaves the challengers that it did not reach to the program's next run. A finished one reopens for new schedules.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

from torch import Tensor

from edgefuse.core import decisions, process, settings
from edgefuse.core.decisions import Choice
from edgefuse.core.errors import CompileError
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.tuning import store
from edgefuse.tuning.gpu_space import GpuSpace
from edgefuse.tuning.heat import FAIR_TURNS, Heat
from edgefuse.tuning.space import Space

_CALLS_BEFORE_RACING = 2  # by one layer, so that a graph seen once costs nothing
_MAX_WINNING_RATIO = 0.96  # of the challenger's time to the best one's: it must win by more than noise
_LAST_CALL = 30
_BUDGET_IN_CALLS = 15  # the time that building and running challengers may add
_MAX_WAITING_CALLS = 12  # for another race to free its trial layout

_arrivals = itertools.count()

Runner: TypeAlias = Any  # of the space's own back end
Schedule: TypeAlias = Any

AHEAD_OF_TIME = decisions.Caller("tune", "tune")  # its choices are stored under `store.family_key`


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
        self._is_settled = False  # until the graph recurs, when today's search space is asked for challengers
        self._heat: Heat | None = None
        self._latest_seconds: float | None = None  # of the best schedule, if a heat has just ended
        self._calls_left = math.inf if is_for_family else _LAST_CALL - _CALLS_BEFORE_RACING
        self._budget_seconds = math.inf if is_for_family else 0.0  # until a heat has timed its calls
        self._spent_seconds = 0.0
        self._calls: Counter[int] = Counter()
        self._waiting_calls = 0
        self._awaited_layout: object = None
        self._arrival = 0  # its place in the queue for that
        self._lock = threading.Lock()
        self._races_on_graph: weakref.WeakSet[Race] = topology.memo.once("races", weakref.WeakSet)
        self._races_at_once = 1  # this one, and the others on its graph that were open at any time with it
        for race in self._races_on_graph:
            if not race._is_settled:
                race._races_at_once += 1
                self._races_at_once += 1
        self._races_on_graph.add(self)
        self.choice = Choice("", "")
        self._publish("stored" if stored and not self._deferred else "rule")

    def run(self, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
        has_work = self._deferred or not self._is_settled
        if has_work and self._count_call() and self._lock.acquire(blocking=False):
            try:
                if (out := self._advance(topology, tensors)) is not None:
                    return out
            finally:
                self._lock.release()
        best = self._best
        return best.run(best.bind(tensors), self._threads)

    def _count_call(self) -> bool:
        """Returns whether the current layer has used this graph often enough for tuning to pay."""
        caller = id(decisions.current())
        self._calls[caller] += 1
        return self._calls[caller] > _CALLS_BEFORE_RACING

    def _advance(self, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Returns the call's result if it was a turn in a heat."""
        self._calls_left -= 1
        wanted = [self._deferred] if self._deferred else self._untried
        try:
            has_order = any(map(self._space.needs_order, wanted)) and self._find_communities(topology)
            if self._deferred and has_order:
                self._best = self._space.runner(topology, self._deferred)
                self._deferred = None
                self._publish("stored")
            elif self._deferred:
                self._publish("racing")
            elif heat := self._heat or self._next_heat(topology, wanted, has_order):
                return self._take_turn(heat, tensors)
        except (CompileError, MemoryError) as error:
            settings.debug(settings.DECISIONS, f"tuning stops, as a schedule cannot be built: {error}")
            self._deferred = None
            self._settle()
        return None

    def _find_communities(self, topology: Topology) -> bool:
        """Takes one step towards those that an ordered layout needs. Returns whether they were there already."""
        with process.lock:
            communities = topology.communities(self._space.task.program.domain is Domain.SOURCE)
            if communities.are_found:
                return True
            communities.step()
            return False

    def _take_turn(self, heat: Heat, tensors: Mapping[str, Tensor]) -> Tensor:
        runner = heat.challenger if heat.is_challengers_turn else self._best
        started = time.perf_counter()
        bound = runner.bind(tensors)
        if self._space.compiles_in_bind:
            self._spent_seconds += time.perf_counter() - started
        out, seconds = self._space.timed(lambda: runner.run(bound, self._threads))
        heat.record(seconds)
        if heat.is_decided or self._calls_left < 1:
            self._judge(heat)
        return out

    def _judge(self, heat: Heat) -> None:
        schedule = heat.challenger.schedule
        ratio = heat.ratio
        verdict = f"{schedule} took {ratio:.2f}x the time of {self._best.schedule}"
        settings.debug(settings.DECISIONS, f"{self._space.task.program.name}: {verdict}")
        normal_seconds = min(heat.times_of(False))
        self._budget_seconds = max(self._budget_seconds, _BUDGET_IN_CALLS * normal_seconds)
        self._spent_seconds += sum(seconds - normal_seconds for seconds in heat.times_of(True))
        has_won = ratio < _MAX_WINNING_RATIO
        if has_won:
            losers = self._losers | {self._best.schedule: 1.0}
            self._losers = {loser: past / ratio for loser, past in losers.items()}
            self._best = heat.challenger
        else:
            self._losers[schedule] = ratio
        self._heat = None
        # After a short heat it is measured anew, so that a busy spell of the machine cannot drop one after another.
        self._latest_seconds = heat.times_of(has_won)[-1] if heat.turns >= FAIR_TURNS else None
        del self._untried
        untried = self._untried
        if not untried:
            self._skipped |= frozenset(self._new_challengers())
        if self._affordable(untried, self._calls_left):
            self._publish("racing")
        else:
            self._settle()
        state = store.RaceState(
            self._best.schedule, self._losers, not untried, self._skipped, self._earlier_losers
        )
        store.save(self._key, self._space, state)

    def _new_challengers(self) -> list[Schedule]:
        """What the search space offers and this race has not seen. The rule's own choice may be new too."""
        best = self._best.schedule
        seen = {best, *self._losers, *self._skipped}
        return [
            each
            for each in (self._space.rule(), *self._space.challengers(best))
            if each not in seen and not any(self._space.repeats(each, best, loser) for loser in self._losers)
        ]

    @functools.cached_property
    def _untried(self) -> list[Schedule]:
        """Kept until the next verdict."""
        is_at_limit = len(self._losers) - self._earlier_losers >= self._space.max_challengers
        return [] if is_at_limit else self._new_challengers()

    def _affordable(self, schedules: list[Schedule], calls: float) -> list[Schedule]:
        """The first ordered schedule is outside the budget, since its communities are paid for by then."""
        if calls + (self._latest_seconds is not None) < FAIR_TURNS:
            return []
        least_budget = self._space.min_budget_seconds / self._races_at_once
        if self._spent_seconds < max(self._budget_seconds, least_budget):
            return schedules
        has_tried_order = any(map(self._space.needs_order, (self._best.schedule, *self._losers)))
        return [] if has_tried_order else list(filter(self._space.needs_order, schedules))

    def _next_heat(self, topology: Topology, untried: list[Schedule], has_order: bool) -> Heat | None:
        affordable = self._affordable(untried, self._calls_left + 1)
        if not affordable:
            self._settle()
            return None
        self._publish("racing")
        with process.lock:
            ready = [each for each in affordable if has_order or not self._space.needs_order(each)]
            if ready and self._may_build_layout(ready[0]):
                challenger, seconds = self._space.timed(lambda: self._space.runner(topology, ready[0]))
                self._spent_seconds += seconds
                self._heat = Heat(challenger, self._latest_seconds)
        self._latest_seconds = None
        if self._heat is None and not self._affordable(untried, self._calls_left):
            self._settle()
        return self._heat

    def _settle(self) -> None:
        self._heat = None
        self._is_settled = True
        self._publish("stored" if self.choice.origin == "stored" else "tuned" if self._losers else "rule")

    def _extra_layout(self, schedule: Schedule) -> object:
        return self._space.extra_layout(self._best.schedule, schedule)

    def _holds_other_layout(self, wanted: object) -> bool:
        heat = self._heat
        return heat is not None and self._extra_layout(heat.challenger.schedule) not in (None, wanted)

    def _is_ahead_of(self, other: Race) -> bool:
        """Whether it began to wait earlier, and for another layout."""
        waits_for_other = not self._is_settled and self._awaited_layout not in (None, other._awaited_layout)
        return waits_for_other and self._waiting_calls > 0 and self._arrival < other._arrival

    def _may_build_layout(self, schedule: Schedule) -> bool:
        """To bound memory, the races on one graph hold one trial layout between them. They get it in turn."""
        wanted = self._awaited_layout = self._extra_layout(schedule)
        if not self._waiting_calls:
            self._arrival = next(_arrivals)
        blockers = [
            race
            for race in self._races_on_graph
            if wanted and (race._holds_other_layout(wanted) or race._is_ahead_of(self))
        ]
        self._waiting_calls = self._waiting_calls + 1 if blockers else 0
        if self._waiting_calls > _MAX_WAITING_CALLS:
            for race in blockers:  # their calls have stopped coming; they start that heat anew if they return
                race._heat = None
                race._waiting_calls = 0
            self._waiting_calls = 0
        return not self._waiting_calls

    def _publish(self, origin: str) -> None:
        """Updates what `report()` shows."""
        self.choice.schedule = str(self._best.schedule)
        self.choice.origin = origin
        self.choice.beat = {str(loser): ratio for loser, ratio in self._losers.items()}
