"""`edgefuse run`: a script as `python` would run it, patched."""

import atexit
import builtins
import json
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Annotated

import typer

from edgefuse.core.report import report
from edgefuse.pyg.deferred import patch_on_import


@dataclass
class Launch(BaseException):
    """Carries the parsed command out of typer."""

    argv: list[str]
    static_graphs: bool
    json_file: Path | None

    def start(self) -> None:
        atexit.register(_print_report, os.getpid(), self.json_file)  # after the script's threads and handlers
        if _grants_huge_pages():  # torch reads this before its first allocation
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        patch_on_import(self.static_graphs)
        sys.argv = self.argv
        sys.excepthook = _hide_our_frames
        _execute(self.argv[0])


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file to run.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")
    ] = None,
    static_graphs: Annotated[
        bool, typer.Option("--static-graphs", help="Do not check the content of graphs seen before.")
    ] = False,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", dir_okay=False, help="Also write the report as JSON."),
    ] = None,
) -> None:
    """Run a script with PyG patched, then print the report to stderr."""
    if not os.access(script, os.R_OK):
        raise typer.BadParameter(f"cannot open {script!r}", param_hint="SCRIPT")
    if json_file is not None and not os.access(json_file.absolute().parent, os.W_OK):
        raise typer.BadParameter(f"cannot write in {str(json_file.absolute().parent)!r}", param_hint="--json")
    raise Launch([script, *(args or [])], static_graphs, json_file and json_file.absolute())


def _grants_huge_pages() -> bool:
    """Where the system has none, torch would warn at its first request."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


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
    while entry is not None:
        if entry.tb_frame.f_code is _execute.__code__:
            trace = entry.tb_next
            break
        entry = entry.tb_next
    sys.__excepthook__(kind, error.with_traceback(trace), trace)


def _print_report(pid: int, json_file: Path | None) -> None:
    if os.getpid() == pid:
        result = report()
        print(result, file=sys.__stderr__)
        if json_file is not None:
            json_file.write_text(json.dumps(result.to_dict(), indent=2) + "\n", "utf-8")
