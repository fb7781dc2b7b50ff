"""Finds the scope of an op for the recorder: the module, the optimiser or the line of the program that ran it.

It reads the call stack, and only for these names. Module hooks would turn off fast paths, both ours and torch's.
"""

import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from edgefuse.core.call_sites import MODULE_CALLERS, called_module
from edgefuse.core.decisions import Caller

_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "edgefuse")
)


@dataclass(eq=False)
class Scope:
    name: str
    kind: str = ""  # a module's class
    parent: "Scope | None" = None
    path: str = ""  # in the outermost module
    inputs: object = None  # the module's widths, if it declares them
    outputs: object = None
    heads: int = 1
    is_message_passing: bool = False
    is_optimiser: bool = False
    caller: Caller | None = None  # a patched layer's entry in the report

    def ancestry(self) -> list["Scope"]:
        """This scope, then each of those around it."""
        return [self, *(self.parent.ancestry() if self.parent else ())]


UNKNOWN = Scope("autograd")


class ScopeFinder:
    def __init__(self) -> None:
        # A module is keyed by its dict of children, which a rematerialised one shares with its wrapper.
        self._modules: dict[int, tuple[weakref.ref[Any], Scope]] = {}
        self._others: dict[object, Scope] = {}
        self._roots: Counter[str] = Counter()

    def find(self, frame: FrameType | None) -> Scope | None:
        """Returns None in backward, unless a module is being recomputed."""
        line = None
        while frame is not None:
            code = frame.f_code
            if code.co_name in MODULE_CALLERS and (module := called_module(frame)) is not None:
                return self._of_module(module, frame)
            if code.co_name == "_engine_run_backward":
                return None
            if code.co_name == "wrapper" and code.co_filename.endswith("optimizer.py"):
                scope = self._named(type(frame.f_locals["args"][0]).__name__)
                scope.is_optimiser = True
                return scope
            if line is None and not code.co_filename.startswith(_LIBRARIES):
                line = (code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return line and (
            self._others.get(line) or self._named(f"{os.path.basename(line[0])}:{line[1]}", line)
        )

    def _named(self, name: str, key: object = None) -> Scope:
        return self._others.get(key or name) or self._others.setdefault(key or name, Scope(name))

    def _known(self, module: Any) -> Scope | None:
        found = self._modules.get(id(module._modules))
        return found[1] if found and found[0]() is not None else None

    def _of_module(self, module: Any, frame: FrameType) -> Scope:
        if scope := self._known(module):
            return scope
        outer = self.find(frame.f_back)
        if scope := self._known(module):  # as a child of one of the outer ones
            return scope
        if outer is not None and outer.kind:  # made on the fly, or kept outside the model
            return outer
        kind = type(vars(module).get("_rematerialised", module)).__name__
        self._roots[kind] += 1
        count = self._roots[kind]
        suffix = f"#{count}" if count < 10 else "#10+"
        return self._register(module, kind if count == 1 else kind + suffix, None, "")

    def _register(self, module: Any, name: str, parent: Scope | None, path: str) -> Scope:
        inner = vars(module).get("_rematerialised", module)
        state = vars(inner)
        scope = Scope(name, type(inner).__name__, parent, path)
        scope.inputs = state.get("in_channels", state.get("in_features"))
        scope.outputs = state.get("out_channels", state.get("out_features"))
        scope.heads = heads if type(heads := state.get("heads")) is int else 1
        scope.is_message_passing = any(base.__name__ == "MessagePassing" for base in type(inner).__mro__)
        self._modules[id(module._modules)] = weakref.ref(module), scope
        for part, child in module._modules.items():
            if isinstance(child, torch.nn.Module) and not self._known(child):
                self._register(child, f"{name}.{part}", scope, f"{path}.{part}".lstrip("."))
        return scope
