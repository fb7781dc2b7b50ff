"""The one lock that guards edgefuse's shared state, and whether this process is a forked child or uses a GPU."""

import os
import sys
import threading

# Held to compile, to build a layout and to change a cache; never while a sparse product runs.
lock = threading.RLock()
_forked = False


def is_forked() -> bool:
    """Whether this process is a forked child, in which the parent's thread pools are dead."""
    return _forked


def _enter_child() -> None:
    global _forked
    _forked = True
    lock.release()


if hasattr(os, "register_at_fork"):
    # Holding the lock across the fork means that the child never inherits half a compile.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_enter_child)


def uses_gpu() -> bool:
    """Whether the program has begun to. This imports nothing."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
