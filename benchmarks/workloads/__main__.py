"""Workload suite: whole training steps under a bare patch(), against stock PyG and torch.compile."""

import argparse
import itertools
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch_geometric.typing

from benchmarks import results
from benchmarks.contender import check_losses, in_dgl
from benchmarks.turns import Contender, take_turns
from benchmarks.workloads import CASES, GROUPS, molecules, sampled, virtual_nodes

_TITLES = {"stock": "Stock", "compile": "torch.compile", "dgl": "DGL", "patch": "`patch()`"}
_TOLERANCE = 1e-3
_BF16_TOLERANCE = 2e-2
_MOLECULES_TOLERANCE = 1e-2  # weights one ulp away move stock's own third loss by 3e-3
_OTHER_BATCHES_TOLERANCE = 0.1  # on several threads pyg-lib's typed batches vary from run to run


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", default=list(GROUPS), choices=[*GROUPS, *CASES], help="groups or single cases"
    )
    parser.add_argument("--peers", nargs="*", default=["stock", "compile"], choices=["stock", "compile"])
    parser.add_argument("--dgl", metavar="PYTHON", help="an interpreter that has DGL, for the sampled group")
    parser.add_argument(
        "--steps",
        type=int,
        help="take just so many steps and time the later half, without waiting for tuning",
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error(f"--steps is {options.steps}, but the first step only warms up; pass 2 or more")
    return options


def _measure(name: str, contenders: list[str], options: argparse.Namespace) -> dict[str, Any]:
    """Each contender's figures. torch.compile has none where it fails, as it does on second derivatives."""
    runs = {}
    processes = {}
    with ExitStack() as stack:
        for contender in (each for each in contenders if each != "dgl"):
            if contender != "patch" and name in sampled.CASES and not torch_geometric.typing.WITH_PYG_LIB:
                print(f"{_TITLES[contender]} cannot run {name} without pyg-lib", file=sys.stderr)
                continue
            arguments = ["-m", "benchmarks.workloads.process", contender, name, str(options.steps or 0)]
            processes[contender] = Contender(arguments, stack)
        take_turns(list(processes.values()))
        for contender, process in processes.items():
            try:
                runs[contender] = process.result()
            except RuntimeError as error:
                if contender != "compile":
                    raise
                print(f"torch.compile fails on {name}: {str(error).splitlines()[-1]}", file=sys.stderr)
    if "dgl" in contenders and name in sampled.CASES:
        runs["dgl"] = in_dgl(options.dgl, "dgl_sampled.py", sampled.GRAPH, name)
    return runs


def _tolerance(name: str) -> float:
    if name == "sampled-typed":
        return _OTHER_BATCHES_TOLERANCE
    if name in molecules.CASES | virtual_nodes.CASES:
        return _MOLECULES_TOLERANCE
    return _BF16_TOLERANCE if name.endswith("bf16") else _TOLERANCE


def _check(runs: dict[str, Any], tolerance: float) -> None:
    """The losses alone would prove little where embeddings start near zero, as LightGCN's and DistMult's do."""
    check_losses(runs, tolerance)
    norms = [runs[name]["first_gradient_norm"] for name in ("stock", "patch") if runs.get(name)]
    assert len(norms) < 2 or math.isclose(*norms, rel_tol=tolerance), f"the gradients' norms differ: {norms}"


def steps_to_repay(run: dict[str, Any], stock: dict[str, Any]) -> float:
    """The number of steps from which on a run, with its patching, compiling and tuning, is not behind stock."""
    gain = stock["seconds"] - run["seconds"]
    if gain <= 0:
        return math.inf
    lags = list(itertools.accumulate(seconds - stock["seconds"] for seconds in run["warm_up"]))
    if lags[-1] > 0:
        return len(lags) + math.ceil(lags[-1] / gain)
    return 1 + max((count for count, lag in enumerate(lags, 1) if lag > 0), default=0)


def _print_case(case: dict[str, Any], peers: list[str]) -> None:
    runs = case["runs"]
    contenders = [*peers, "patch"]
    times = [results.milliseconds(runs[name]) if name in runs else "-" for name in contenders]
    ratios = [
        f"{runs[peer]['seconds'] / runs['patch']['seconds']:.2f}x"
        if runs.get(peer) and runs["patch"]
        else "-"
        for peer in peers
    ]
    repaid = [
        str(steps_to_repay(runs[name], runs["stock"])).replace("inf", "never")
        if runs.get(name) and runs.get("stock")
        else "-"
        for name in contenders
        if name not in ("stock", "dgl")
    ]
    peaks = results.peaks(*(runs.get(name) for name in contenders if name != "dgl"))
    results.print_row(case["group"], case["case"], *times, *ratios, peaks, " / ".join(repaid))


def _summarise(group: str, cases: list[dict[str, Any]], peers: list[str]) -> None:
    cases = [case for case in cases if case["group"] == group and case["runs"]["patch"]]
    for peer in peers:
        if ratios := results.speed_ups(cases, peer, "patch"):
            names = [case["case"] for case in cases if case["runs"].get(peer)]
            least = names[ratios.index(min(ratios))]
            results.summarise(f"{group}, over {_TITLES[peer]} (least on {least})", ratios)
    pairs = [(case["runs"]["patch"], case["runs"].get("stock")) for case in cases]
    shares = [ours["peak"] / stock["peak"] for ours, stock in pairs if stock]
    results.summarise(f"{group}, share of stock's peak memory", shares)


def main() -> None:
    options = _options()
    with_memory = [*options.peers, "patch"]
    options.peers += ["dgl"] if options.dgl else []
    contenders = [*options.peers, "patch"]
    results.print_heading(
        "Group",
        "Case",
        *(_TITLES[name] for name in contenders),
        *(f"Over {_TITLES[peer]}" for peer in options.peers),
        f"Peak MB, {' / '.join(with_memory)}",
        f"Steps to repay, {' / '.join(name for name in with_memory if name != 'stock')}",
    )
    cases = []
    failed = []
    for group, names in GROUPS.items():
        for name in (each for each in names if group in options.cases or each in options.cases):
            runs = _measure(name, contenders, options)
            try:
                _check(runs, _tolerance(name))
            except AssertionError as error:
                print(f"{name} fails its check, as {error}", file=sys.stderr)
                failed.append(name)
                continue
            cases.append({"group": group, "case": name, "runs": runs})
            _print_case(cases[-1], options.peers)
            results.save(options.json, cases)
    print()
    for group in GROUPS:
        _summarise(group, cases, options.peers)
    if failed:
        sys.exit(f"These differ from stock, and are in none of the figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
