"""`edgefuse probe`: measure this machine, and store its profile."""

import csv
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from edgefuse.cli.options import Json, check_writable, fail, print_result
from edgefuse.core.units import as_bytes, as_time, three_digits
from edgefuse.machine import sweep as sweeps

_COLUMNS = (
    *("family", "name", "dtype", "bytes", "width", "shape", "threads", "workers", "unit", "median", "p90"),
    *("best", "spread", "samples", "seconds", "algorithm_bandwidth", "bus_bandwidth"),
)
Listed = list[str] | None
Row = dict[str, Any]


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
    flags: Row = {"families": family, "sizes": sizes, "widths": widths, "shapes": shapes, "dtypes": dtypes}
    flags |= {"workers": workers, "seconds": seconds}
    given = {name: value for name, value in flags.items() if value is not None}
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
            print_result(record, as_json, _show)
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


def _size(figure: Row) -> str:
    return as_bytes(figure["bytes"], binary=True)


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(first, title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for name in others:
        table.add_column(name, justify="right")
    table.min_width = len(title)
    return table


def _grid(title: str, figures: list[Row], column: Callable[[Row], str], rate: str = "median") -> Table:
    columns = list(dict.fromkeys(map(column, figures)))
    table = _table(f"{title}: median GB/s ±spread", "Size", *columns)
    for size in sorted({figure["bytes"] for figure in figures}):
        cells = {
            column(f): f"{three_digits(f[rate])} ±{f['spread']:.0%}" for f in figures if f["bytes"] == size
        }
        table.add_row(_size({"bytes": size}), *(cells.get(name, "") for name in columns))
    return table


def _list(family: str, figures: list[Row]) -> Table:
    table = _table(family, "", "Median", "p90", "Unit", "Spread", "A call")
    for f in figures:
        dtype = f.get("dtype") if family == "compute" else ""
        parts = (f["name"], dtype, f.get("shape"), _size(f) if "bytes" in f else "")
        name = " ".join(filter(None, parts)) + (f" of {f['width']}" if "width" in f else "")
        call = "" if f["name"] == "fma" else as_time(f["seconds"])
        table.add_row(
            name, three_digits(f["median"]), three_digits(f["p90"]), f["unit"], f"{f['spread']:.0%}", call
        )
    return table


def _show(record: dict[str, Any]) -> None:
    """Figures that vary in two ways form a grid; JSON and CSV hold the rest."""
    from edgefuse.machine.bandwidth import FRESH_PAGES

    console = Console(markup=False, highlight=False, emoji=False)
    machine = record["machine"]
    cores = f", {machine['cores']} cores" if machine["cores"] else ""
    console.print(f"{machine['name']}{cores}, {machine['memory_gb']} GB")
    for family, found in record.items():
        figures = found.get("figures") if isinstance(found, dict) else None
        if not figures:
            continue
        console.print()
        if family == "memory":
            fresh = [figure for figure in figures if figure["name"] in FRESH_PAGES.values()]
            console.print(_grid(family, [f for f in figures if f not in fresh], lambda f: f["name"]))
            for level in found["levels"]:
                size = f" to {_size(level)}" if level["bytes"] else ""
                console.print(f"  {level['name']}{size}: reads {three_digits(level['bandwidth'])} GB/s")
            for figure in fresh:
                console.print(f"  {figure['name']}: {three_digits(figure['median'])} GB/s")
        elif family == "gather":
            console.print(_grid("gather, by width", figures, lambda f: str(f["width"])))
        elif family == "collectives":
            title = f"collectives, bus bandwidth of {figures[0]['workers']} workers"
            console.print(_grid(title, figures, lambda f: f["name"].replace("_", " "), "bus_bandwidth"))
        else:
            console.print(_list(family, figures))
