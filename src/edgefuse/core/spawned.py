"""Runs a function in the processes that `multiprocessing` spawns, before they import the main script again."""

from contextlib import ExitStack
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from edgefuse.core.overrides import wrap

# The child does not have its parent's `sys.path` yet, and replaces its own straight afterwards.
_SOURCE = "import pkgutil, sys; sys.path.append({folder!r}); pkgutil.resolve_name({function!r})()"


class _CallWhenUnpickled:
    def __init__(self, function: str) -> None:
        self._source = _SOURCE.format(folder=str(Path(__file__).parents[2]), function=function)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, {})


def run_at_start(undo: ExitStack, function: str) -> None:
    """`function` is a name such as "package.module:start". It travels with what the parent tells a child first."""
    extra = {function: _CallWhenUnpickled(function)}
    wrap(undo, spawn, "get_preparation_data", lambda stock, name: stock(name) | extra)
