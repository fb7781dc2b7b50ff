"""`edgefuse health`: take a baseline of links and workers, check against it, and draw a job's log."""

import datetime
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgefuse.cli.options import Json, check_plot, fail, print_result
from edgefuse.cli.script import worker_environment
from edgefuse.core import launch, subprocesses
from edgefuse.core.units import as_time, count_of, printable

app = typer.Typer(
    no_args_is_help=True, help="Measure links and workers against a baseline, and read a job's log."
)

Workers = Annotated[
    int, typer.Option(min=1, max=64, help="Local processes, unless torchrun or srun started this.")
]
Store = Annotated[
    Path | None,
    typer.Option(metavar="DIR", file_okay=False, help="Where baselines are; by default the data folder."),
]


@app.command()
def baseline(
    workers: Workers = 2,
    store: Store = None,
    replace: Annotated[bool, typer.Option("--replace", help="Set the stored one aside.")] = False,
    as_json: Json = False,
) -> None:
    """Measure every link and worker, and store that as their baseline."""
    _measure({"command": "baseline", "root": store and str(store), "replace": replace}, workers, as_json)


@app.command()
def check(workers: Workers = 2, store: Store = None, as_json: Json = False) -> None:
    """Measure again, and compare. Exits with 0 if healthy, 1 if not, and 3 with no baseline."""
    _measure({"command": "check", "root": store and str(store), "replace": False}, workers, as_json)


def _work(job: dict[str, Any], _: Callable[..., None] | None = None) -> dict[str, Any]:
    from edgefuse.distributed.health import standalone

    try:
        return standalone.run(**job)
    except OSError as error:
        return {"code": standalone.FAULTY, "error": str(error)}


def _measure(job: dict[str, Any], workers: int, as_json: bool) -> None:
    outcome: dict[str, Any] = {"code": 1, "error": "a worker ended early"}
    try:
        is_first = launch.current().rank == 0 if launch.is_launched() else True
    except ValueError as error:
        fail(error)
    if launch.is_launched():
        outcome = _work(job)
    else:
        with subprocesses.local_workers(__name__, job, workers, worker_environment(workers)) as events:
            for event in events:
                if event.failure:
                    outcome["error"] = event.failure
                    break
                if event.result and event.rank == 0:
                    outcome = event.result
    if is_first:
        outcome = {"healthy": outcome["code"] == 0} | outcome
        print_result(outcome, as_json, _show)
    raise typer.Exit(outcome["code"])


def _show(outcome: dict[str, Any]) -> None:
    if now := outcome.get("measurement"):
        _show_matrix(now, {(each["sender"], each["receiver"]): each for each in outcome.get("drift", ())})
    for each in outcome.get("findings", ()):
        facts = ", ".join(f"{key} {value}" for key, value in each["evidence"].items() if key != "directions")
        directions = each["evidence"].get("directions") or [each["workers"]]
        where = " and ".join(map(" to ".join, directions)) or "load or heat"
        print(printable(f"{each['fault'].capitalize()}: {where} ({facts})"))
    for each in outcome.get("drift", ()):
        if each["crosses_at"] and each["share"] > each["threshold"]:
            when = datetime.datetime.fromtimestamp(each["crosses_at"]).strftime("%Y-%m-%d %H:%M")
            link = f"{each['sender']} to {each['receiver']}"
            print(printable(f"Drifting: {link} will cross its threshold about {when}"))
    if "error" in outcome:
        typer.echo(printable(f"edgefuse: {outcome['error']}"), err=True)
    elif "baseline" not in outcome:
        before = ", beside the one that it replaces" if outcome["replaced"] else ""
        print(printable(f"Stored as the baseline, in {outcome['folder']}{before}"))
    elif outcome["healthy"]:
        print(f"Healthy, against the baseline of {datetime.date.fromtimestamp(outcome['baseline']['time'])}.")


def _show_matrix(now: dict[str, Any], drifts: dict[tuple[str, str], dict[str, Any]]) -> None:
    links = {(link["from"], link["to"]): link for link in now["links"]}

    def cell(ends: tuple[str, str]) -> str:
        link = links.get(ends)
        if not (link and link["bandwidth"]):
            return "down" if link else ""
        text = f"{statistics.median(link['bandwidth']) / 1e6:,.0f} MB/s\n{as_time(statistics.median(link['latency']))}"
        text += f"\n{drifts[ends]['share']:.0%} of baseline" if ends in drifts else ""
        return f"{text}\n{count_of(link['errors'], 'error')}" if link["errors"] else text

    table = Table("From, to", show_lines=True)
    for heading in (*now["workers"], "Known answer"):
        table.add_column(Text(printable(heading)))
    for name, worker in now["workers"].items():
        facts = [as_time(statistics.median(worker["seconds"])) + ("" if worker["is_right"] else ", WRONG")]
        facts += [
            f"{worker[key]:.0f} {unit}" for key, unit in (("mhz", "MHz"), ("celsius", "°C")) if worker[key]
        ]
        table.add_row(
            Text(printable(name)), *(cell((name, other)) for other in now["workers"]), "\n".join(facts)
        )
    Console().print(table)


@app.command()
def report(
    log: Annotated[
        Path | None, typer.Argument(help="A job's JSON Lines; by default the newest in the data folder.")
    ] = None,
    plot: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = Path("health.png"),
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="Which job of the log; by default the last.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List a job's faults, and draw a timeline and a map of its links."""
    check_plot(plot)
    from edgefuse.distributed.health import events, store, timeline
    from edgefuse.distributed.health.splits import splits_in

    logs = store.default_root().glob("*/events.jsonl")
    log = log or max(logs, key=lambda path: path.stat().st_mtime, default=None)
    if log is None:
        fail("no job has left a log here")
    try:
        lines = list(events.read(log))
        readable = [each for each in lines if each]
        found = {each["id"]: each for each in readable if each["job"] == (job or readable[-1]["job"])}
        if not found:
            fail(f"{log} holds no events of that job" if job else f"{log} holds no events")
        own = sorted(found.values(), key=lambda each: each["time"])
        splits = splits_in(own)
        timeline.draw(own, str(plot))
    except (OSError, ValueError) as error:
        fail(error)
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        fail(f"{log} is damaged: an event lacks a field, or has one of the wrong kind ({error})")
    unread = lines.count(None)
    if as_json:
        summary = {"job": own[0]["job"], "events": own, "splits": list(map(vars, splits))}
        print(json.dumps(summary | {"unread lines": unread, "plot": str(plot)}, indent=2))
        return
    faults = [each for each in own if each["kind"] == "fault"]
    print(printable(f"Job {own[0]['job']} in {log}: {count_of(len(faults), 'event')}"))
    for split in splits:
        print(split)
    for each in own:
        if each["kind"] in ("fault", "resumed"):
            resumed = f"training again, {each['evidence'].get('seconds')} s lost"
            text = events.describe(each) if each["kind"] == "fault" else resumed
            print(f"{each['time'] - own[0]['time']:9.1f} s  {printable(text)}")
    print(f"Drew {plot}; {count_of(unread, 'line')} could not be read" if unread else f"Drew {plot}")


if __name__ == "__main__":
    subprocesses.serve(_work)
