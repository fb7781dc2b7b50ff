"""`edgefuse run`: runs a script as `python` would, with PyG patched."""

import atexit
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from edgefuse.cli import supervisor
from edgefuse.cli.options import check_writable
from edgefuse.cli.script import Script, ScriptArguments, ScriptRun, check_readable, patch_as_run_does
from edgefuse.core import launch
from edgefuse.core.report import report

_STEPS = 10
_EARLIER_REPORT = rb'\A\{\s*"version": \d+,\s*"layers": \['


def run(
    script: Script,
    args: ScriptArguments = None,
    static_graphs: Annotated[
        bool, typer.Option("--static-graphs", help="Do not check the content of graphs seen before.")
    ] = False,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", dir_okay=False, help="Also write the report as JSON."),
    ] = None,
    supervise: Annotated[
        bool,
        typer.Option("--supervise", help="Under torchrun: let the node's other workers outlive this one."),
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Run the first steps stock and patched; compare results, time and memory."
        ),
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"With --check: how many steps; {_STEPS} by default."),
    ] = None,
) -> None:
    """Run a script with PyG patched, then print the report to stderr."""
    check_writable(json_file, "--json", _EARLIER_REPORT)
    if check:
        if supervise or launch.is_launched():
            raise typer.BadParameter("it runs one process; start it without a launcher", param_hint="--check")
        check_readable(script)
        from edgefuse.cli.check import check_script

        raise typer.Exit(check_script(script, args or [], steps or _STEPS, static_graphs, json_file))
    if steps is not None:
        raise typer.BadParameter("--steps needs --check")
    if supervise:
        arguments = sys.argv[1:]
        arguments.remove("--supervise")
        raise typer.Exit(supervisor.supervise(arguments))
    target = json_file and json_file.absolute()
    pid = os.getpid()

    def print_report() -> None:
        if os.getpid() == pid:
            result = report()
            print(result, file=sys.__stderr__)
            if target is not None:
                target.write_text(json.dumps(result.to_dict(), indent=2) + "\n", "utf-8")

    def prepare() -> None:
        atexit.register(print_report)  # after the script's threads and handlers
        patch_as_run_does(static_graphs)

    raise ScriptRun(script, args, prepare)
