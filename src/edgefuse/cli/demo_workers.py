"""`edgefuse demo --workers`: the demo's model, sharded over processes on this machine."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from edgefuse.cli.training.launcher import events_of
from edgefuse.core.units import as_bytes, as_time, count_of


def train(job: dict[str, Any], workers: int, on_epoch: Callable[[int], None]) -> dict[str, Any]:
    """The result of the first worker to finish, or an "error"."""
    has_begun, errors = False, []
    with contextlib.closing(events_of("edgefuse.cli.training.sharded", job, workers)) as events:
        for rank, event in events:
            if "pid" in event:
                print(f"worker {rank} is process {event['pid']}", file=sys.stderr)
            elif "epoch" in event:
                has_begun = True
                on_epoch(event["epoch"] + 1)
            elif "result" in event:
                return event["result"]
            elif "error" in event or event["exit"]:
                errors.append(event.get("error") or f"worker {rank} ended with code {event['exit']}")
                if not has_begun:
                    break
    if not has_begun and event.get("exit", 0) < 0 and workers > 1:  # before the workers had met
        print(f"worker {rank} was killed early, so the rest start anew", file=sys.stderr)
        return train(job | {"mesh": "auto", "drills": []}, workers - 1, on_epoch)
    return {"error": errors[-1] if errors else "the workers were interrupted"}


def show(result: dict[str, Any]) -> None:
    graph = result["graph"]
    print(
        f"\n{result['model']}, hidden {result['hidden']}, on {result['dataset'] or 'a generated graph'}: "
        f"{graph['nodes']:,} nodes, {graph['edges']:,} edges, {graph['features']} features\n"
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
    print(*(f"  {title:<25}{text}" for title, text in rows.items()), sep="\n")
    print("For your own program, see docs/distributed.md.")
