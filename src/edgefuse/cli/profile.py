"""`edgefuse profile`: runs a script under the profiler, and reports on it."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefuse.cli.options import check_writable
from edgefuse.cli.script import Script, ScriptArguments, ScriptRun, patch_as_run_does
from edgefuse.core import launch
from edgefuse.core.imports import after_import
from edgefuse.core.units import parse_bytes


def profile(
    script: Script,
    args: ScriptArguments = None,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write JSON; - for stdout, and nothing else there."),
    ] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write a page with the plot.")
    ] = None,
    trace_file: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write the timeline, for Perfetto.")
    ] = None,
    memory_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Advise how to keep the process under this, such as 8GB."),
    ] = None,
    patch: Annotated[bool, typer.Option("--patch", help="Patch PyG first, as `edgefuse run` does.")] = False,
) -> None:
    """Run a script, then show where its time goes, what limits each of its ops, and what to change."""
    files = {"--json": json_file, "--html": html_file, "--trace": trace_file}
    for option, path in files.items():
        check_writable(path, option)
        if path is not None and (path.suffix == ".py" or path.resolve() == Path(script).resolve()):
            raise typer.BadParameter(
                f"it would overwrite {str(path)!r}; name a file before the script", param_hint=option
            )
        if str(path) == "-" and option != "--json":
            raise typer.BadParameter("it needs a file", param_hint=option)
        if path is not None and sum(each.resolve() == path.resolve() for each in files.values() if each) > 1:
            raise typer.BadParameter(f"{str(path)!r} is named for two outputs", param_hint=option)
    try:
        budget = None if memory_budget is None else parse_bytes(memory_budget, "it")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--memory-budget") from None
    to_stdout = str(json_file) == "-"
    json_file = None if to_stdout else json_file and json_file.absolute()
    html_file = html_file and html_file.absolute()
    trace_file = trace_file and trace_file.absolute()
    started = time.perf_counter()
    pid = os.getpid()
    stdout = os.dup(1)
    result: Any = None

    def start() -> None:
        from edgefuse.profiler.profile import Profile

        nonlocal result
        result = Profile(budget, importing_since=started).__enter__()

    def before() -> None:
        if to_stdout:  # the script's own output, and its children's, goes to stderr
            os.dup2(2, 1)
        if patch:
            patch_as_run_does(static_graphs=False)
        after_import(("torch",), start)

    def after() -> None:
        if os.getpid() != pid:
            return
        if result is None:
            print(f"edgefuse: {script} did not import torch, so there is no profile", file=sys.__stderr__)
            return
        result.__exit__()
        if (launch.is_launched() and launch.current().rank) or isinstance(sys.exception(), Exception):
            return  # the first worker reports, and a script that failed has only its error to show
        sys.stdout.flush()
        with open(stdout, "w", encoding="utf-8", errors="replace") as output:
            print(result, file=sys.__stderr__ if to_stdout or json_file else output)
            text = json.dumps(result.to_dict(), indent=2) + "\n"
            output.write(text if to_stdout else "")
        if json_file is not None:
            json_file.write_text(text, "utf-8")
        if html_file is not None:
            result.save_html(html_file, os.path.basename(script))
        if trace_file is not None:
            result.save_trace(trace_file, os.path.basename(script))

    raise ScriptRun(script, args, before, after)
