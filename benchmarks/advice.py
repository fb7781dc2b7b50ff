"""Each kind of advice: its prediction, beside what following it gains. Every run is a fresh process."""

import ast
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
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

import edgefuse
from benchmarks import graphs, programs, results
from edgefuse.core import memory

_BUDGET = "1.3GB"


@dataclass(frozen=True)
class Case:
    kind: str  # of advice
    build: Callable[[str], programs.Program]  # takes the advice's change, or "" for the program before it
    patched: bool = False
    threads: int | None = None  # before the change


class _Rows(Dataset):
    def __init__(self, count: int) -> None:
        self._rows = torch.randn(count, 64)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: int) -> torch.Tensor:
        return self._rows[at]


class _Files(_Rows):
    def __init__(self) -> None:
        super().__init__(512)

    def __getitem__(self, at: int) -> torch.Tensor:
        time.sleep(0.001)
        return self._rows[at]


class _Decoded(_Rows):
    def __init__(self) -> None:
        super().__init__(8192)

    def __getitem__(self, at: int) -> torch.Tensor:
        sum(range(5000))
        return self._rows[at]


def _options_in(change: str) -> dict[str, Any]:
    found = re.findall(r"(num_workers|persistent_workers|batch_size|num_neighbors)=(\w+|\[.*?\])", change)
    return {name: ast.literal_eval(value) for name, value in found}


def _over_batches(model: nn.Module, loader: DataLoader, loss_of: Callable[[Any], Any]) -> programs.Program:
    optimiser = torch.optim.Adam(model.parameters())

    def epoch() -> None:
        for batch in loader:
            optimiser.zero_grad()
            loss_of(batch).backward()
            optimiser.step()

    return epoch, model


def _epoch(dataset: Dataset, batch_size: int, width: int, change: str, **options: int) -> programs.Program:
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 8)
    )
    loader = DataLoader(dataset, **{"batch_size": batch_size} | options | _options_in(change))
    return _over_batches(model, loader, lambda batch: model(batch).square().mean())


def _sampled_epoch(change: str) -> programs.Program:
    data = Data(**vars(graphs.labelled("arxiv-like")))
    options = {"num_neighbors": [15, 10, 5]} | _options_in(change)
    loader = NeighborLoader(data, input_nodes=torch.arange(4096), batch_size=512, **options)
    model = GraphSAGE(data.num_features, 128, 3, 40)
    return _over_batches(model, loader, lambda batch: model(batch.x, batch.edge_index)[:512].square().mean())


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
    "threads, from one": Case("threads", lambda _: programs.perceptron(2048, 512, 2), threads=1),
    "huge pages, elementwise": Case("huge pages", lambda _: programs.elementwise()),
    "workers, for files": Case("workers", lambda change: _epoch(_Files(), 16, 64, change)),
    "workers, none for rows in memory": Case(
        "workers", lambda change: _epoch(_Rows(256), 32, 64, change, num_workers=2)
    ),
    "batch size, from 8": Case("batch size", lambda change: _epoch(_Rows(4096), 8, 64, change)),
    "threads, beside a worker": Case(
        "threads", lambda change: _epoch(_Decoded(), 256, 1024, change, num_workers=1)
    ),
    "fan-out, SAGE on arxiv-like": Case("fan-out", lambda change: _sampled_epoch(change), patched=True),
    f"rematerialise, to {_BUDGET}": Case("rematerialise", lambda _: programs.perceptron(100_000, 128, 8)),
}


def _child(name: str, change: str, profiled: bool) -> dict[str, Any]:
    case = _CASES[name]
    kind = case.kind
    if case.patched or (kind == "patch" and change):
        edgefuse.patch()
    if threads := int(re.findall(r"\d+", change)[0]) if kind == "threads" and change else case.threads:
        torch.set_num_threads(threads)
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
    results.print_heading("Advice", "Predicted for a long run", "Measured", "Inside")
    for case in options.graphs:
        if not (item := _run(case, profiled=True)):
            results.print_row(case, "not given", "", "")
            continue
        before = _run(case)
        after = _run(case, item["change"])
        speed_up = before["seconds"] / after["seconds"]
        low, high = item["long_run_range"]
        texts = [f"{low:g}x to {high:g}x", f"{speed_up:.2f}x"]
        if item["bytes_saved"]:
            savings = [item["bytes_saved"], before["peak"] - after["peak"]]
            texts = [
                f"{text}, {saved / 1e6:,.0f} MB less" for text, saved in zip(texts, savings, strict=True)
            ]
        results.print_row(case, *texts, "yes" if low <= speed_up <= high else "no")
        cases.append({"case": case, "advice": item, "before": before, "after": after})
    results.save(options.json, cases)


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        print(json.dumps(_child(*json.loads(sys.argv[2]))))
    else:
        main()
