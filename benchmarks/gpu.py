"""The kernel, attention and epoch suites on a GPU, each beside its target. Exits with 1 if one is missed."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import results


def _suite(name: str, folder: Path, *arguments: str) -> list[dict[str, Any]]:
    path = folder / f"{name}.json"
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", "--json", path, *arguments], check=True)
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--graphs", nargs="+", help="the same for every suite")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="a folder for every figure")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    shared = ["--device", options.device, *(["--graphs", *options.graphs] if options.graphs else [])]
    kernels, attention = (_suite(name, options.out, *shared) for name in ("kernels", "attention"))
    epochs = _suite("epochs", options.out, *shared, "--peers", "stock", "csr")
    both = [case["runs"] for case in attention if case["runs"]["stock"]]
    targets = {
        "SpMM over torch's CSR product": ([c["seconds"]["torch"] / c["seconds"]["sum"] for c in kernels], 1),
        "Attention over stock": (results.speed_ups(attention, "stock", "run"), 3),
        "Attention, stock's memory over ours": ([r["stock"]["peak"] / r["run"]["peak"] for r in both], 5),
        "Epochs over stock": (results.speed_ups(epochs, "stock", "run"), 2),
    }
    card = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"\nOn {card}, with torch {torch.__version__}:")
    results.print_heading("Ratio", "Geometric mean", "Least", "Target")
    missed = False
    for title, (ratios, target) in targets.items():
        mean = statistics.geometric_mean(ratios)
        missed |= mean < target
        verdict = f"{target}x, missed" if mean < target else f"{target}x"
        results.print_row(title, f"{mean:.2f}x", f"{min(ratios):.2f}x", verdict)
    sys.exit(missed)


if __name__ == "__main__":
    main()
