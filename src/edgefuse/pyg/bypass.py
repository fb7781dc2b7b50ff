"""Whether a kernel may take the place of a whole function of torch or PyG, as in negative sampling and Adam's step."""

from edgefuse.core import internals, settings, watch
from edgefuse.runtime import cpu
from edgefuse.runtime.torch_state import active_transform


def obstacle() -> str:
    """Why the function's own ops must run, or "". Of all that may watch them, only our profiler sees a kernel."""
    if watcher := active_transform():
        return watcher
    if watch.recorder.get() is not None:
        return "a plan is being recorded"
    for mode in (*internals.function_modes(), *internals.dispatch_modes()):
        if not type(mode).__module__.startswith("edgefuse.profiler."):
            return f"{type(mode).__name__} may replace any of torch's functions"
    return "EDGEFUSE_BACKEND is reference" if settings.backend() == "reference" else cpu.obstacle()
