"""`edgefuse tune`: tune a graph ahead of time, and see what each width costs on it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from edgefuse.cli import options
from edgefuse.core.units import three_digits

if TYPE_CHECKING:
    from edgefuse.profiler.widths import Width


@options.reads_graph
def tune(
    path: Annotated[
        Path, typer.Argument(metavar="GRAPH", help="An edge list, or any other file that read_graph reads.")
    ],
    width: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The width that you have in mind.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="About how long to spend.")] = 60,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the figures, as .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
    **read_options: Any,
) -> None:
    """Tune a graph's kernels for widths 16 to 1024, and recommend widths near yours."""
    from edgefuse.graph.files.reader import read_graph
    from edgefuse.profiler import widths

    options.check_plot(plot)
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
    try:
        graph = read_graph(path, weights=False, **read_options)
        chosen = [each for each in widths.widths_around(width) if widths.fits_memory(graph, each)]
        if not graph.num_edges:
            raise ValueError(f"{path} has no edges to tune for")
        if (width or widths.WIDTHS[0]) not in chosen:
            raise ValueError(
                f"features of width {width or widths.WIDTHS[0]} would not fit this machine's memory"
            )
    except (OSError, ValueError) as error:
        options.fail(options.with_flags(str(error)))
    with Progress(
        console=errors, transient=True, disable=not errors.is_terminal, auto_refresh=False
    ) as progress:
        bar = progress.add_task("Tuning", total=2 * len(chosen))
        found = widths.sweep(
            graph, chosen, seconds, width, lambda: progress.update(bar, advance=1, refresh=True)
        )
    better = [] if width is None else widths.recommend(found, width)
    cheaper = [] if width is None else widths.candidates(found.widths, width)
    summary = {
        "version": 1,
        "graph": {"sources": graph.num_sources, "targets": graph.num_targets, "edges": graph.num_edges},
        "widths": list(map(_row, found.widths)),
        "too_large": sorted(set(widths.widths_around(width)) - set(chosen)),
        "wanted": width,
        "recommended": [{"width": result.width, "reason": reason} for result, reason in better],
        "within_noise": sorted({each.width for each in cheaper} - {each.width for each, _ in better}),
        "busy": found.busy,
        "too_busy": found.was_busy,
    }
    title = f"{path.name}: {max(graph.num_sources, graph.num_targets):,} nodes, {graph.num_edges:,} edges"
    options.print_result(summary, as_json, lambda summary: _show(title, summary))
    if plot is not None:
        from edgefuse.profiler import width_plot

        width_plot.draw(found, title, width, plot)


def _row(result: "Width") -> dict[str, Any]:
    return {
        "width": result.width,
        "seconds": result.times.median,
        "torch_seconds": result.torch_times.median,
        "schedule": result.schedule,
        "tuned": result.tuned,
        "speed_up": result.speed_up,
        "seconds_a_feature": result.seconds_a_feature,
        "seconds_range": [result.times.low, result.times.high],
        "speed_up_range": list(result.speed_up_range),
        "rounds": len(result.times.rounds),
    }


def _show(title: str, summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("Width", "ms", "Spread", "Over torch", "µs a feature"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("Schedule")
    for row in summary["widths"]:
        fields = [
            part
            for part in row["schedule"].split()
            if not part.endswith("=0") and part not in ("rows=1", "batch=1")
        ]
        table.add_row(
            str(row["width"]),
            three_digits(row["seconds"] * 1e3),
            "-".join(three_digits(seconds * 1e3) for seconds in row["seconds_range"]),
            f"{row['speed_up']:.1f}x",
            f"{row['seconds_a_feature'] * 1e6:.1f}",
            " ".join(fields) + ("" if row["tuned"] else " *"),
            style="bold" if row["width"] == summary["wanted"] else None,
        )
    console.print(title, table, sep="\n")
    console.print("The widths took turns. Half of a width's times lie in its spread.")
    if not all(row["tuned"] for row in summary["widths"]):
        console.print("* Not tuned to the end: the product is too small to race, or needs more --seconds.")
    if summary["too_large"]:
        console.print(f"Widths from {summary['too_large'][0]} on would not fit this machine's memory.")
    for item in summary["recommended"]:
        console.print(f"Width {item['width']} is a better buy than {summary['wanted']}: {item['reason']}.")
    if summary["too_busy"]:
        held = f"Other work held {summary['busy']:.0%} of the cores"
        console.print(f"{held}, so these times cannot rank the widths. Stop it, and tune again.")
    elif summary["within_noise"]:
        listed = ", ".join(map(str, summary["within_noise"]))
        console.print(f"Cheaper for each feature than {summary['wanted']}, but within the noise: {listed}.")
    elif summary["wanted"] is None:
        console.print("Pass --width to tune your layers' kernels too, and to compare the widths near yours.")
    elif not summary["recommended"]:
        console.print(f"No width near {summary['wanted']} is cheaper for each feature.")
