"""What the suites share in taking and showing figures."""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import edgefuse


def parser(description: str | None, graphs: Iterable[str]) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--graphs", nargs="+", default=list(graphs))
    options.add_argument("--json", type=Path, help="also write every figure to this file")
    return options


def is_tuning() -> bool:
    return any(kernel.origin == "racing" for layer in edgefuse.report().layers for kernel in layer.kernels)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def summarise(title: str, ratios: Iterable[float | None]) -> None:
    known = [ratio for ratio in ratios if ratio is not None]
    if known:
        mean = statistics.geometric_mean(known)
        print(f"{title}: geometric mean {mean:.2f}, {min(known):.2f} to {max(known):.2f}, {len(known)} cases")


def save(path: Path | None, cases: list[dict[str, Any]]) -> None:
    if path is not None:
        path.write_text(json.dumps(cases, indent=2) + "\n")
