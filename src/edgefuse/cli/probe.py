"""`edgefuse probe`: measure this machine, and store its profile."""

import csv
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from edgefuse.cli import probe_tables
from edgefuse.cli.options import Json, check_writable, fail, print_result
from edgefuse.machine import sweep as sweeps

_COLUMNS = (
    *("family", "name", "dtype", "bytes", "width", "shape", "threads", "workers", "unit", "median", "p90"),
    *("best", "spread", "samples", "seconds", "algorithm_bandwidth", "bus_bandwidth"),
)
Listed = list[str] | None


def probe(
    device: Annotated[str, typer.Option(help="Any torch device.")] = "cpu",
    family: Annotated[Listed, typer.Option(help=f"Only these, of {', '.join(sweeps.FAMILIES)}.")] = None,
    sizes: Annotated[
        Listed, typer.Option(help="Working sets and messages: 1MiB,8MiB or 1MiB..64MiB.")
    ] = None,
    widths: Annotated[Listed, typer.Option(help="Widths of gathered rows and of attention heads.")] = None,
    shapes: Annotated[Listed, typer.Option(help="Shapes of matrix products: 4096x128x64.")] = None,
    dtypes: Annotated[Listed, typer.Option(help="The dtypes of the compute family.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Local processes for collectives; 2 by default.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="About how long to spend; 10 a family by default.")
    ] = None,
    sweep: Annotated[Path | None, typer.Option(metavar="FILE", help="These options as TOML or JSON.")] = None,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write CSV; - for stdout.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure compute, memory, gathers, transfers, collectives and attention, and store the profile."""
    check_writable(csv_file, "--csv")
    if as_json and str(csv_file) == "-":
        raise typer.BadParameter("stdout cannot hold both CSV and JSON", param_hint="--csv")
    flags = {"families": family, "sizes": sizes, "widths": widths, "shapes": shapes, "dtypes": dtypes}
    flags_and_numbers = flags | {"workers": workers, "seconds": seconds}
    given = {name: value for name, value in flags_and_numbers.items() if value is not None}
    errors = Console(stderr=True, markup=False, highlight=False)
    is_first_worker = os.environ.get("RANK", "0") == "0"
    try:
        wanted = sweeps.Sweep.of((sweeps.read_file(sweep) if sweep else {}) | given)
        from edgefuse.machine import probe as probing

        shown = errors.is_terminal and is_first_worker
        with Progress(console=errors, transient=True, disable=not shown, auto_refresh=False) as progress:
            bar = progress.add_task("Probing", total=100)

            def advance(done: float) -> None:  # drawn between samples, and seldom
                if int(100 * done) > progress.tasks[0].completed:
                    progress.update(bar, completed=int(100 * done), refresh=True)

            result = probing.probe(wanted, probing.own_device(device), advance)
    except (OSError, ValueError, RuntimeError) as error:
        fail(error)
    note = ""
    try:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            note = f"Stored in {probing.store(result, afresh=True).path}"
    except OSError as error:
        note = f"The profile could not be stored: {error}"
    if is_first_worker or not probing.launched():
        record = result.to_dict()
        if csv_file is not None:
            _write_csv(record, csv_file)
        if str(csv_file) != "-":
            print_result(record, as_json, probe_tables.show)
        if record["noisy"]:
            errors.print(
                f"The machine was too noisy to trust: a typical figure varied by {record['noise']:.0%}. "
                "Stop other work, and probe again."
            )
        errors.print(note, soft_wrap=True)


def _write_csv(record: dict[str, Any], path: Path) -> None:
    to_stdout = str(path) == "-"
    with open(sys.stdout.fileno() if to_stdout else path, "w", newline="", closefd=not to_stdout) as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        for family in sweeps.FAMILIES:
            writer.writerows(
                {"family": family} | figure for figure in record.get(family, {}).get("figures", ())
            )
