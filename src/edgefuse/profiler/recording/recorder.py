"""Times every op on the thread that starts it: torch's through a dispatch mode, and ours through `core.watch`."""

import bisect
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from edgefuse.core import decisions, internals
from edgefuse.core.trees import tensors_in
from edgefuse.profiler.recording import our_ops, torch_ops
from edgefuse.profiler.recording.lifetimes import Location
from edgefuse.profiler.recording.scopes import UNKNOWN, Scope, ScopeFinder
from edgefuse.profiler.recording.steps import Site, Step, Totals
from edgefuse.profiler.recording.work import COUNTING_ERRORS, Kind, Work
from edgefuse.profiler.timeline.stretches import MAX_KEPT
from edgefuse.runtime.torch_state import as_outside_dispatch, run_parts

_now = time.perf_counter
_MAX_ORIGINS = 200_000


class Event(NamedTuple):
    """One call of an op, for the trace."""

    site: Site
    start: float
    seconds: float
    flops: float
    bytes: float


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.begin(Step())
        self.thread = threading.get_ident()
        self.entry_cost = self.inner_cost = 0.0  # of each op: outside this handler, and inside its timing
        self.examples: dict[Site, Work] = {}
        self.events: list[Event] = []
        self._scopes = ScopeFinder()
        self._nested: list[float] = []  # for each of our kernels under way, the time of those inside it
        self._counting = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def resume(self, step: Step) -> None:
        """Records into `step`, and still knows the forward ops that a backward will belong to."""
        self.step = step
        self._last_op_ended = _now()
        self._imported_modules = len(sys.modules)

    def begin(self, step: Step) -> None:
        self.resume(step)
        # For each forward op: autograd's next sequence number, and the op's scope and number in the step.
        self._sequence_numbers: list[int] = []
        self._origins: list[tuple[Scope, int]] = []
        self._pending: list[tuple[Any, Totals, float]] = []  # collectives in flight: handle, totals and start

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entered = _now()
        kwargs = kwargs or {}
        if types and any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            self._locate()  # a subclass, such as a lazy edge tensor: the ops that it runs come back here
            self.step.overhead += _now() - entered + self.entry_cost
            return NotImplemented
        if self._nested or self._counting:
            out = func(*args, **kwargs)
            if self._nested:
                self._nested[-1] += self.entry_cost + self.inner_cost
                self.step.overhead += self.entry_cost + self.inner_cost
                if self.step.lifetimes is not None and not self._counting:
                    self.step.lifetimes.add(self._locate(), 0, (args, tuple(kwargs.values())), out)
            return out
        op = torch_ops.describe(func)
        if op.composite and all(x.layout is torch.strided and not x.is_nested for x in tensors_in(args)):
            with self:
                return run_parts(func, args, kwargs)
        self.account_for_gap(entered)
        with as_outside_dispatch(func):
            started = _now()
            out = func(*args, **kwargs)
            _await_device(out)
            seconds = _now() - started
        seconds = max(seconds - self.inner_cost, seconds / 4)
        try:
            work = op.count(args, kwargs, out)
        except COUNTING_ERRORS:
            work = Work(Kind.UNCOUNTED)
        totals = self._add(op.name, work, seconds, (args, tuple(kwargs.values())), out, (started, seconds))
        if work.workers:
            self._pending.append((_handle(out), totals, started))
        self._last_op_ended = _now()
        self.step.overhead += self._last_op_ended - entered - seconds + self.entry_cost
        return out

    def observe(
        self, label: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if threading.get_ident() != self.thread or self._counting:
            return function(*args, **kwargs)
        entered = _now()
        if not self._nested:
            self.account_for_gap(entered)
        self._nested.append(0.0)
        started = _now()
        try:
            out = function(*args, **kwargs)
        finally:
            taken = _now() - started
            inside = self._nested.pop()
        self._counting = True
        try:
            name, work = our_ops.describe(label, out, args, kwargs)
            tensors = [each.keep_alive for each in args[1].values()] if label == "sparse" else args
            self._add(name, work, max(taken - inside, taken / 100), tensors, None, (started, taken))
        finally:
            self._counting = False
        self._last_op_ended = _now()
        self._imported_modules = len(sys.modules)
        self.step.overhead += self._last_op_ended - entered - taken
        if self._nested:
            self._nested[-1] += self._last_op_ended - entered
        return out

    def account_for_gap(self, now: float) -> None:
        """Accounts for the gap since the last op, if it held an import or a wait for a collective."""
        gap = max(now - self._last_op_ended - self.entry_cost, 0)
        if self._pending:
            done = [entry for entry in self._pending if entry[0] is None or entry[0].is_completed()]
            self._pending = [entry for entry in self._pending if not any(entry is each for each in done)]
            for _, totals, started in done:
                totals.seconds += gap / len(done)
                totals.in_flight += now - started
        elif len(sys.modules) != self._imported_modules:
            self.step.import_seconds += gap
        self._imported_modules = len(sys.modules)

    def _locate(self) -> Location:
        scope = self._scopes.find(sys._getframe(2))
        node = internals.current_autograd_node()
        if node is None:
            scope = scope or UNKNOWN
            if scope.is_message_passing and scope.caller is None:
                scope.caller = decisions.current()
            count = internals.next_sequence_number()
            if not self._sequence_numbers or self._sequence_numbers[-1] != count:
                if len(self._sequence_numbers) > _MAX_ORIGINS:
                    del self._sequence_numbers[: _MAX_ORIGINS // 2], self._origins[: _MAX_ORIGINS // 2]
                self._sequence_numbers.append(count)
                self._origins.append((scope, len(self.step.lifetimes.ops) if self.step.lifetimes else 0))
            return Location(scope, "optimiser" if scope.is_optimiser else "forward", None)
        at = bisect.bisect_right(self._sequence_numbers, node._sequence_nr())
        forward_scope, origin = self._origins[at] if at < len(self._origins) else (UNKNOWN, -1)
        if scope and scope.kind:
            return Location(scope, "recomputed", origin)
        # A lazy tensor's barrier is numbered as if it came first, where the last step's optimiser may still be.
        return Location(UNKNOWN if forward_scope.is_optimiser else forward_scope, "backward", origin)

    def _add(
        self, name: str, work: Work, seconds: float, inputs: Any, out: Any, span: tuple[float, float]
    ) -> Totals:
        """`span` is the call's start and its duration, which includes the kernels inside it."""
        where = self._locate()
        size_class = int(work.working_set * 1.01).bit_length()
        site = Site(where.scope, where.phase, name, work.dtype, work.device, size_class)
        totals = self.step.totals_by_site.get(site)
        if totals is None:
            if work.gather is None or site not in self.examples:
                self.examples[site] = work
            # One example serves all steps, so that the indices of only one mini-batch are kept.
            totals = self.step.totals_by_site[site] = Totals(self.examples[site])
            if work.gather is not None:
                totals.example.gather = work.gather
                totals.example.shape = work.shape
                totals.example.working_set = work.working_set
        totals.add(work, 1, seconds)
        if work.kind is not Kind.VIEW and len(self.events) < MAX_KEPT:
            self.events.append(Event(site, *span, work.flops, work.read + work.written))
        if self.step.lifetimes is not None:
            self.step.lifetimes.add(where, seconds, inputs, out)
        return totals


def _await_device(out: Any) -> None:
    first = out[0] if type(out) in (tuple, list) and out else out
    if isinstance(first, torch.Tensor) and not (first.is_cpu or first.is_meta):
        torch.get_device_module(first.device).synchronize()


def _handle(out: Any) -> Any:
    """The handle that says when a collective has ended, if the op returned one."""
    last = out[-1] if isinstance(out, tuple) else out
    return torch.distributed.Work.unbox(last) if isinstance(last, torch.ScriptObject) else None
