"""Whether the CPU's kernels would beat stock on this machine. The patch asks before it takes over a layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.core import settings
from edgefuse.core.errors import CompileError, warn_once
from edgefuse.jit.compiler import compiled
from edgefuse.jit.target import host

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder


def _trial(k: Builder) -> None:
    """A kernel that shows, before any layer depends on it, that LLVM loads and may make code executable."""
    k.array("out", "int64")[0] = k.integer("value")


def compile_error() -> CompileError | None:
    """Why no kernel at all compiles here, if that is so."""
    try:
        compiled(_trial)
    except CompileError as error:
        return error
    return None


def obstacle() -> str:
    """Why stock is the better choice, or "". A back end that was asked for by name always runs."""
    if settings.backend() != "auto":
        return ""
    if error := compile_error():
        warn_of(error)
        return f"compiling failed: {error}"
    if host().has_fma:
        return ""
    reason = f"this CPU ({host().cpu}) has no FMA instructions, without which our kernels are slow"
    warn_once("fma", f"layers run stock, as {reason}")
    return reason


def warn_of(error: CompileError) -> None:
    warn_once("compile", f"cannot compile a kernel, so layers run stock and our ops in plain torch: {error}")
