"""The tables that `edgefuse probe` prints. Figures that vary in two ways form a grid; JSON and CSV hold the rest."""

from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.table import Table

from edgefuse.core.units import as_bytes, as_time, three_digits

Row = dict[str, Any]


def _size(figure: Row) -> str:
    return as_bytes(figure["bytes"], binary=True)


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    table.add_column(first)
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


def show(record: dict[str, Any]) -> None:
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
