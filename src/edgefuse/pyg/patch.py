"""`patch()` and `unpatch()`. PyG itself is imported only when the first patch is made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, ParamSpec, TypeVar, overload

from edgefuse.core import internals, process
from edgefuse.core.errors import CompileError, warn_once
from edgefuse.graph.cache import graphs
from edgefuse.jit.target import host
from edgefuse.pyg import checkpoints

P = ParamSpec("P")
R = TypeVar("R")

_open: list[Patch] = []  # PyG is patched while any is open, with the options of the last
_installed: ExitStack | None = None


class Patch:
    """One call of `patch()`. It lasts until its block or function ends, or until `unpatch()`."""

    def __init__(self, static_graphs: bool) -> None:
        self._static_graphs = static_graphs
        self.__enter__()

    def __enter__(self) -> None:
        with process.lock:
            if self not in _open:
                reopen = functools.partial(Patch, self._static_graphs)
                self._for_checkpoints = checkpoints.OpenPatch(reopen, checkpoints.current())
                _open.append(self)
            _apply()

    def __exit__(self, *exception: object) -> None:
        with process.lock:
            if self in _open:
                _open.remove(self)
            _apply()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self.__exit__()  # decorating a function must not patch the rest of the program
        runs_later = (inspect.isclass, inspect.isgeneratorfunction, inspect.iscoroutinefunction)
        if not callable(function) or any(test(function) for test in runs_later):
            raise TypeError(
                f"patch decorates a plain function, not {function!r}; use `with edgefuse.patch():` inside it"
            )

        @functools.wraps(function)
        def patched(*args: P.args, **kwargs: P.kwargs) -> R:
            with Patch(self._static_graphs):
                return function(*args, **kwargs)

        return patched

    def __repr__(self) -> str:
        return f"<edgefuse patch, {'in effect' if self in _open else 'ended'}>"


def _apply() -> None:
    global _installed
    checkpoints.open_patches = [each._for_checkpoints for each in _open]
    if not _open:
        if _installed is not None:
            _installed.close()
        _installed = None
        return
    import torch_geometric

    if internals.PATCH.obstacle:
        return
    try:
        from edgefuse.pyg import installation

        drift = installation.drift()
        drift = drift and f"torch_geometric {torch_geometric.__version__} has changed: {drift}"
    except (ImportError, AttributeError) as error:
        drift = str(error)  # which names the module that lacks something
    if drift:
        warn_once("drift", f"PyG runs unpatched, as {drift}")
        return
    with suppress(CompileError):  # the first kernel warns of it
        host()  # loads LLVM with the other imports, and not in the middle of the first step
    installation.set_options(_open[-1]._static_graphs)
    _installed = _installed or installation.install()


@overload
def patch(*, static_graphs: bool = False) -> Patch: ...
@overload
def patch(function: Callable[P, R], /, *, static_graphs: bool = False) -> Callable[P, R]: ...
def patch(function: Any = None, /, *, static_graphs: bool = False) -> Any:
    """Run PyG's layers on edgefuse's kernels, in every thread, for models built before or after.

    `with patch():` and `@patch()` do so for one block or function. Whatever has no fast path runs the
    stock code, and `report()` says why.

    A graph is recognised by its content at every call. `static_graphs=True` skips that check for tensors
    seen before, on your promise that you do not change them in place.
    """
    handle = Patch(bool(static_graphs))
    return handle if function is None else handle(function)


def unpatch() -> None:
    """Restore PyG, however often it was patched, and free the graphs that were remembered."""
    with process.lock:
        _open.clear()
        _apply()
    graphs.clear()
