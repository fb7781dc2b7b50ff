"""When values may be deferred to stages, and when lazy tensors may be handed to any code of the program."""

import ctypes
import importlib.machinery
import sys
from types import ModuleType

import torch
from torch import Tensor

from edgefuse.core import internals, settings, watch
from edgefuse.ir.break_even import (
    EDGES_A_ROW_OF_RESULT,
    STAGE,
    STAGE_AFTER_GATHER,
    STAGE_AFTER_LAYER,
    STAGE_FROM_TABLE,
)
from edgefuse.runtime import cpu, stages
from edgefuse.runtime.torch_state import active_transform, saved_tensor_hooks

_DTYPES = (torch.float32, torch.bfloat16)

is_patched = False  # set by `pyg/gathers.py`


def is_large(rows: int, width: int, is_gathered: bool = False) -> bool:
    limit = STAGE_AFTER_GATHER if is_gathered else STAGE
    return rows >= stages.MIN_ROWS and limit.steps(rows, width) >= limit.min_steps


def is_large_from_table(rows: int, width: int) -> bool:
    """For a gather of so many rows from a real tensor."""
    return STAGE_FROM_TABLE.steps(rows, width) >= STAGE_FROM_TABLE.min_steps


def is_large_after_layer(rows: int, width: int, edges: int = 0) -> bool:
    """For a layer's result, or its aggregate, which takes a walk over so many edges."""
    steps = STAGE_AFTER_LAYER.steps(rows + edges // EDGES_A_ROW_OF_RESULT, width)
    return steps >= STAGE_AFTER_LAYER.min_steps


def can_stage(x: Tensor) -> bool:
    """Whether values that follow from `x` may wait for a stage. A checkpoint must save the same tensors twice."""
    if not x.is_cpu or x.dtype not in _DTYPES or internals.STAGES.obstacle:
        return False
    if watch.recorder.get() or watch.sharded_jobs or settings.backend() == "triton":
        return False
    return saved_tensor_hooks() is None and not (
        active_transform() or autograd_reads_memory() or cpu.obstacle()
    )


def autograd_reads_memory() -> bool:
    return torch.is_anomaly_enabled() or torch.autograd.graph._allow_mutation_on_saved_tensors_enabled


def can_hand_out(x: Tensor) -> bool:
    """Whether a lazy tensor that follows from `x` may go to code other than a layer's messages."""
    return is_patched and can_stage(x) and internals.current_autograd_node() is None and not obstacle()


def uses_compiler() -> bool:
    """Whether the program has called `torch.compile`, or torch no longer tells."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    return bool(internals.STAGES.obstacle or (compiler and any(compiler.cached_backends.values())))


def obstacle() -> str:
    """What in this process could not take a lazy tensor, or ""."""
    if uses_compiler():
        return "the program uses torch.compile, which cannot trace a lazy tensor"
    if _is_foreign(internals.function_modes()) or _is_foreign(internals.dispatch_modes()):
        return "a mode is watching torch's ops"
    if name := _extensions.first():
        return f"the extension {name} could read a tensor's memory without asking torch"
    return ""


def _is_foreign(modes: list[object]) -> bool:
    return any(
        not (isinstance(mode, internals.DeviceContext) or type(mode).__module__.startswith("edgefuse."))
        for mode in modes
    )


class _Extensions:
    """Finds compiled modules that take tensors from Python themselves. Ops under `torch.ops` are no such case."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._modules = 0
        self._found = ""

    def first(self) -> str:
        if len(sys.modules) != self._modules and not self._found:
            modules = dict(sys.modules)
            new = sorted(modules.keys() - self._seen)
            self._found = next((name for name in new if _takes_tensors(name, modules[name])), "")
            self._seen.update(new)
            self._modules = len(modules)
        return self._found


def _takes_tensors(name: str, module: object) -> bool:
    """The search for a symbol goes on into the libraries that a module links, and torch's bindings define this one."""
    if name.partition(".")[0] in ("torch", "functorch") or type(module) is not ModuleType:
        return False
    path = vars(module).get("__file__")
    if not (isinstance(path, str) and path.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))):
        return False
    try:
        return hasattr(ctypes.CDLL(path), "THPVariableClass")
    except OSError:
        return False


_extensions = _Extensions()
