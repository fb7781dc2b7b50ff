"""The command-line options, tuning loop and table output that the suites share."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import edgefuse
from edgefuse.machine.probe import own_device

_MAX_TUNING_CALLS = 100


def parser(description: str | None, graphs: Iterable[str], devices: bool = False) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--graphs", nargs="+", default=list(graphs))
    options.add_argument("--json", type=Path, help="also write every figure to this file")
    if devices:
        options.add_argument("--device", default="cpu", type=_device, help="cpu, or a GPU such as cuda")
    return options


def _device(name: str) -> str:
    try:
        return str(own_device(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def is_tuning() -> bool:
    return any(kernel.origin == "racing" for layer in edgefuse.report().layers for kernel in layer.kernels)


def until_tuned(call: Callable[[], object]) -> None:
    edgefuse.report(reset=True)
    for count in range(_MAX_TUNING_CALLS):
        call()
        if count > 3 and not is_tuning():
            break


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def milliseconds(run: dict[str, Any] | None) -> str:
    return "out of memory" if run is None else f"{run['seconds'] * 1e3:,.{int(run['seconds'] < 0.1)}f}"


def peaks(*runs: dict[str, Any] | None) -> str:
    return " / ".join(f"{run['peak'] / 1e6:,.0f}" if run else "-" for run in runs)


def speed_ups(cases: list[dict[str, Any]], peer: str, ours: str) -> list[float]:
    """A peer that ran out of memory is left out."""
    return [
        case["runs"][peer]["seconds"] / case["runs"][ours]["seconds"]
        for case in cases
        if case["runs"].get(peer)
    ]


def summarise(title: str, ratios: Iterable[float | None]) -> None:
    known = [ratio for ratio in ratios if ratio is not None]
    if known:
        mean = statistics.geometric_mean(known)
        print(f"{title}: geometric mean {mean:.2f}, {min(known):.2f} to {max(known):.2f}, {len(known)} cases")


def save(path: Path | None, cases: list[dict[str, Any]]) -> None:
    if path is not None:
        path.write_text(json.dumps(cases, indent=2) + "\n")
