"""The profiler's own figures: its roofs against likwid-bench, ops against their roofs, verdicts, and its cost."""

import contextlib
import itertools
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable

import torch

import edgefuse
from benchmarks import programs, results
from edgefuse.machine import probe, roofs
from edgefuse.machine.sweep import Sweep

_PROGRAMS: dict[str, tuple[bool, Callable[[], programs.Program]]] = {
    "wide perceptron (compute)": (False, lambda: programs.perceptron(2048, 1024, 1)),
    "elementwise (memory)": (False, programs.elementwise),
    "tiny perceptron (overhead)": (False, lambda: programs.perceptron(4, 8, 4)),
    "transformer": (False, programs.transformer),
    "convolutional": (False, programs.convolutional),
    "stock gcn on Computers": (False, lambda: programs.gnn("Computers", "gcn", 32)),
    **{
        f"{kind} {hidden} on {graph}": (True, lambda case=(graph, kind, hidden): programs.gnn(*case))
        for graph, (kind, hidden) in itertools.product(
            ("Computers", "Tolokers", "arxiv-like"), (("gcn", 32), ("sage", 128), ("gat", 64))
        )
    },
    "gcn 32 on proteins-like": (True, lambda: programs.gnn("proteins-like", "gcn", 32)),
}


def _likwid(kernel: str, kilobytes: int, threads: int, unit: str) -> float:
    """The best of short runs, as our roofs are."""
    passes = max(2, (200_000 if "flops" in kernel else 4_000_000) // kilobytes)
    command = ["likwid-bench", "-t", kernel, "-W", f"N:{kilobytes}kB:{threads}", "-i", str(passes)]
    outputs = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(6))
    return max(float(re.findall(rf"{unit}:\s*([\d.]+)", output)[0]) for output in outputs) / 1e3


def _against_likwid() -> None:
    profile = probe.store(probe.probe(Sweep(roofs.FAMILIES), torch.device("cpu")))
    if not shutil.which("likwid-bench"):
        print("likwid-bench is not installed")
        return
    best = {(key.name, key.dtype or key.bytes): figure.best for key, figure in profile.figures.items()}
    vectors = "avx512" if "AVX-512" in profile.identity["name"] else "avx"
    results.print_heading("Roof", "likwid-bench kernel", "Theirs", "Ours", "Ratio")
    for title, ours, kernel, size, unit in (
        ("float32 FMA, GFLOP/s", best["fma", "float32"], f"peakflops_sp_{vectors}_fma", 32, "MFlops/s"),
        ("float64 FMA, GFLOP/s", best["fma", "float64"], f"peakflops_{vectors}_fma", 32, "MFlops/s"),
        ("Read of 512 KiB, GB/s", best["read", 512 << 10], f"load_{vectors}", 524, "MByte/s"),
        ("Read of 8 MiB, GB/s", best["read", 8 << 20], f"load_{vectors}", 8389, "MByte/s"),
        ("Read of 1 GiB, GB/s", best["read", 1 << 30], f"load_{vectors}", 1 << 20, "MByte/s"),
        ("Copy of 1 GiB, GB/s", best["copy", 1 << 30], f"copy_mem_{vectors}", 1 << 20, "MByte/s"),
    ):
        theirs = _likwid(kernel, size, profile.identity["cores"], unit)
        results.print_row(title, kernel, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}")
    print()


def _seconds(run: Callable[[], object], steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        run()
    return (time.perf_counter() - started) / steps


def main() -> None:
    parser = results.parser(__doc__, _PROGRAMS)
    parser.add_argument(
        "--stored", action="store_true", help="keep the stored profile, and skip likwid-bench"
    )
    options = parser.parse_args()
    cases = []
    if not options.stored:
        _against_likwid()
    results.print_heading("Program", "Step ms", "Verdict", "Highest op", "Of its roof", "Time added")
    for name in options.graphs:
        patched, build = _PROGRAMS[name]
        with edgefuse.patch() if patched else contextlib.nullcontext():
            run, _ = build()
            _seconds(run, 30 if patched else 2)
            steps = min(max(3, round(0.5 / _seconds(run, 2))), 300)
            ratios = []
            for _ in range(5):
                plain = _seconds(run, steps)
                with edgefuse.profile() as profile:
                    ratios.append(_seconds(run, steps) / plain)
        top = max(profile.ops, key=lambda op: op.of_roof or 0)
        added = statistics.median(ratios) - 1
        cells = (
            f"{profile.seconds * 1e3:.1f}",
            profile.bound,
            top.name,
            f"{top.of_roof:.0%}",
            f"{added:+.0%}",
        )
        results.print_row(name, *cells)
        cases.append({"program": name, "added": added} | profile.to_dict())
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
