"""Makes `torch.utils.checkpoint` recompute a function as it first ran, patched or not.

Our layers save other tensors for backward than stock's do, and a checkpoint needs the same ones twice. But
`backward()` may come after the patch has ended, or after it has begun.
"""

import inspect
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from torch.nn.parameter import is_lazy

from edgefuse.core import compat, internals
from edgefuse.runtime.torch_state import saved_tensor_hooks

LAZY = "its checkpoint first ran it with lazy parameters"
_HOME = "torch.utils.checkpoint"


@dataclass(frozen=True)
class OpenPatch:
    reopen: Callable[[], AbstractContextManager[Any]]
    begun_in: weakref.ref | None  # the checkpoint whose function opened it, and will again


@dataclass(frozen=True)
class _Running:
    frame: Any  # torch's record of one call of `checkpoint`
    is_recomputing: bool


open_patches: list[OpenPatch] = []  # kept by `patching`
_ran_patched: weakref.WeakSet[Any] = weakref.WeakSet()
# An entry for each checkpoint whose first run came to us.
_pinned: weakref.WeakKeyDictionary[Any, dict[Hashable, str]] = weakref.WeakKeyDictionary()


def _is_a_checkpoints(hooks: compat.SavedTensorHooks) -> bool:
    return getattr(hooks[0], "__module__", None) == _HOME


def _running() -> _Running | None:
    """The innermost checkpoint, found through the saved-tensor hook that it has installed."""
    hooks = saved_tensor_hooks()
    if hooks is None or not _is_a_checkpoints(hooks):
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return _Running(cells["frame"].cell_contents, is_recomputing=False)
    if "target_frame_ref" in cells:
        return _Running(cells["target_frame_ref"].cell_contents(), is_recomputing=True)
    return None


def current() -> weakref.ref | None:
    running = _running()
    return None if running is None else weakref.ref(running.frame)


def refusal() -> str | None:
    """Why the call at hand must run stock. If it need not, it will be recomputed patched."""
    if (hooks := saved_tensor_hooks()) is None:
        return None
    running = _running()
    if hooks is compat.UNIDENTIFIED_HOOKS or (running is None and _is_a_checkpoints(hooks)):
        return "it runs under saved-tensor hooks that this release of torch does not identify"
    if running is None or running.frame in _ran_patched:
        return None
    if any(type(mode).__module__ == _HOME for mode in internals.dispatch_modes()):
        return "a selective checkpoint replays stock's ops one by one"
    frame = running.frame
    outer = [patch for patch in open_patches if patch.begun_in is None or patch.begun_in() is not frame]
    if running.is_recomputing:
        has_patched_itself = frame in _pinned and len(outer) < len(open_patches)
        return None if has_patched_itself else "its checkpoint first ran without the patch"
    _pinned.setdefault(frame, {})
    if outer:
        _ran_patched.add(frame)
        frame.recompute_fn = _under(outer[-1], frame.recompute_fn)
    return None


def pinned(subject: Hashable, answer: str) -> str:
    """`answer`; but within a checkpoint, the one that was first given for `subject`, so that both runs agree."""
    running = _running()
    return answer if running is None else _pinned.setdefault(running.frame, {}).setdefault(subject, answer)


def first_ran_lazy(module: Module) -> bool:
    """Whether this checkpoint gave a lazy module its sizes. That call ran stock, so its recomputation must too."""
    if _running() is None:
        return False
    return bool(pinned((id(module), LAZY), LAZY if any(map(is_lazy, module.parameters())) else ""))


def _under(patch: OpenPatch, recompute: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any) -> Any:
        with patch.reopen():
            return recompute(*args)

    return patched
