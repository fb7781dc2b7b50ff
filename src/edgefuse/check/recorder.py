"""Watches a script's models, backward passes and optimisers, and ends the process once it has seen enough steps.

It reads no tensor of a training step before that step's backward pass, since that would change what the patch fuses.
"""

import functools
import os
import threading
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from edgefuse.check import readings
from edgefuse.check.meter import Meter
from edgefuse.check.parameters import Parameters
from edgefuse.check.readings import Ledger
from edgefuse.check.records import Job, Kind, Observation, Run, Side
from edgefuse.check.tracer import Tracer, at_users_line, outermost_module
from edgefuse.core import watch
from edgefuse.core.trees import tensors_in
from edgefuse.runtime.torch_state import active_transform

_MAX_SECONDS = 60  # after which stock stops at the end of a step, or of a call if there has been no step
_MIN_STEPS = 3
_MAX_OUTPUTS_IN_A_STEP = 16
_MAX_OUTPUTS_BEFORE_TRAINING = 64
_UPDATE_FLOOR_SHARE = 0.01  # of the parameter, whose own rounding a smaller update would show

Stock = Callable[..., Any]


class Recorder:
    def __init__(self, job: Job, run: Run, finish: Callable[[], NoReturn]) -> None:
        """`finish` must call `close`."""
        self._job = job
        self._run = run
        self._finish = finish
        self._owner = (os.getpid(), threading.get_ident())
        self._ledger = Ledger(job, run)
        self._parameters = Parameters(self._ledger)
        self._meter = Meter(run)
        self._tracer = Tracer(job, self._ledger, self._parameters.module_names)
        self._running: list[Any] = []  # modules, outermost first
        self._calls = Counter[str]()
        self._outputs = Counter[int]()  # by step
        self._is_in_backward = False
        self._has_run_backward = False
        self._before_update: dict[str, readings.Reading] = {}

    def install(self) -> None:
        self.watch_calls(torch.nn.Module)
        torch.autograd.backward = _wrapper(torch.autograd.backward, self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._begin_update))
        register_optimizer_step_post_hook(torch.compiler.disable(self._end_update))
        self._tracer.begin_step(1)

    def watch_calls(self, kind: type) -> None:
        """Hooks would turn fast paths off. So would a wrapper, unless it has the globals of torch's own module."""
        wrapper = _wrapper(vars(kind)["__call__"], self._call)
        home = vars(torch.nn.modules.module)
        disguised = types.FunctionType(wrapper.__code__, home, closure=wrapper.__closure__)
        kind.__call__ = functools.update_wrapper(disguised, wrapper)  # type: ignore[method-assign]

    def close(self) -> None:
        self._meter.finish()
        self._tracer.end_step()

    def add_variables(self, variables: dict[str, Any]) -> None:
        """For a script that has ended with no model and no backward pass."""
        for name, value in list(variables.items()):
            for tensor in filter(_is_comparable, tensors_in(value)):
                self._add(Observation(Kind.VALUE, f"the variable {name}", 1), readings.sketch(tensor))

    @property
    def _step(self) -> int:
        return self._run.steps + 1

    def _is_watching(self) -> bool:
        is_recorded = watch.recorder.get() is not None or active_transform()
        return self._owner == (os.getpid(), threading.get_ident()) and not (
            self._is_in_backward or is_recorded
        )

    def _add(self, observation: Observation, reading: readings.Reading) -> None:
        self._ledger.add(self._ledger.numbered(observation), reading)

    def _call(self, stock: Stock, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_repeated = self._running and self._running[-1] is module  # the patch has handed it on to torch
        if is_repeated or (self._running and not self._tracer.is_on) or not self._is_watching():
            return stock(module, *args, **kwargs)
        if any(isinstance(each, torch.fx.Proxy) for each in (*args, *kwargs.values())):
            return stock(module, *args, **kwargs)
        is_model = not self._running
        if is_model:
            self._begin_model(module)
        started = self._meter.seconds()
        self._running.append(module)
        try:
            with self._tracer.inside(module):
                out = stock(module, *args, **kwargs)
        finally:
            self._running.pop()
        self._tracer.note_layer(module, out)
        if is_model:
            self._end_model(module, out, started)
        return out

    def _begin_model(self, model: Any) -> None:
        self._meter.start()
        is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        self._run.has_low_precision |= is_autocast or torch.get_float32_matmul_precision() == "medium"
        if model not in self._parameters.module_names:
            with self._meter.paused():
                self._parameters.add_model(outermost_module(model))
                self._parameters.add_model(model)
                self._run.has_low_precision |= self._parameters.has_low_precision
        self._nudge()

    def _nudge(self) -> None:
        if self._job.side == Side.NUDGED and self._ledger.stock:
            self._parameters.nudge(self._ledger.stock.has_low_precision)

    def _end_model(self, model: Any, out: Any, started: float) -> None:
        name = self._parameters.module_names[model]
        self._run.calls += 1
        self._calls[name] += 1
        tensors = list(filter(_is_comparable, tensors_in(out))) if self._reads_output() else []
        arrays = list(map(readings.array_of, tensors))  # on the clock, since that computes a lazy tensor
        self._meter.add_call(self._meter.seconds() - started, is_first=self._calls[name] == 1)
        for at, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
            with self._meter.paused():
                mode = "" if torch.is_grad_enabled() else " in evaluation"
                which = f"output {at}" if len(tensors) > 1 else "the output"
                observation = Observation(Kind.OUTPUT, f"{which} of {name}{mode}", self._step, layer=name)
                self._add(at_users_line(observation), readings.sketch(tensor, array))
        if not self._run.steps and self._has_seen_enough_calls():
            self._stop()

    def _reads_output(self) -> bool:
        """Evaluation is read in few steps, since a layer whose rows are all read then computes them all."""
        stock = self._ledger.stock
        if torch.is_grad_enabled() and (stock or self._run).steps:
            return False
        if self._step not in (1, 2, self._job.steps):
            return False
        self._outputs[self._step] += not torch.is_grad_enabled()
        if not (stock or self._run).steps:
            return self._run.calls <= _MAX_OUTPUTS_BEFORE_TRAINING
        return self._outputs[self._step] <= _MAX_OUTPUTS_IN_A_STEP

    def _has_seen_enough_calls(self) -> bool:
        if stock := self._ledger.stock:
            return stock.was_stopped and not stock.steps and self._run.calls >= stock.calls
        is_evaluating = not torch.is_grad_enabled() or self._run.calls > _MAX_OUTPUTS_BEFORE_TRAINING
        return is_evaluating and self._run.calls >= _MIN_STEPS and self._meter.seconds() > _MAX_SECONDS

    def _backward(self, stock: Stock, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_watching():
            return stock(tensors, *args, **kwargs)
        self._meter.start()
        self._is_in_backward = True
        try:
            with self._tracer.inside(None):
                stock(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        self._has_run_backward = True
        self._before_update = {}  # an update that calls a closure also depends on the loss's last digits
        losses = tensors_in(tensors)
        self._meter.end_step()
        with self._meter.paused():
            for loss in losses:
                self._add(
                    at_users_line(Observation(Kind.LOSS, "the loss", self._step)), readings.sketch(loss)
                )
            self._end_step(self._parameters.behind(losses))
        return None

    def _end_step(self, parameters: dict[str, Tensor]) -> None:
        self._tracer.end_step()
        self._parameters.compare_gradients(parameters, self._step)
        self._run.steps += 1
        stock = self._ledger.stock
        if stock:
            is_enough = stock.was_stopped and self._run.steps >= stock.steps
        else:
            is_enough = self._run.steps >= _MIN_STEPS and self._meter.seconds() > _MAX_SECONDS
        if is_enough or self._run.steps >= (self._job.traced_step or self._job.steps):
            self._stop()
        self._nudge()
        self._tracer.begin_step(self._step)

    def _begin_update(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if not self._is_watching():
            return
        parameters = self._parameters.of_optimiser(optimiser)
        # Such a script takes them from `torch.autograd.grad`, so its steps end here.
        has_own_gradients = not self._has_run_backward and any(
            each.grad is not None for each in parameters.values()
        )
        if has_own_gradients:
            self._meter.end_step()
        with self._meter.paused():
            if has_own_gradients:
                self._end_step(parameters)
            else:
                self._parameters.compare_gradients(parameters, self._step, only_changed=True)
            self._before_update = {name: readings.sketch(each) for name, each in parameters.items()}

    def _end_update(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if not (self._is_watching() and self._before_update):
            return
        with self._meter.paused():
            for name, parameter in self._parameters.of_optimiser(optimiser).items():
                if before := self._before_update.get(name):
                    after = readings.sketch(parameter)
                    observation = Observation(Kind.UPDATE, name, self._step, layer=type(optimiser).__name__)
                    self._ledger.add(
                        self._ledger.numbered(at_users_line(observation)),
                        after._replace(values=after.values - before.values),
                        floor=_UPDATE_FLOOR_SHARE * readings.root_mean_square([before.values]),
                    )
            self._before_update = {}

    def _stop(self) -> NoReturn:
        self._run.was_stopped = True
        self._finish()


def _is_comparable(tensor: Tensor) -> bool:
    """Indices are left out, since rounding may reorder those of values that tie."""
    return (tensor.is_floating_point() or tensor.is_complex()) and readings.can_read(tensor)


def _wrapper(stock: Stock, ours: Stock) -> Stock:
    """It reads no global name, so that it can be given other globals."""
    is_compiling = torch.compiler.is_compiling

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if is_compiling() else ours(stock, *args, **kwargs)

    return wrapper
