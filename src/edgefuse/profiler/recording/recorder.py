"""Times every op of the thread that starts it, torch's through a dispatch mode and ours through their watch points."""

import bisect
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from edgefuse.core import decisions, internals
from edgefuse.core.trees import tensors_in
from edgefuse.profiler.recording import our_ops, torch_ops
from edgefuse.profiler.recording.lifetimes import Moment
from edgefuse.profiler.recording.places import UNKNOWN, Place, Places
from edgefuse.profiler.recording.steps import Site, Step, Tally
from edgefuse.profiler.recording.work import MISCOUNTS, Work
from edgefuse.runtime.torch_state import flags_honoured, run_parts

_now = time.perf_counter
_MOST_ORIGINS = 200_000


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.step, self.thread = Step(), threading.get_ident()
        self.entry_cost = self.inner_cost = 0.0  # of each op: outside this handler, and inside its timing
        self.examples: dict[Site, Work] = {}
        self._places, self._last, self._modules = Places(), _now(), len(sys.modules)
        # For each op of forward: the count of autograd's nodes by then, and its place and number in the step.
        self._counts: list[int] = []
        self._origins: list[tuple[Place, int]] = []
        self._nested: list[float] = []  # for each of our kernels under way, the time of those inside it
        self._pending: list[tuple[Any, Tally, float]] = []  # collectives
        self._counting = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def begin(self, step: Step) -> None:
        self.step, self._last, self._modules = step, _now(), len(sys.modules)
        self._counts, self._origins, self._pending = [], [], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entered, kwargs = _now(), kwargs or {}
        if types and any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            self._locate()  # a subclass, such as a lazy edge tensor: the ops that it runs come back here
            self.step.own_cost += _now() - entered + self.entry_cost
            return NotImplemented
        if self._nested or self._counting:
            out = func(*args, **kwargs)
            if self._nested:
                self._nested[-1] += self.entry_cost + self.inner_cost
                self.step.own_cost += self.entry_cost + self.inner_cost
                if self.step.lifetimes is not None and not self._counting:
                    self._note_memory(self._locate(), 0, (args, tuple(kwargs.values())), out)
            return out
        op = torch_ops.describe(func)
        if op.composite and all(x.layout is torch.strided and not x.is_nested for x in tensors_in(args)):
            with self:
                return run_parts(func, args, kwargs)
        self.settle(entered)
        with flags_honoured():
            started = _now()
            out = func(*args, **kwargs)
            _await_device(out)
            seconds = _now() - started
        seconds = max(seconds - self.inner_cost, seconds / 4)
        try:
            work = op.count(args, kwargs, out)
        except MISCOUNTS:
            work = Work("uncounted")
        tally = self._add(op.name, work, seconds, (args, tuple(kwargs.values())), out)
        if work.workers:
            self._pending.append((_handle(out), tally, started))
        self._last = _now()
        self.step.own_cost += self._last - entered - seconds + self.entry_cost
        return out

    def observe(
        self, label: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if threading.get_ident() != self.thread or self._counting:
            return function(*args, **kwargs)
        entered = _now()
        if not self._nested:
            self.settle(entered)
        self._nested.append(0.0)
        started = _now()
        try:
            out = function(*args, **kwargs)
        finally:
            taken, inside = _now() - started, self._nested.pop()
        self._counting = True
        try:
            name, work = our_ops.describe(label, out, args, kwargs)
            tensors = [each.keep_alive for each in args[1].values()] if label == "sparse" else args
            self._add(name, work, max(taken - inside, taken / 100), tensors, None).in_flight += work.in_flight
        finally:
            self._counting = False
        self._last, self._modules = _now(), len(sys.modules)
        self.step.own_cost += self._last - entered - taken
        if self._nested:
            self._nested[-1] += self._last - entered
        return out

    def settle(self, now: float) -> None:
        """Accounts for the gap since the last op, if it held an import or a wait for a collective."""
        gap = max(now - self._last - self.entry_cost, 0)
        if self._pending:
            done = [entry for entry in self._pending if entry[0] is None or entry[0].is_completed()]
            self._pending = [entry for entry in self._pending if not any(entry is each for each in done)]
            for _, tally, started in done:
                tally.seconds += gap / len(done)
                tally.in_flight += now - started
        elif len(sys.modules) != self._modules:
            self.step.importing += gap
        self._modules = len(sys.modules)

    def _locate(self) -> tuple[Place, str, int | None]:
        """The place and phase of the current op, and in backward the op that it is the derivative of."""
        place, node = self._places.find(sys._getframe(2)), internals.current_autograd_node()
        if node is None:
            place, lifetimes = place or UNKNOWN, self.step.lifetimes
            if place.passes_messages and place.caller is None:
                place.caller = decisions.current()
            count = internals.next_sequence_number()
            if not self._counts or self._counts[-1] != count:
                if len(self._counts) > _MOST_ORIGINS:
                    del self._counts[: _MOST_ORIGINS // 2], self._origins[: _MOST_ORIGINS // 2]
                self._counts.append(count)
                self._origins.append((place, len(lifetimes.moments) if lifetimes else 0))
            return place, "forward", None
        at = bisect.bisect_right(self._counts, node._sequence_nr())
        origin = self._origins[at] if at < len(self._origins) else (UNKNOWN, -1)
        return (
            (place, "recomputed", origin[1]) if place and place.kind else (origin[0], "backward", origin[1])
        )

    def _add(self, name: str, work: Work, seconds: float, inputs: Any, out: Any) -> Tally:
        where = self._locate()
        site = Site(where[0], where[1], name, work.dtype, work.device, int(work.held * 1.01).bit_length())
        tally = self.step.tallies.get(site)
        if tally is None:
            if work.gather is None or site not in self.examples:
                self.examples[site] = work
            # One example serves all steps, so that the indices of only one mini-batch are kept.
            tally = self.step.tallies[site] = Tally(self.examples[site])
            if work.gather is not None:
                tally.example.gather, tally.example.shape, tally.example.held = (
                    work.gather,
                    work.shape,
                    work.held,
                )
        tally.add(work, 1, seconds)
        if self.step.lifetimes is not None:
            self._note_memory(where, seconds, inputs, out)
        return tally

    def _note_memory(
        self, where: tuple[Place, str, int | None], seconds: float, inputs: Any, out: Any
    ) -> None:
        assert self.step.lifetimes is not None
        self.step.lifetimes.note(Moment(where[0], where[2], seconds), tensors_in(inputs), tensors_in(out))


def _await_device(out: Any) -> None:
    first = out[0] if type(out) in (tuple, list) and out else out
    if isinstance(first, torch.Tensor) and not (first.is_cpu or first.is_meta):
        torch.get_device_module(first.device).synchronize()


def _handle(out: Any) -> Any:
    """What says when a collective has ended, if the op returned it."""
    last = out[-1] if isinstance(out, tuple) else out
    return torch.distributed.Work.unbox(last) if isinstance(last, torch.ScriptObject) else None
