"""`edgefuse demo`: one model trained stock and patched, side by side, or sharded over local workers."""

import enum
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from edgefuse.cli.options import Json, check_replaceable, fail, print_result
from edgefuse.cli.script import worker_environment
from edgefuse.core.subprocesses import Child, job_arguments, local_workers
from edgefuse.core.units import as_bytes, as_time, count_of

_BATCH_SIZE = 1024
_WORKER = "edgefuse.cli.training.worker"
Model = enum.StrEnum("Model", ["gcn", "sage", "gin", "gat", "graphconv"])


def demo(
    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A PyG data set, such as Cora. Without it a graph is generated."),
    ] = None,
    root: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where PyG keeps the data set.")
    ] = Path("data"),
    model: Annotated[Model, typer.Option(case_sensitive=False, help="The kind of layer.")] = Model.gcn,
    hidden: Annotated[int, typer.Option(min=1, help="Width between the two layers.")] = 32,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs for each side.")] = 30,
    dropout: Annotated[float, typer.Option(min=0, max=1, help="Dropout between the layers.")] = 0.5,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the weights and of dropout.")] = 0,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, or a GPU such as cuda.")] = "cpu",
    fan_out: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="Train on sampled batches, with so many neighbours at each hop."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help=f"Seed nodes in a sampled batch; {_BATCH_SIZE} by default.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Shard the training over so many local processes instead."),
    ] = None,
    mesh: Annotated[
        str, typer.Option(metavar="PxF", help="The workers' mesh: graph parts by feature slices.")
    ] = "auto",
    drill: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help='A fault to rehearse, such as "kill worker=1 step=10".'),
    ] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Where to log the workers' events.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train one model with stock PyG and with edgefuse, and compare time, memory, loss and accuracy."""
    options: dict[str, Any] = {
        "dataset": dataset,
        "model": model.value,
        "hidden": hidden,
        "epochs": epochs,
        "dropout": dropout,
        "seed": seed,
        "device": device,
    }
    if fan_out is not None:
        if mesh != "auto":
            raise typer.BadParameter(
                "only a whole graph has a mesh; leave out --fan-out", param_hint="--mesh"
            )
        options |= {"fan_out": _fan_outs(fan_out), "batch_size": batch_size or _BATCH_SIZE}
    elif batch_size is not None:
        raise typer.BadParameter("--batch-size needs --fan-out")
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    if workers is not None:
        if device != "cpu":
            raise typer.BadParameter("--workers runs on the CPU only", param_hint="--device")
        check_replaceable(log, "--log")
        with progress:
            task = progress.add_task("edgefuse", total=epochs)
            job = options | {"root": str(root), "mesh": mesh, "drills": drill or [], "log": log and str(log)}
            result = _train_sharded(job, workers, lambda done: progress.update(task, completed=done))
        if "error" in result:
            fail(result["error"])
        print_result(options | {"workers": workers} | result, as_json, _show_sharded)
        return
    if mesh != "auto" or drill or log:
        raise typer.BadParameter("--mesh, --drill and --log need --workers")
    sides = {}
    with progress:
        for side, label in (("patched", "edgefuse"), ("stock", "stock PyG")):
            task = progress.add_task(label, total=epochs)
            job = options | {"root": str(root), "patched": side == "patched"}
            sides[side] = _train(job, lambda task=task: progress.advance(task))  # type: ignore[misc]
            if "error" in sides["patched"]:
                break
    patched = sides["patched"]
    if "error" in patched:
        fail(patched["error"])
    stock = sides["stock"]
    result = options | {name: patched[name] for name in ("graph", "gpu", "threads", "report")}
    result |= {side: {k: v for k, v in facts.items() if k not in result} for side, facts in sides.items()}
    result["losses"] = patched["losses"]
    result["speedup"] = None if "error" in stock else stock["epoch_seconds"] / patched["epoch_seconds"]
    print_result(result, as_json, _show)


def _fan_outs(text: str) -> list[int]:
    if not re.fullmatch(r"(-1|\d{1,9})(, ?(-1|\d{1,9}))*", text):
        message = f"expected numbers such as 15,10, with -1 for all neighbours, but got {text!r}"
        raise typer.BadParameter(message, param_hint="--fan-out")
    return [int(count) for count in text.split(",")]


def _train(job: dict[str, Any], on_epoch: Callable[[], None]) -> dict[str, Any]:
    outcome = None
    with tempfile.TemporaryFile("w+") as log:
        with Child(job_arguments(_WORKER, job), stderr=log) as worker:
            for message in worker.messages():
                if "epoch" in message:
                    on_epoch()
                elif message:
                    outcome = message.get("result", message)
            code = worker.wait()
        log.seek(0)
        sys.stderr.write(log.read())
    cause = "was killed, probably for lack of memory" if code == -9 else f"ended with code {code}"
    return outcome or {"error": f"the training process {cause}"}


def _train_sharded(job: dict[str, Any], workers: int, on_epoch: Callable[[int], None]) -> dict[str, Any]:
    """Returns the result of the first worker to finish, or an "error"."""
    has_begun = False
    error = "the workers were interrupted"
    with local_workers(_WORKER, job, workers, worker_environment(workers)) as events:
        for event in events:
            if event.pid:
                print(f"worker {event.rank} is process {event.pid}", file=sys.stderr)
            elif event.epoch is not None:
                has_begun = True
                on_epoch(event.epoch + 1)
            elif event.result:
                return event.result
            elif event.failure:
                error = event.failure
                if not has_begun:
                    break
    if not has_begun and (event.exit_code or 0) < 0 and workers > 1:  # killed before the rendezvous
        print(f"worker {event.rank} was killed early, so the rest start anew", file=sys.stderr)
        return _train_sharded(job | {"mesh": "auto", "drills": []}, workers - 1, on_epoch)
    return {"error": error}


def _title(result: dict[str, Any]) -> str:
    graph = result["graph"]
    return (
        f"{result['model']}, hidden {result['hidden']}, on {result['dataset'] or 'a generated graph'}: "
        f"{graph['nodes']:,} nodes, {graph['edges']:,} edges, {graph['features']} features"
    )


def _batches(result: dict[str, Any]) -> str:
    return (
        f"Batches of {result['batch_size']:,} seeds, with fan-outs {', '.join(map(str, result['fan_out']))}"
    )


def _show_sharded(result: dict[str, Any]) -> None:
    is_sampled = "fan_out" in result
    workers = f"{count_of(result['workers'], 'worker')} of {count_of(result['threads'], 'thread')}"
    print(f"\n{_title(result)}")
    if is_sampled:
        print(f"{_batches(result)}, each in {count_of(result['parts'], 'part')}, on {workers}")
    else:
        print(f"{workers}, ending on a {result['mesh']} mesh (graph parts x feature slices)")
    rows = {
        "Epoch (median)": as_time(result["epoch_seconds"]),
        "Sent in an epoch": as_bytes(sum(result["sent_bytes"].values())),
        "Peak memory of a worker": as_bytes(result["peak_memory_bytes"]),
        "Final loss": f"{result['loss']:.5f}",
        "Test accuracy": f"{result['accuracy']:.1%}",
    }
    rows |= {"Longest epoch": as_time(result["longest_epoch_seconds"])} if result["events"] else {}
    print(*(f"  {name:<25}{text}" for name, text in rows.items()), sep="\n")
    print(f"For your own program, see docs/{'sampled-jobs' if is_sampled else 'distributed'}.md.")


def _show(result: dict[str, Any]) -> None:
    stock = result["stock"]
    patched = result["patched"]
    hardware = result["gpu"] or f"{result['threads']} threads"
    print(f"\n{_title(result)}; {hardware}")
    if "fan_out" in result:
        print(_batches(result))
    rows: list[tuple[str, str, Callable[[float], str], tuple[str, str] | None]] = [
        ("Epoch (median)", "epoch_seconds", lambda s: f"{s * 1e3:,.1f} ms", ("faster", "slower")),
        ("First epoch", "first_epoch_seconds", lambda s: f"{s * 1e3:,.1f} ms", None),
        (f"All {result['epochs']} epochs", "total_seconds", lambda s: f"{s:,.2f} s", ("faster", "slower")),
        ("Peak memory", "peak_memory_bytes", lambda b: f"{b / 1e6:,.0f} MB", ("less", "more")),
        ("Final loss", "loss", lambda loss: f"{loss:.5f}", None),
        ("Test accuracy", "accuracy", lambda share: f"{share:.1%}", None),
    ]
    table = Table("")
    for heading in ("stock PyG", "edgefuse", ""):
        table.add_column(heading, justify="right" if heading else "left")
    for title, key, text, words in rows:
        gain = ""
        if words and stock.get(key) and patched[key]:
            ratio = stock[key] / patched[key]
            gain = f"{ratio:.1f}x {words[0]}" if ratio >= 1 else f"{1 / ratio:.1f}x {words[1]}"
        table.add_row(title, text(stock[key]) if key in stock else "failed", text(patched[key]), gain)
    Console().print(table)
    if "error" in stock:
        print(f"Stock PyG failed: {stock['error']}")
    if stock.get("borrowed_sampler"):
        print("Stock PyG cannot sample without pyg-lib, so both sides used edgefuse's sampler.")
    print("For your own program: edgefuse run train.py, or call edgefuse.patch() in it.")
