"""Names the module and line that a call came from, for reports and error messages.

This reads stack frames so that other modules need not. The only variable that it hands out is a running module.
The architecture's "Where the caller matters" lists the few places where a call site decides more than a name.
"""

import dis
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from edgefuse.core.garbage import collector_paused

# The functions that call a torch module, torch's and a patched layer's: their home, and the local that holds it.
MODULE_CALLERS = {
    "_call_impl": ("torch.nn.modules.module", "self"),
    "_call_layer": ("edgefuse.pyg.layer_calls", "layer"),
    "_our_product": ("edgefuse.pyg.dense_modules", "module"),
    "_replayed": ("edgefuse.pyg.dense_modules", "module"),
    "_call_linear": ("edgefuse.pyg.typed.linears", "module"),
    "_call_hetero_conv": ("edgefuse.pyg.typed.hetero_conv", "module"),
    "_call_rewritten": ("edgefuse.pyg.typed.to_hetero", "module"),
    "_call_together": ("edgefuse.pyg.typed.sums", "layer"),
}


class CallSite(NamedTuple):
    module: str
    code: CodeType
    line: int
    offset: int  # of the running instruction, in the bytecode

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def instruction(self) -> str:
        """The name of the running instruction, such as "LOAD_ATTR"."""
        return dis.opname[self.code.co_code[self.offset]]


def call_site(skip: tuple[str, ...]) -> CallSite | None:
    """The innermost caller outside `skip`: the paths of files, or of folders with a final separator."""
    return next(call_stack(skip), None)


def call_stack(skip: tuple[str, ...] = ()) -> Iterator[CallSite]:
    """Every such caller, innermost first."""
    skip = (*skip, __file__)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(skip):
            yield _site_of(frame)
        frame = frame.f_back


def called_module(frame: FrameType) -> Any:
    """The torch module that this frame is calling, or None."""
    home, local = MODULE_CALLERS.get(frame.f_code.co_name, ("", ""))
    return frame.f_locals[local] if home and frame.f_globals.get("__name__") == home else None


def running_modules() -> list[Any]:
    """The innermost first. A patched layer on its fast path counts too."""
    modules = (called_module(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    return [module for module in modules if module is not None]


def other_threads() -> dict[int, CallSite]:
    """Where each of the program's other threads is now, by its `ident`, even if `threading` did not start it."""
    frames = innermost_frames()
    del frames[threading.get_ident()]
    return {ident: _site_of(frame) for ident, frame in frames.items() if not _is_step_clock(frame)}


def stack_of(ident: int) -> list[CallSite]:
    """The calls that another thread is in, innermost first."""
    frame = innermost_frames().get(ident)
    sites = []
    while frame is not None:
        sites.append(_site_of(frame))
        frame = frame.f_back
    return sites


def innermost_frames() -> dict[int, FrameType]:
    """Python 3.11 holds a lock meanwhile, on which two callers would deadlock if a collection let go of the GIL."""
    with collector_paused():
        return sys._current_frames()


def _is_step_clock(frame: FrameType) -> bool:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "edgefuse.core.step_clock"


def _site_of(frame: FrameType) -> CallSite:
    return CallSite(str(frame.f_globals.get("__name__", "")), frame.f_code, frame.f_lineno, frame.f_lasti)
