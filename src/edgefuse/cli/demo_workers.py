"""`edgefuse demo --workers`: the demo's model, sharded over processes on this machine."""

import sys
from collections.abc import Callable
from typing import Any

from edgefuse.cli.script import worker_environment
from edgefuse.core.subprocesses import local_workers
from edgefuse.core.units import as_bytes, as_time, count_of


def train(job: dict[str, Any], workers: int, on_epoch: Callable[[int], None]) -> dict[str, Any]:
    """Returns the result of the first worker to finish, or an "error"."""
    has_begun = False
    error = "the workers were interrupted"
    with local_workers("edgefuse.cli.training.sharded", job, workers, worker_environment(workers)) as events:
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
        return train(job | {"mesh": "auto", "drills": []}, workers - 1, on_epoch)
    return {"error": error}


def title(result: dict[str, Any]) -> str:
    graph = result["graph"]
    return (
        f"{result['model']}, hidden {result['hidden']}, on {result['dataset'] or 'a generated graph'}: "
        f"{graph['nodes']:,} nodes, {graph['edges']:,} edges, {graph['features']} features"
    )


def show(result: dict[str, Any]) -> None:
    print(
        f"\n{title(result)}\n"
        f"{count_of(result['workers'], 'worker')} of {count_of(result['threads'], 'thread')}, "
        f"ending on a {result['mesh']} mesh (graph parts x feature slices)"
    )
    rows = {
        "Epoch (median)": as_time(result["epoch_seconds"]),
        "Sent in an epoch": as_bytes(sum(result["sent_bytes"].values())),
        "Peak memory of a worker": as_bytes(result["peak_memory_bytes"]),
        "Final loss": f"{result['loss']:.5f}",
        "Test accuracy": f"{result['accuracy']:.1%}",
    }
    rows |= {"Longest epoch": as_time(result["longest_epoch_seconds"])} if result["events"] else {}
    print(*(f"  {name:<25}{text}" for name, text in rows.items()), sep="\n")
    print("For your own program, see docs/distributed.md.")
