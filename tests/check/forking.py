"""Checks scripts as `edgefuse run --check` does, but forks each run from a process that has done the imports.

Each argument is a script with its own arguments. It prints a line of JSON for each.
"""

import gc
import json
import os
import shlex
import sys

import edgefuse

# isort: split
import torch._dynamo  # noqa: F401
import torch_geometric.nn  # noqa: F401

import edgefuse.check.recorder
import edgefuse.pyg.installation  # noqa: F401
from edgefuse.check import runs
from edgefuse.cli import check_text
from edgefuse.cli.check import run_side
from edgefuse.core import process


def execute(main, job):
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        process._forked = False  # no thread pool has started yet
        os.dup2(os.open(job.own_folder / "output.txt", os.O_WRONLY | os.O_CREAT), 2)
        run_side(job)
    finally:
        os._exit(1)


if __name__ == "__main__":
    runs._execute = execute
    gc.freeze()
    for command in sys.argv[1:]:
        script, *arguments = shlex.split(command)
        logged = []
        outcome = runs.check(script, arguments, int(os.environ.get("STEPS", "4")), False, "", logged.append)
        summary = check_text.summary_of(outcome)
        text = check_text.of_outcome(outcome, summary)
        report = outcome.patched and outcome.patched.report
        print(
            json.dumps(summary | {"command": command, "text": text, "log": logged, "report": report}),
            flush=True,
        )
