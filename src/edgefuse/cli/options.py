"""The options, checks and output that several commands share."""

import contextlib
import functools
import inspect
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from edgefuse.core import formats, pictures

_MAX_BYTES_SEARCHED = 1 << 20  # at each end of a file
# What each option writes. A file that does not match is someone else's, and is never replaced.
_OUTPUTS = {
    "--csv": rb"\Afamily,name,dtype,",
    "--html": rb'(?s)\A<!doctype html>.*<p class="verdict">',
    "--json": rb'(?s)\A\{\s*"version": \d+,.*"steps_averaged":',  # a profile
    "--log": rb'\A\{"format": "%s"' % formats.HEALTH_EVENT.name.encode(),
    "--plot": pictures.MARK.encode(),
    "--trace": rb'\A\{"traceEvents": \[\{"ph": "M", "name": "process_name", "pid": \d+, "tid": 0, "args"',
}

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
# The arguments of `read_graph` that the commands offer as flags, each with its type and its help.
_READ_FLAGS: dict[str, tuple[type, str]] = {
    "format": (str, "A text file's format: edges, adjacency or metis."),
    "columns": (str, "An edge list's source, target and weight, by name or from 0: from,to or 0,2."),
    "bipartite": (bool, "Whether sources and targets each have their own ids."),
    "delimiter": (str, "A list's delimiter; by default it is guessed."),
    "header": (bool, "Whether a list has a header."),
    "text_ids": (bool, "Keep a list's ids as text."),
    "encoding": (str, "The encoding of a text file that is not UTF-8, 16 or 32."),
}


def reads_graph(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags for a graph file. They reach its `**read_options` as `read_graph` takes them."""

    @functools.wraps(command)
    def run(columns: Any, text_ids: bool | None, **given: Any) -> None:
        if columns is not None:
            columns = [int(name) if name.isdecimal() else name for name in map(str.strip, columns.split(","))]
        command(columns=columns, text_ids=bool(text_ids), **given)

    *parameters, _ = inspect.signature(command).parameters.values()
    for name, (kind, text) in _READ_FLAGS.items():
        flag: Any = Annotated[kind | None, typer.Option(help=text)]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def with_flags(message: str) -> str:
    """A message of `read_graph`, with each keyword argument that it advises spelled as a flag."""

    def columns(found: re.Match[str]) -> str:
        return "--columns " + shlex.quote(re.sub(r"'|(?<=,) ", "", found[1]))

    message = re.sub(r"\bcolumns=\((.*?['\d])\)", columns, message)
    message = re.sub(r"\b(format|encoding)='([\w-]+)'", r"--\1 \2", message)
    message = re.sub(r"\b(bipartite|header|weights)=False", r"--no-\1", message)
    message = re.sub(r"\b(bipartite|header)=True", r"--\1", message)
    return message.replace("text_ids=True", "--text-ids")


def check_writable(path: Path | None, option: str, earlier_output: bytes | None = None) -> None:
    """Call this before the work, so that none of it is lost. "-" is stdout. It includes `check_replaceable`."""
    if path is None or str(path) == "-":
        return
    folder = path.absolute().parent
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise typer.BadParameter(f"cannot write {str(path)!r}", param_hint=option)
    check_replaceable(path, option, earlier_output)


def check_replaceable(path: Path | None, option: str, earlier_output: bytes | None = None) -> None:
    """Refuses a file that holds anything but what this option wrote before, which that regular expression finds."""
    if path is None or path.parent in (Path("/dev"), Path("/dev/fd")) or not path.is_file():
        return
    try:
        with path.open("rb") as file:
            ends = file.read(_MAX_BYTES_SEARCHED)
            file.seek(max(file.tell(), path.stat().st_size - _MAX_BYTES_SEARCHED))
            ends += file.read(_MAX_BYTES_SEARCHED)
    except OSError as error:
        raise typer.BadParameter(f"cannot read {str(path)!r}: {error.strerror}", param_hint=option) from None
    pattern = earlier_output or _OUTPUTS.get(option)
    if ends and not (pattern and re.search(pattern, ends)):
        problem = f"it would overwrite {str(path)!r}, which this command did not write"
        raise typer.BadParameter(f"{problem}; name another file, or remove that one", param_hint=option)


def check_plot(path: Path | None) -> None:
    check_writable(path, "--plot")
    if path and path.suffix.lower() not in pictures.SUFFIXES:
        message = f"cannot write {str(path)!r}: its name must end in one of {', '.join(pictures.SUFFIXES)}"
        raise typer.BadParameter(message, param_hint="--plot")


@contextlib.contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP then exit through the clean-ups, as Ctrl-C does."""
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    signals = [each for each in signals if signal.getsignal(each) == signal.SIG_DFL]
    for each in signals:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in signals:
            signal.signal(each, signal.SIG_DFL)


def print_result(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


def fail(problem: object) -> NoReturn:
    print(f"edgefuse: {problem}", file=sys.stderr)
    raise typer.Exit(1)
