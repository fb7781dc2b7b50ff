"""Whether Triton's kernels may run, and what runs when they may not."""

from collections.abc import Mapping

import torch
from torch import Tensor

from edgefuse.backends.triton import self_test
from edgefuse.core import decisions, settings
from edgefuse.core.errors import CompileError, warn_once
from edgefuse.graph.topology import Topology
from edgefuse.ir.program import Task
from edgefuse.jit import triton_compiler
from edgefuse.tuning import tuner


def refusal(device: torch.device) -> str | None:
    """Why the current caller must do without them. Forced, the back end raises instead."""
    caller = decisions.current()
    reason = (
        triton_compiler.obstacle(device)
        or self_test.distrusted.get(device)
        or (caller and caller.compile_failure)
    )
    if reason and settings.backend() == "triton":
        raise CompileError(f"EDGEFUSE_BACKEND is triton, but {reason}")
    return reason or None


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor | str:
    """The result, or the reason why there is none. A layer whose kernel failed runs stock from its next call on."""
    if reason := refusal(device):
        return reason
    try:
        return tuner.run_on_gpu(task, topology, tensors, device)
    except CompileError as error:
        if settings.backend() == "triton":
            raise
        warn_once("triton", f"{error}, so torch's own ops run instead")
        if caller := decisions.current():
            caller.compile_failure = str(error)
        return str(error)
