"""The wrappers that tell a `Timeline` when a loader, backward, an optimiser or an evaluation begins and ends.

None is on a module's call, where it would turn off fast paths. They are in place only while a profile runs.
"""

import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer
from torch.utils.data import DataLoader, get_worker_info

from edgefuse.core import call_sites, internals
from edgefuse.core.overrides import override, wrap
from edgefuse.profiler.timeline import loaders
from edgefuse.profiler.timeline.activities import is_framework, line_of
from edgefuse.profiler.timeline.loaders import LoaderRecord
from edgefuse.profiler.timeline.stretches import Section, Timeline
from edgefuse.runtime.torch_state import active_transform

Stock = Callable[..., Any]
_WRAPPERS = (__name__, "edgefuse.core.overrides", "torch._dynamo.eval_frame")


@dataclass
class _Epoch:
    loader: LoaderRecord
    is_first_batch: bool = True
    # The wall clock and the CPU clocks of the process and the thread, when the latest batch was handed over.
    clocks: tuple[float, float, float] | None = None


class Boundaries:
    def __init__(self, timeline: Timeline, after_optimiser: Callable[[Any], None]) -> None:
        self._timeline = timeline
        self._after_optimiser = after_optimiser
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._starting: LoaderRecord | None = None  # whose workers are being forked
        self._blocks: list[object] = []  # the program's open blocks without gradients
        self._is_setting_mode = False

    def install(self, undo: ExitStack) -> None:
        wrappers: list[tuple[Any, str, Stock]] = [
            (torch.autograd, "_engine_run_backward", self._backward),
            (torch.optim.Optimizer, "zero_grad", self._zero_gradients),
            (DataLoader, "__iter__", self._start_epoch),
            (internals.LoaderIterator, "__next__", self._next_batch),
        ]
        for kind in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            wrappers += [(kind, "__enter__", self._enter_block), (kind, "__exit__", self._leave_block)]
        for owner, name, ours in wrappers:
            wrap(undo, owner, name, ours)
            # Between two graphs of a compiled function, the compiler would otherwise trace the wrapper.
            override(undo, owner, name, torch.compiler.disable(getattr(owner, name)))
        wrap(undo, torch.nn.Module, "train", self._set_mode)  # a compiled function may call it
        fetchers = internals.DatasetKind
        override(undo, fetchers, "create_fetcher", staticmethod(self._in_worker(fetchers.create_fetcher)))
        undo.callback(optimizer.register_optimizer_step_pre_hook(self._enter_optimiser).remove)
        undo.callback(optimizer.register_optimizer_step_post_hook(self._leave_optimiser).remove)

    def _within(self, section: Section, trains: bool, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._timeline.enter(section, trains=trains)
        try:
            return stock(*args, **kwargs)
        finally:
            self._timeline.leave(section)

    def _backward(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        is_nested = internals.current_autograd_node() is not None
        if is_nested or not self._timeline.is_watching() or active_transform():
            return stock(*args, **kwargs)
        # `autograd.grad` accumulates nothing. An evaluation may call it, as for forces.
        return self._within(Section.BACKWARD, bool(kwargs.get("accumulate_grad")), stock, *args, **kwargs)

    def _zero_gradients(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if not self._timeline.is_watching():
            return stock(*args, **kwargs)
        return self._within(Section.OPTIMISER, False, stock, *args, **kwargs)

    def _enter_optimiser(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._timeline.is_watching():
            self._timeline.enter(Section.OPTIMISER, trains=True)

    def _leave_optimiser(self, optimiser: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._timeline.is_watching():
            self._timeline.leave(Section.OPTIMISER)
            self._after_optimiser(optimiser)

    def _set_mode(self, stock: Stock, module: Any, /, mode: bool = True) -> Any:
        if torch.compiler.is_compiling() or self._is_setting_mode or not self._timeline.is_watching():
            return stock(module, mode)
        self._is_setting_mode = True  # it calls itself for each child
        try:
            result = stock(module, mode)
        finally:
            self._is_setting_mode = False
        caller = _caller(skip="torch.nn.modules.module")
        is_outermost = self._timeline.is_in_script and not call_sites.running_modules()
        if is_outermost and _is_programs(caller.f_globals.get("__name__")):
            self._timeline.set_eval_mode(None if mode else line_of(caller))
        return result

    def _enter_block(self, stock: Stock, block: Any, /) -> Any:
        timeline = self._timeline
        if getattr(block, "mode", None) is isinstance(block, torch.set_grad_enabled):
            return stock(block)  # it turns gradients on
        if not (timeline.is_in_script and timeline.is_watching()):
            return stock(block)
        line = _line_of_block(_caller())
        if line is None or call_sites.running_modules():
            return stock(block)
        # Inference mode puts back torch's dispatch keys as it found them, and our mode is one of those.
        timeline.listener.suspend()
        result = stock(block)
        self._blocks.append(block)
        if len(self._blocks) == 1:
            timeline.set_no_gradients(line)
        else:
            timeline.cut()
        return result

    def _leave_block(self, stock: Stock, block: Any, /, *exception: object) -> Any:
        if block not in self._blocks or not self._timeline.is_watching():
            return stock(block, *exception)
        self._timeline.listener.suspend()
        result = stock(block, *exception)
        self._blocks.remove(block)
        if self._blocks:
            self._timeline.cut()
        else:
            self._timeline.set_no_gradients(None)
        return result

    def _record_of(self, key: object, name: str, workers: int, loader: Any = None) -> LoaderRecord:
        records = self._timeline.loaders
        if key not in records:
            namesakes = sum(each.name.partition("#")[0] == name for each in records.values())
            records[key] = LoaderRecord(f"{name}#{namesakes + 1}" if namesakes else name, workers, loader)
        return records[key]

    def _start_epoch(self, stock: Stock, loader: Any, /) -> Any:
        if not (self._timeline.is_watching() and self._timeline.is_in_script):
            return stock(loader)
        record = self._record_of(
            loaders.identity_of(loader, self._timeline.loaders),
            type(loader).__name__,
            loader.num_workers,
            loader,
        )
        self._timeline.enter(Section.STARTING_LOADER, record)
        if record.workers:
            self._timeline.listener.suspend()  # or the workers would inherit the recorder
        self._starting = record
        started = time.perf_counter()
        try:
            iterator = stock(loader)
        finally:
            self._starting = None
            record.starting_seconds += time.perf_counter() - started
            self._timeline.leave(Section.STARTING_LOADER)
        inner = getattr(iterator, "iterator", iterator)  # PyG's loaders may wrap torch's
        if isinstance(inner, internals.LoaderIterator):
            self._epochs[inner] = _Epoch(record)
        return iterator

    def _next_batch(self, stock: Stock, iterator: Any, /) -> Any:
        if not (self._timeline.is_watching() and self._timeline.is_in_script):
            return stock(iterator)
        if (epoch := self._epochs.get(iterator)) is None:  # it began before the profile
            workers = iterator._num_workers
            epoch = self._epochs[iterator] = _Epoch(self._record_of(workers, "DataLoader", workers))
        record = epoch.loader
        self._timeline.enter(Section.LOADING, record)
        stretch = self._timeline.stretch
        clocks = _clocks()
        if epoch.clocks is not None:
            record.body_seconds += clocks[0] - epoch.clocks[0]
            record.body_cpu_seconds += clocks[1] - epoch.clocks[1]
            record.body_thread_seconds += clocks[2] - epoch.clocks[2]
        try:
            batch = stock(iterator)
        except StopIteration:
            stretch.context = stretch.context._replace(section=Section.STARTING_LOADER)
            record.starting_seconds += time.perf_counter() - clocks[0]
            raise
        finally:
            self._timeline.leave(Section.LOADING)
        epoch.clocks = _clocks()
        record.batches += 1
        record.cpu_seconds += max(epoch.clocks[1] - clocks[1] - stretch.overhead, 0)
        if epoch.is_first_batch:
            epoch.is_first_batch = False
            record.epochs += 1
            record.first_batch_seconds += stretch.recurring_seconds
            record.note_first_batch(batch)
        else:
            record.later_batch_seconds += stretch.recurring_seconds
        return batch

    def _in_worker(self, create_fetcher: Stock) -> Stock:
        def create(*args: Any, **kwargs: Any) -> Any:
            fetcher = create_fetcher(*args, **kwargs)
            if self._starting is not None and (worker := get_worker_info()) is not None:
                fetcher.fetch = self._starting.timed_in_worker(fetcher.fetch, worker.id)
            return fetcher

        return create


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.process_time(), time.thread_time()


def _caller(skip: str = "") -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__") in (*_WRAPPERS, skip):
        frame = frame.f_back
    return frame


def _is_programs(module: object) -> bool:
    """PyG counts as the program here, since its models evaluate in methods such as `test`."""
    return not is_framework(str(module)) or str(module).startswith("torch_geometric.")


def _line_of_block(caller: FrameType) -> str | None:
    """None if torch or edgefuse opened it for itself."""
    if (home := caller.f_globals.get("__name__")) != "torch.utils._contextlib":
        return line_of(caller) if _is_programs(home) else None
    function = caller.f_locals.get("func")  # which the block decorates
    is_programs = _is_programs(getattr(function, "__module__", "torch"))
    return getattr(function, "__qualname__", "a function") if is_programs else None
