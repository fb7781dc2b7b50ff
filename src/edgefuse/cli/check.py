"""`edgefuse run --check`. As a main module, it is the process that runs the script for one side."""

import json
import os
import sys
from pathlib import Path

from edgefuse.check import runs
from edgefuse.check.records import Job, Side
from edgefuse.check.runs import Verdict
from edgefuse.check.sides import ScriptProcess
from edgefuse.cli import check_text
from edgefuse.cli.options import cleaning_up_on_signals
from edgefuse.cli.script import ScriptRun, patch_as_run_does

_EXIT_CODES = {
    Verdict.SAME: 0,
    Verdict.DIFFERENT: 1,
    Verdict.FAILS_STOCK: 2,
    Verdict.UNREPEATABLE: 3,
    Verdict.NOTHING: 3,
}


def check_script(
    script: str, arguments: list[str], steps: int, static_graphs: bool, json_file: Path | None
) -> int:
    """Returns the exit code."""

    def log(text: str) -> None:
        print(f"edgefuse: {text}", file=sys.stderr, flush=True)

    try:
        with cleaning_up_on_signals():
            outcome = runs.check(script, arguments, steps, static_graphs, "edgefuse.cli.check", log)
    except OSError as error:
        log(str(error))
        return 2
    summary = check_text.summary_of(outcome)
    report = (outcome.patched and outcome.patched.report) or {"version": 1, "layers": [], "step": None}
    text = json.dumps(report | {"check": summary}, indent=2)
    if str(json_file) == "-":
        print(text)
    else:
        print(check_text.of_outcome(outcome, summary))
        if json_file is not None:
            json_file.write_text(text + "\n", "utf-8")
    return _EXIT_CODES[outcome.verdict]


def run_side(job: Job) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.flags.safe_path and not os.environ.get("PYTHONSAFEPATH"):  # which is only for our own imports
        sys.path.insert(0, os.path.dirname(os.path.realpath(job.script)))
    process = ScriptProcess(job)

    def before() -> None:
        process.start()
        if job.side == Side.PATCHED:
            patch_as_run_does(job.static_graphs, then=process.watch_patched_layers)

    ScriptRun(job.script, job.arguments, before, process.end).start()


if __name__ == "__main__":
    run_side(Job(**json.loads(sys.argv[1])))
