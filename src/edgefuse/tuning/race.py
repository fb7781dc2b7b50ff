"""The race: challengers take turns with the best schedule so far, on the program's own calls.

Every schedule gives the same bits, so a timed call is also a useful one and there is no tuning pause.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from edgefuse.backends.cpu.runner import Runner
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.core import decisions, process, settings
from edgefuse.core.decisions import Choice
from edgefuse.core.errors import CompileError
from edgefuse.graph.topology import Topology
from edgefuse.tuning import store
from edgefuse.tuning.space import Space

_QUIET_CALLS = 2  # by one layer before racing starts, so that a graph seen once costs nothing
_MOST_CHALLENGERS = 12
_MARGIN = 0.96  # a challenger must win by more than noise
# Whose turn it is; True is the challenger. No pattern of alternating callers favours one side.
_TURNS = (True, False, False, True, True, False)
_HOPELESS = {2: 1.3, 4: 1.05}  # after this many turns, a challenger this much slower is dropped
_PATIENCE = 24  # calls to wait for another race to free its trial layout

AHEAD_OF_TIME = decisions.Caller("tune", "tune")  # its choices serve every sum of the same kind


@dataclass
class _Heat:
    challenger: Runner
    turn: int = 0
    fastest: dict[bool, float] = field(default_factory=dict)


class Race:
    """Holds no reference to the graph that holds it, so a dropped graph is freed at once."""

    def __init__(self, space: Space, topology: Topology, threads: int) -> None:
        self._space, self._threads, self._key = space, threads, store.key_for(space, threads)
        kin = store.kin_key(space, threads)
        self._key = kin if kin and decisions.current() is AHEAD_OF_TIME else self._key
        stored = store.load(self._key) or (store.load(kin) if kin else None)
        first = space.fit(stored.best) if stored else space.rule()
        self._later = first if first.order else None  # finding an order is too dear for a graph seen once
        self._best = Runner(space.task, topology, space.rule() if first.order else first)
        self._beat = dict(stored.beat) if stored else {}
        self._finished = bool(stored and stored.finished)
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
                    self._best, self._later = Runner(self._space.task, topology, self._later), None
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
        bound = runner.bind(tensors)
        started = time.perf_counter()
        out = runner.run(bound, self._threads)
        seconds = max(time.perf_counter() - started, 1e-9)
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
        self._publish("tuned" if self._finished else "racing")
        store.save(self._key, store.Standing(self._best.schedule, self._beat, self._finished))

    def _untried(self) -> list[Schedule]:
        if len(self._beat) >= _MOST_CHALLENGERS:
            return []
        return [
            schedule
            for schedule in self._space.challengers(self._best.schedule)
            if schedule not in self._beat
        ]

    def _next_heat(self, topology: Topology) -> _Heat | None:
        untried = self._untried()
        if not untried:
            self._finished = True
            self._publish("tuned")
            return None
        with process.lock:
            if not self._may_hold(untried[0]):
                return None
            try:
                self._heat = _Heat(Runner(self._space.task, topology, untried[0]))
            except (CompileError, MemoryError) as error:
                settings.debug(settings.DECISIONS, f"tuning stops, as {untried[0]} cannot be built: {error}")
                self._finished = True
            self._publish(self.choice.origin if self._finished else "racing")
            return self._heat

    def _layout(self, schedule: Schedule) -> tuple[object, ...] | None:
        """What a challenger needs beyond the layouts that the best schedule holds."""
        best = self._best.schedule
        needs = (schedule.tile, schedule.order) not in ((0, 0), (0, best.order), (best.tile, best.order))
        return (self._space.task.program.place, schedule.tile, schedule.order) if needs else None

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
