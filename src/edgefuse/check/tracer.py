"""Follows one step layer by layer and line by line, once the check has found that the step differs."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from edgefuse.check import readings
from edgefuse.check.readings import Ledger, Reading
from edgefuse.check.records import Job, Kind, Observation
from edgefuse.core import call_sites, user_code
from edgefuse.core.trees import tensors_in
from edgefuse.core.user_code import Line
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.runtime.torch_state import active_transform

_MAX_TENSORS_IN_A_VALUE = 32
_MAX_OCCURRENCES = 64  # of one variable on one line

_Version = tuple[weakref.ref[Tensor], int]


def at_users_line(observation: Observation, line: Line | None = None) -> Observation:
    line = line or user_code.line_in(call_sites.call_stack())
    if line is None:
        return observation
    return replace(observation, file=line.file, line=line.number, source=line.source)


def outermost_module(module: torch.nn.Module) -> torch.nn.Module:
    """The model that holds it, where the script has called a method such as `model.encode` and not the model."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__"
        owner = frame.f_locals.get("self") if is_method else None
        if isinstance(owner, torch.nn.Module) and any(each is module for each in owner.modules()):
            return owner
    return module


def _is_a(value: object, module: str, name: str) -> bool:
    """For a class of PyG's, which the script may not have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _tensors(value: object) -> list[Tensor]:
    if _is_a(value, "torch_geometric.data.data", "BaseData"):
        value = [dict(store) for store in value.stores]  # type: ignore[attr-defined]
    if isinstance(value, list | tuple | dict) and len(value) > _MAX_TENSORS_IN_A_VALUE:
        return []
    with contextlib.suppress(RecursionError):
        found = tensors_in(value)[:_MAX_TENSORS_IN_A_VALUE]
        return [
            each for each in found if not isinstance(each, torch.nn.Parameter) and readings.can_read(each)
        ]
    return []


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tracer:
    def __init__(self, job: Job, ledger: Ledger, module_names: Any) -> None:
        self._job = job
        self._ledger = ledger
        self._module_names = module_names
        self._found: list[tuple[Observation, Reading | Tensor]] = []
        self._hidden = 0  # how many layers or backward passes are running whose insides are not compared
        self.is_on = False

    def begin_step(self, step: int) -> None:
        if step != self._job.traced_step:
            return
        self.is_on = True
        sys.settrace(self._enter)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            frame.f_trace = self._enter(frame, "call", None)

    def end_step(self) -> None:
        if not self.is_on:
            return
        sys.settrace(None)
        self.is_on = False
        for observation, found in self._found:
            self._ledger.add(observation, found if isinstance(found, Reading) else readings.sketch(found))

    @contextlib.contextmanager
    def inside(self, module: torch.nn.Module | None) -> Iterator[None]:
        """A message-passing layer counts as one, since the patch reorders its work. None stands for backward."""
        is_opaque = module is None or _is_a(module, "torch_geometric.nn", "MessagePassing")
        self._hidden += is_opaque
        try:
            yield
        finally:
            self._hidden -= is_opaque

    def note_layer(self, module: torch.nn.Module, out: object) -> None:
        if self.is_on and not self._hidden and (name := self._module_names.get(module)):
            observation = Observation(Kind.VALUE, f"the output of {name}", self._job.traced_step, layer=name)
            self._note(at_users_line(observation), _tensors(out))

    def _note(self, observation: Observation, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            numbered = self._ledger.numbered(replace(observation))
            if numbered.occurrence >= _MAX_OCCURRENCES:
                return
            # A lazy tensor's copy is lazy too, and is read after the step, so that the step is fused as before.
            is_lazy = isinstance(tensor, Lazy)
            self._found.append((numbered, tensor.detach().clone() if is_lazy else readings.sketch(tensor)))
            if self._job.traces_gradients and tensor.requires_grad:
                self._watch_gradient(replace(numbered, kind=Kind.VALUE_GRADIENT), tensor)

    def _watch_gradient(self, observation: Observation, tensor: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._found.append((observation, readings.sketch(gradient)))

        tensor.register_hook(note)

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        """Python's trace function. It returns one for the frame's lines, if those are the user's."""
        file = frame.f_code.co_filename
        if self._hidden or not user_code.is_users(str(frame.f_globals.get("__name__", "")), file):
            return None
        versions: dict[str, list[_Version]] = {}
        _changed(frame, versions)
        running = frame.f_lineno

        def follow(frame: FrameType, event: str, returned: object) -> Any:
            nonlocal running
            if self.is_on and not active_transform():
                changed = _changed(frame, versions)
                values = {f"the variable {name}": tensors for name, tensors in changed.items()}
                if event == "return":
                    values[f"the result of {frame.f_code.co_name}"] = _tensors(returned)
                self._note_line(Line(file, running), values)
            running = frame.f_lineno
            return follow

        return follow

    def _note_line(self, line: Line, values: dict[str, list[Tensor]]) -> None:
        if "empty" in line.source:  # what it makes holds whatever was in memory
            return
        for name, tensors in values.items():
            observation = Observation(
                Kind.VALUE, f"{name} ({line.file}:{line.number})", self._job.traced_step
            )
            self._note(at_users_line(observation, line), tensors)


def _changed(frame: FrameType, versions: dict[str, list[_Version]]) -> dict[str, list[Tensor]]:
    """The frame's variables whose tensors are new, or have been written to, since `versions`, which it updates."""
    changed = {}
    for name, value in list(frame.f_locals.items()):
        tensors = [] if name.startswith("__") else _tensors(value)
        known = versions.get(name, [])
        new = [
            tensor
            for tensor in tensors
            if not any(reference() is tensor and version == _version(tensor) for reference, version in known)
        ]
        versions[name] = [(weakref.ref(tensor), _version(tensor)) for tensor in tensors]
        if new:
            changed[name] = new
    return changed
