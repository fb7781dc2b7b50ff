"""Runs a user's script as `python` would, for `run` and `profile`, and chooses the variables that torch starts with."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Annotated

import typer

from edgefuse.core import compat, limits
from edgefuse.core.imports import after_import
from edgefuse.pyg.stand_ins import workers

_HUGE_PAGE_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file to run.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")
]


@dataclass
class ScriptRun(BaseException):
    """A command raises this to leave typer, and `main` then starts the script."""

    script: str
    arguments: list[str] | None
    before: Callable[[], None]
    after: Callable[[], None] = lambda: None  # called however the script ends

    def __post_init__(self) -> None:
        check_readable(self.script)

    def start(self) -> None:
        self.before()
        sys.argv = [self.script, *(self.arguments or ())]
        sys.excepthook = _hide_our_frames
        try:
            _execute(self.script)
        finally:
            self.after()


def check_readable(script: str) -> None:
    if not os.access(script, os.R_OK):
        raise typer.BadParameter(f"cannot open {script!r}", param_hint="SCRIPT")


def patch_as_run_does(static_graphs: bool, then: Callable[[], None] = lambda: None) -> None:
    def patch() -> None:
        from edgefuse.pyg.patch import patch

        patch(static_graphs=static_graphs)
        then()

    for name, value in (huge_page_setting() | thread_setting()).items():  # torch reads them as it starts
        os.environ.setdefault(name, value)
    workers.offer_stand_ins(ExitStack())
    after_import(("torch_geometric", "torch_sparse"), patch)


def huge_page_setting() -> dict[str, str]:
    """Puts torch's large tensors on huge pages. Where the system has none, torch would warn at its first request."""
    try:
        is_granted = "[never]" not in _HUGE_PAGE_MODE.read_text()
    except OSError:
        return {}
    return {"THP_MEM_ALLOC_ENABLE": "1"} if is_granted and compat.huge_pages_skip_small_tensors() else {}


def thread_setting() -> dict[str, str]:
    """Torch starts a thread for each of the host's cores. Past a container's quota they would only be throttled."""
    return {"OMP_NUM_THREADS": str(limits.physical_cores())} if limits.cpu_quota() else {}


def worker_environment(count: int, threads: int | None = None) -> dict[str, str]:
    """The variables of local workers, which share the cores unless `threads` or the user says otherwise."""
    defaults = huge_page_setting() | {"OMP_NUM_THREADS": str(max(1, limits.logical_cores() // count))}
    overrides = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return {**defaults, **os.environ, **overrides, "GLOO_SOCKET_IFNAME": ""}


def _execute(script: str) -> None:
    path = os.path.abspath(script)
    if not sys.flags.safe_path:
        del sys.path[0]  # where the `edgefuse` command lives
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
        runpy.run_path(path, run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # runpy would drop the module when the script ends, before its threads and exit handlers do.
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(
        __file__=path, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _hide_our_frames(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    entry = trace
    while entry and entry.tb_frame.f_code is not _execute.__code__:
        entry = entry.tb_next
    trace = entry.tb_next if entry else trace
    sys.__excepthook__(kind, error.with_traceback(trace), trace)
