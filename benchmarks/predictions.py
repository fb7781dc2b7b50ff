"""The gain that a profile predicts for the patch, against the gain that is measured, on every workload.

A case trains stock under the profiler, and then patched for as many steps, each in a process of its own. The
*whole run* is those steps, with patching and compiling. The patched case then trains on, for the gain of a *long run*.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch_geometric.typing

import edgefuse
from benchmarks import results
from benchmarks.workloads import CASES, GROUPS, sampled

# The costs in `profiler/advice/patch*.py` were fitted to every other case of each group, and the rest were held out.
# No factor was fitted to the edge matrices, but their rules were written with those cases in view.
# The ranges' upper ends, and the costs of products, attention and starting a sampler, were set with all in view.
_NEVER_FITTED = ("edge-matrices", "other-models", "research-code", "geometric", "point-clouds")
FITTED = frozenset(
    name for title, group in GROUPS.items() if title not in _NEVER_FITTED for name in list(group)[::2]
)
_MIN_STEPS = 3
_RECORDED_STEPS = 2  # the profiler slows the first ones
_MIN_LATER_STEPS = 10
_MIN_LATER_SECONDS = 1.5
_MAX_LATER_SECONDS = 5
_NO_GAIN = (1 / 1.15, 1.15)  # what a profile says by giving no advice


def _timed(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def _stock(name: str, seconds: float) -> dict[str, Any]:
    step = CASES[name]()
    times: list[float] = []
    with edgefuse.profile() as profile:
        while len(times) < _MIN_STEPS or sum(times) < seconds:
            times.append(_timed(step))
            profile.step()
    found = profile.to_dict()
    return {
        "steps": len(times),
        "run": sum(times) * (1 - found["profiler_share"]),
        "step": statistics.median(times[_RECORDED_STEPS:]),
        "unexplained": next(phase.share for phase in profile.phases if phase.name == "unexplained"),
        "advice": next((item for item in found["advice"] if item["kind"] == "patch"), None),
    }


def _patched(name: str, steps: int) -> dict[str, Any]:
    step = CASES[name]()
    run = _timed(edgefuse.patch) + sum(_timed(step) for _ in range(steps))
    later = [_timed(step)]
    while sum(later) < (_MAX_LATER_SECONDS if len(later) < _MIN_LATER_STEPS else _MIN_LATER_SECONDS):
        later.append(_timed(step))
    return {"run": run, "step": statistics.median(later[len(later) // 2 :])}


def _in_own_process(function: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """It is forked from one that has imported only torch and PyG, which saves most of the suite's time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch_geometric"])
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *arguments).result()


def _measure(name: str, seconds: float) -> dict[str, Any]:
    stock = _in_own_process(_stock, name, seconds)
    patched = _in_own_process(_patched, name, stock["steps"])
    case = {"case": name, "is_fitted": name in FITTED, "stock": stock, "patched": patched}
    for kind, field in (("run", "speed_up_range"), ("step", "long_run_range")):
        low, high = stock["advice"][field] if stock["advice"] else _NO_GAIN
        gain = stock[kind] / patched[kind]
        case[kind] = {"low": low, "high": high, "gain": gain, "is_inside": low <= gain <= high}
    return case


def _print_case(case: dict[str, Any]) -> None:
    cells = []
    for each in (case["run"], case["step"]):
        predicted = f"{each['low']:g}x to {each['high']:g}x" if case["stock"]["advice"] else "no advice"
        cells += [predicted, f"{each['gain']:.2f}x" + ("" if each["is_inside"] else ", outside")]
    stock = case["stock"]
    use = "fitted" if case["is_fitted"] else "held out"
    results.print_row(case["case"], use, stock["steps"], *cells, f"{stock['unexplained']:.1%}")


def summarise(cases: list[dict[str, Any]]) -> None:
    for title, kind in (("Whole run", "run"), ("Long run", "step")):
        for use, is_fitted in (("fitted", True), ("held out", False)):
            if found := [case[kind] for case in cases if case["is_fitted"] == is_fitted]:
                inside = sum(each["is_inside"] for each in found)
                width = statistics.median(each["high"] / each["low"] for each in found)
                print(f"{title}, {use}: {inside} of {len(found)} inside; the median range spans {width:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", default=list(GROUPS), choices=[*GROUPS, *CASES], help="groups or single cases"
    )
    parser.add_argument(
        "--seconds", type=float, default=20, help="for which stock trains, in three steps or more"
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    results.print_heading(
        "Case",
        "Use",
        "Steps",
        "Whole run, predicted",
        "Measured",
        "Long run, predicted",
        "Measured",
        "Unexplained",
    )
    cases = []
    for group, names in GROUPS.items():
        for name in (name for name in names if group in options.cases or name in options.cases):
            if name in sampled.CASES and not torch_geometric.typing.WITH_PYG_LIB:
                print(f"Stock cannot run {name} without pyg-lib", file=sys.stderr)
                continue
            cases.append(_measure(name, options.seconds))
            _print_case(cases[-1])
            results.save(options.json, cases)
    print()
    summarise(cases)


if __name__ == "__main__":
    main()
