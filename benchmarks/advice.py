"""Each kind of advice: its prediction, beside what following it gains. Every run is a fresh process."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import edgefuse
from benchmarks import programs, results
from edgefuse.core import memory

_BUDGET = "1.3GB"


@dataclass(frozen=True)
class Case:
    kind: str  # of advice
    build: Callable[[str], programs.Program]  # takes the advice's change, or "" for the program before it
    patched: bool = False


_CASES = {
    "patch, GCN on Computers": Case("patch", lambda _: programs.gnn("Computers", "gcn", 128)),
    "patch, SAGE on arxiv-like": Case("patch", lambda _: programs.gnn("arxiv-like", "sage", 32)),
    "patch, GAT on Tolokers": Case("patch", lambda _: programs.gnn("Tolokers", "gat", 64)),
    "fallback, a hook on Computers": Case(
        "fallback", lambda change: programs.gnn("Computers", "gcn", 128, hooked=not change), patched=True
    ),
    "width 34, GCN on Tolokers": Case(
        "width",
        lambda change: programs.deep_gcn(int(re.findall(r"to (\d+)", change)[0]) if change else 34),
        patched=True,
    ),
    "bf16, elementwise": Case(
        "bf16", lambda change: programs.elementwise("bfloat16" if change else "float32")
    ),
    "threads, from one": Case("threads", lambda _: programs.perceptron(2048, 512, 2)),
    "huge pages, elementwise": Case("huge pages", lambda _: programs.elementwise()),
    f"rematerialise, to {_BUDGET}": Case("rematerialise", lambda _: programs.perceptron(100_000, 128, 8)),
}


def _child(name: str, change: str, profiled: bool) -> dict[str, Any]:
    case = _CASES[name]
    kind = case.kind
    if case.patched or (kind == "patch" and change):
        edgefuse.patch()
    if kind == "threads":
        torch.set_num_threads(int(re.findall(r"\d+", change)[0]) if change else 1)
    run, model = case.build(change)
    if kind == "rematerialise" and change:
        edgefuse.rematerialise(model, *re.findall(r'"([^"]+)"', change))
    started = time.perf_counter()
    times = []
    for count in range(60):
        run()
        if count > 3 and not results.is_tuning():
            break
        if time.perf_counter() - started > 10 or (count and not edgefuse.report().layers):
            break
    if profiled:
        with edgefuse.profile(memory_budget=_BUDGET if kind == "rematerialise" else None) as profile:
            while len(times) < 4 or time.perf_counter() < times[0] + 1:
                times.append(time.perf_counter())
                run()
        return next((item for item in profile.to_dict()["advice"] if item["kind"] == kind), {})
    memory.restart_peak()
    while len(times) < 3 or sum(times) < 1.5:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return {"seconds": statistics.median(times), "peak": memory.peak()}


def _run(case: str, change: str = "", profiled: bool = False) -> dict[str, Any]:
    environment = os.environ | dict(re.findall(r"(THP_\w+)=(\d)", change))
    command = [sys.executable, "-m", "benchmarks.advice", "child", json.dumps([case, change, profiled])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)


def main() -> None:
    options = results.parser(__doc__, _CASES).parse_args()
    cases = []
    results.print_heading(
        "Advice", "Predicted", "Measured", "Speed-up, predicted over measured", "Saving, the same"
    )
    for case in options.graphs:
        if not (item := _run(case, profiled=True)):
            results.print_row(case, "not given", "", "", "")
            continue
        before = _run(case)
        after = _run(case, item["change"])
        speed_up = before["seconds"] / after["seconds"]
        texts = [f"{item['speed_up']:.2f}x", f"{speed_up:.2f}x"]
        savings = [1 - 1 / item["speed_up"], 1 - 1 / speed_up]
        if item["bytes_saved"]:
            savings = [item["bytes_saved"], before["peak"] - after["peak"]]
            texts = [
                f"{text}, {saved / 1e6:,.0f} MB less" for text, saved in zip(texts, savings, strict=True)
            ]
        results.print_row(
            case, *texts, f"{item['speed_up'] / speed_up:.2f}", f"{savings[0] / savings[1]:.2f}"
        )
        cases.append({"case": case, "advice": item, "before": before, "after": after})
    results.save(options.json, cases)


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        print(json.dumps(_child(*json.loads(sys.argv[2]))))
    else:
        main()
