"""Names the module, the optimiser or the line that an op belongs to.

It reads the call stack. Module hooks would do as well, but they turn off fast paths, ours and torch's.
"""

import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from edgefuse.core.decisions import Caller

_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "edgefuse")
)
_MODULE_FRAMES = {"_call_impl": "self", "_call_layer": "layer"}  # the second is a patched layer's


@dataclass(eq=False)
class Place:
    name: str
    kind: str = ""  # a module's class
    parent: "Place | None" = None
    path: str = ""  # in the outermost module
    inputs: object = None  # its widths, where it says
    outputs: object = None
    heads: int = 1
    passes_messages: bool = False
    caller: Caller | None = None  # a patched layer's entry in the report

    def lineage(self) -> list["Place"]:
        """Itself first."""
        return [self, *(self.parent.lineage() if self.parent else ())]


UNKNOWN = Place("autograd")


class Places:
    def __init__(self) -> None:
        # A module is known by its table of children, which a rematerialised one shares with its stand-in.
        self._modules: dict[int, tuple[weakref.ref[Any], Place]] = {}
        self._others: dict[object, Place] = {}
        self._roots: Counter[str] = Counter()

    def find(self, frame: FrameType | None) -> Place | None:
        """None in backward, unless a module is being run again."""
        line = None
        while frame is not None:
            code = frame.f_code
            if code.co_name in _MODULE_FRAMES and code.co_filename.startswith(_LIBRARIES):
                return self._of_module(frame)
            if code.co_name == "_engine_run_backward":
                return None
            if code.co_name == "wrapper" and code.co_filename.endswith("optimizer.py"):
                return self._named(type(frame.f_locals["args"][0]).__name__)
            if line is None and not code.co_filename.startswith(_LIBRARIES):
                line = (code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return line and (
            self._others.get(line)
            or self._others.setdefault(line, Place(f"{os.path.basename(line[0])}:{line[1]}"))
        )

    def _named(self, name: str) -> Place:
        return self._others.get(name) or self._others.setdefault(name, Place(name))

    def _known(self, module: Any) -> Place | None:
        found = self._modules.get(id(module._modules))
        return found[1] if found and found[0]() is not None else None

    def _of_module(self, frame: FrameType) -> Place:
        module = frame.f_locals[_MODULE_FRAMES[frame.f_code.co_name]]
        if place := self._known(module):
            return place
        outer = self.find(frame.f_back)
        if place := self._known(module):  # as a child of one of the outer ones
            return place
        if outer is not None and outer.kind:  # made on the fly, or kept outside the model
            return outer
        kind = type(vars(module).get("_rematerialised", module)).__name__
        self._roots[kind] += 1
        count = min(self._roots[kind], 10)
        return self._enter(
            module, kind + ("" if count == 1 else f"#{count}" if count < 10 else "#10+"), None, ""
        )

    def _enter(self, module: Any, name: str, parent: Place | None, path: str) -> Place:
        inner = vars(module).get("_rematerialised", module)
        state = vars(inner)
        place = Place(name, type(inner).__name__, parent, path)
        place.inputs = state.get("in_channels", state.get("in_features"))
        place.outputs = state.get("out_channels", state.get("out_features"))
        place.heads = heads if type(heads := state.get("heads")) is int else 1
        place.passes_messages = any(base.__name__ == "MessagePassing" for base in type(inner).__mro__)
        self._modules[id(module._modules)] = weakref.ref(module), place
        for part, child in module._modules.items():
            if isinstance(child, torch.nn.Module) and not self._known(child):
                self._enter(child, f"{name}.{part}", place, f"{path}.{part}".lstrip("."))
        return place
