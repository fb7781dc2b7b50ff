"""`edgefuse run`: runs a script as `python` would, with PyG patched."""

import atexit
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from edgefuse.cli.options import check_writable
from edgefuse.cli.script import Script, ScriptArguments, ScriptRun, patch_as_run_does
from edgefuse.core.report import report
from edgefuse.core.subprocesses import Child

_MAX_STOPPED_SECONDS = 10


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
) -> None:
    """Run a script with PyG patched, then print the report to stderr."""
    check_writable(json_file, "--json")
    if supervise:
        arguments = sys.argv[1:]
        arguments.remove("--supervise")
        raise typer.Exit(_supervise(arguments))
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


def _supervise(arguments: list[str]) -> int:
    """Runs the worker as a child, to hide its death from torchrun's agent, which would end the others on its node.

    Returns the exit code. That of a killed worker is 0 if another worker on this node went on to finish.
    """
    forwarded: list[int] = []
    with Child(["-P", "-m", "edgefuse", *arguments], pipes=False) as worker:

        def forward(number: int, _: object) -> None:
            forwarded.append(number)
            worker.send_signal(number)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        agent = psutil.Process(os.getppid())
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE") or Path(tempfile.mkdtemp(), "0", "none")
        folder = Path(error_file).parents[1]  # torchrun's folder for this attempt on this node
        folder.mkdir(parents=True, exist_ok=True)
        _wait_unless_stuck(worker, folder)
    code = worker.wait()
    (folder / f"edgefuse-{os.environ.get('LOCAL_RANK', '0')}.{'ended' if code else 'finished'}").touch()
    while code < 0 and not forwarded and agent.is_running():
        outcomes = [path.suffix for path in folder.glob("edgefuse-*")]
        if ".finished" in outcomes:
            return 0
        if len(outcomes) >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
            break
        time.sleep(0.5)
    return code if code >= 0 else 128 - code


def _wait_unless_stuck(worker: Child, folder: Path) -> None:
    """A worker that stays stopped after another has finished would keep the agent waiting for ever."""
    process = psutil.Process(worker.pid)
    stopped_seconds = 0
    while stopped_seconds < _MAX_STOPPED_SECONDS and not worker.exits_within(1):
        is_stuck = process.status() == psutil.STATUS_STOPPED and any(folder.glob("edgefuse-*.finished"))
        stopped_seconds = stopped_seconds + 1 if is_stuck else 0
