"""Epoch suite: full-batch training, patched against stock PyG on edge_index and on CSR."""

import itertools
import math
from typing import Any

from benchmarks import graphs, results
from benchmarks.contender import check_losses, measure


def _ratios(runs: dict[str, Any]) -> dict[str, float | None]:
    ours, stock = runs["edgefuse"], runs["stock"]
    check_losses(runs)
    excess = [seconds - ours["seconds"] for seconds in ours["warm_up"]]
    return {
        "stock": stock and stock["seconds"] / ours["seconds"],
        "csr": runs["csr"] and runs["csr"]["seconds"] / ours["seconds"],
        "first": stock and excess[0] / stock["seconds"],
        "warm-up": stock and sum(excess) / stock["seconds"],
    }


def main() -> None:
    parser = results.parser(__doc__, ("Computers", "Tolokers", "arxiv-like", "proteins-like"))
    parser.add_argument("--models", nargs="+", default=["gcn", "sage"])
    parser.add_argument("--hidden", nargs="+", type=int, default=[32, 128])
    options, cases = parser.parse_args(), []
    for name in options.graphs:
        graphs.labelled(name)  # generated or processed once, outside every contender
    results.print_heading(
        "Graph",
        "Model",
        "Stock ms",
        "CSR ms",
        "Ours ms",
        "vs stock",
        "vs CSR",
        "Start-up",
        "Peak MB, stock / CSR / ours",
    )
    for graph, model, hidden in itertools.product(options.graphs, options.models, options.hidden):
        runs = {name: measure(name, graph, model, hidden) for name in ("stock", "csr", "edgefuse")}
        ratios = _ratios(runs)
        cases.append({"graph": graph, "model": model, "hidden": hidden, "runs": runs, "ratios": ratios})
        results.print_row(
            graph,
            f"{model} {hidden}",
            *(f"{run['seconds'] * 1e3:,.0f}" if run else "out of memory" for run in runs.values()),
            *("" if ratios[name] is None else f"{ratios[name]:.1f}x" for name in ("stock", "csr")),
            "" if ratios["first"] is None else f"{ratios['first']:.2f}",
            " / ".join(f"{run['peak'] / 1e6:,.0f}" if run else "-" for run in runs.values()),
        )
    print()
    for title, name in (
        ("Speed-up over stock", "stock"),
        ("Speed-up over stock CSR", "csr"),
        ("Start-up (patching, preparing, compiling), in stock epochs", "first"),
    ):
        results.summarise(title, (case["ratios"][name] for case in cases))
    with_tuning = [case["ratios"]["warm-up"] for case in cases if case["ratios"]["warm-up"] is not None]
    print(f"Start-up and all tuning, in stock epochs: at most {max(with_tuning, default=math.nan):.2f}")
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
