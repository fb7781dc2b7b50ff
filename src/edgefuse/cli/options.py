"""Checks and errors that the commands share."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import typer


def check_writable(path: Path | None, option: str) -> None:
    """Before the work, so that none of it is lost. "-" is stdout."""
    if path is None or str(path) == "-":
        return
    folder = path.absolute().parent
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise typer.BadParameter(f"cannot write {str(path)!r}", param_hint=option)


def fail(problem: object) -> NoReturn:
    print(f"edgefuse: {problem}", file=sys.stderr)
    raise typer.Exit(1)
