"""`edgefuse regress`: record compile times, compare records, and find the cause of a change."""

import contextlib
import json
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefuse.cli import regress_text
from edgefuse.cli.options import Json, check_plot, check_writable, cleaning_up_on_signals
from edgefuse.core.formats import COMPILE_RECORD
from edgefuse.core.units import printable
from edgefuse.regress.environment import Environment, RegressError, Workload
from edgefuse.regress.inside.facts import CACHES
from edgefuse.regress.record import MIN_ROUNDS, Record
from edgefuse.regress.sweep import Sweep, measure

app = typer.Typer(no_args_is_help=True, help="Find out whether compile time changed, where, and why.")

_EXIT_CODES = {"regression": 1, "not comparable": 3}
_EARLIER_RECORD = rb'\A\{\s*"format": "%s",\s*"version": (%s),' % (
    COMPILE_RECORD.name.encode(),
    "|".join(map(str, COMPILE_RECORD.versions)).encode(),
)

Workloads = Annotated[
    list[str] | None,
    typer.Option("--workload", metavar="FILE.py:FUNCTION", help="A function of a size; by default, ours."),
]
Sizes = Annotated[
    str | None, typer.Option(metavar="N,N,...", help="By default 32,64,128, or 1,2,4 for yours.")
]
Rounds = Annotated[int, typer.Option(min=MIN_ROUNDS, help="Runs of each workload at each size.")]
Fork = Annotated[bool, typer.Option(help="Fork each run from a process that has imported torch.")]
Threshold = Annotated[
    float, typer.Option(min=1, max=1000, metavar="PERCENT", help="The least change that counts.")
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the phases by size.")]
Python = Annotated[str, typer.Option(metavar="PATH", show_default="this one", help="An interpreter.")]
Variables = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A bare NAME unsets it.")]
Revision = Annotated[str | None, typer.Option(metavar="REV", help="A git revision; the other's is HEAD.")]


@app.command()
def record(
    out: Annotated[Path, typer.Argument(metavar="OUT.json")],
    workloads: Workloads = None,
    sizes: Sizes = None,
    rounds: Rounds = Sweep.rounds,
    python: Python = sys.executable,
    warm: Annotated[bool, typer.Option("--warm", help="Keep the caches from run to run.")] = False,
    fork: Fork = Sweep.fork,
    as_json: Json = False,
) -> None:
    """Run a workload cold over a sweep of sizes, and store the time of each phase of its compile."""
    if out.suffix == ".py" or str(out) == "-":
        raise typer.BadParameter("name a JSON file; a workload follows --workload", param_hint="OUT.json")
    _check_record_file(out, "OUT.json")
    with _errors():
        sweep = replace(_sweep(workloads, sizes, rounds, fork), warm=warm)
        taken = measure(sweep, _environment(python, None))[0].record
        taken.save(out)
        print(out.read_text() if as_json else regress_text.of_record(taken, out), flush=True)


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(metavar="A.json")],
    after: Annotated[Path, typer.Argument(metavar="B.json")],
    threshold: Threshold = 10,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Judge B against A. Exits with 1 for a regression, 3 if they are not comparable, and otherwise 0."""
    from edgefuse.regress import comparison

    check_plot(plot)
    with _errors():
        records = [Record.load(before), Record.load(after)]
        _finish(records, comparison.compare(records[0], records[1], threshold / 100), None, plot, as_json)


@app.command()
def investigate(
    before_python: Python = sys.executable,
    after_python: Python = sys.executable,
    before_env: Variables = None,
    after_env: Variables = None,
    before_rev: Revision = None,
    after_rev: Revision = None,
    repo: Annotated[Path, typer.Option(metavar="DIR", help="Where the revisions are.")] = Path(),
    workloads: Workloads = None,
    sizes: Sizes = None,
    rounds: Rounds = Sweep.rounds,
    fork: Fork = Sweep.fork,
    threshold: Threshold = 10,
    save: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Keep before.json and after.json here."),
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Run two environments in turns, then confirm what makes the second slower. Exits as `compare` does."""
    from edgefuse.regress import comparison, revisions, root_cause

    check_plot(plot)
    if save and save.is_dir():
        for name in ("before.json", "after.json"):
            _check_record_file(save / name, "--save")
    with _errors(), tempfile.TemporaryDirectory(prefix="edgefuse-regress-") as folder:
        sweep = _sweep(workloads, sizes, rounds, fork)
        scratch = Path(folder).resolve()
        repository = None
        before = _environment(before_python, before_env)
        after = _environment(after_python, after_env)
        if before_rev or after_rev:
            repository = revisions.Repository(repo, scratch)
            before = replace(before, tree=repository.tree(repository.commit(before_rev or "HEAD")))
            after = replace(after, tree=repository.tree(repository.commit(after_rev or "HEAD")))
            if not (before_rev and after_rev) and repository.is_changed():
                sweep.log("edgefuse: HEAD is measured without your uncommitted changes")
        if save:
            save.mkdir(parents=True, exist_ok=True)
        taken = measure(sweep, before, after)
        records = [each.record for each in taken]
        if save:
            records[0].save(save / "before.json")
            records[1].save(save / "after.json")
        found = comparison.compare(records[0], records[1], threshold / 100)
        cause = None
        if found.verdict == comparison.REGRESSION:
            cause = root_cause.Search(sweep, (before, after), taken, found, repository, scratch).cause()
        _finish(records, found, cause, plot, as_json)


def _check_record_file(path: Path, option: str) -> None:
    """A record is written by rename, which would also replace a device or a pipe."""
    if path.exists() and not path.is_file():
        raise typer.BadParameter(
            f"cannot write {str(path)!r}, which is not a regular file", param_hint=option
        )
    check_writable(path, option, _EARLIER_RECORD)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Exit status 1 means a regression, so no failure may use it."""
    try:
        with cleaning_up_on_signals():
            yield
    except (typer.Exit, typer.BadParameter):
        raise
    except Exception as error:
        text = str(error) if isinstance(error, RegressError | OSError) else traceback.format_exc()
        with contextlib.suppress(OSError):
            typer.echo("edgefuse: " + "\n".join(map(printable, text.splitlines())), err=True)
        raise typer.Exit(2) from None


def _sweep(workloads: list[str] | None, sizes: str | None, rounds: int, fork: bool) -> Sweep:
    sweep = Sweep(rounds=rounds, fork=fork, log=lambda text: typer.echo(printable(text), err=True))
    if workloads:
        sweep = replace(sweep, workloads=tuple(map(Workload.parse, workloads)), sizes=(1, 2, 4))
    if sizes is None:
        return sweep
    parts = [part.strip() for part in sizes.split(",")]
    if not all(part.isdecimal() and len(part) < 15 and int(part) > 0 for part in parts):
        raise typer.BadParameter(f"write positive numbers such as 2,4,8, not {sizes!r}", param_hint="--sizes")
    return replace(sweep, sizes=tuple(sorted(set(map(int, parts)))))


def _environment(python: str, assignments: list[str] | None) -> Environment:
    found = shutil.which(python)
    if found is None:
        raise RegressError(f"{python} is not a program; name an interpreter, such as .venv/bin/python")
    parts = [text.partition("=") for text in assignments or ()]
    if not all(name for name, _, _ in parts):
        raise RegressError("write a variable as NAME=VALUE, or as NAME to unset it")
    if ours := [name for name, _, _ in parts if name in CACHES]:
        raise RegressError(
            f"each run gets an empty {ours[0]} of its own; `record --warm` measures warm caches"
        )
    return Environment(
        str(Path(found).absolute()), {name: value if sign else None for name, sign, value in parts}
    )


def _finish(records: list[Record], found: Any, cause: Any, plot: Path | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(found.to_dict() | {"cause": cause and asdict(cause)}, indent=2))
    else:
        print(regress_text.of_comparison(found, cause))
    if plot:
        from edgefuse.regress.plot import draw

        draw(records[0], records[1], found, regress_text.headline(found), plot)
    raise typer.Exit(_EXIT_CODES.get(found.verdict, 0))
