"""Epoch suite: full-batch training, against stock PyG on edge_index and on CSR, torch.compile and DGL."""

import itertools
import math

from benchmarks import results
from benchmarks.contender import check_losses, measure

_TITLES = {"stock": "Stock", "csr": "Stock CSR", "compile": "torch.compile", "dgl": "DGL"}


def main() -> None:
    parser = results.parser(__doc__, ("Computers", "Tolokers", "arxiv-like", "proteins-like"), devices=True)
    parser.add_argument("--models", nargs="+", default=["gcn", "sage"])
    parser.add_argument("--hidden", nargs="+", type=int, default=[32, 128])
    parser.add_argument("--peers", nargs="*", default=["stock", "csr", "compile"], choices=list(_TITLES)[:3])
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    options = parser.parse_args()
    cases = []
    if options.dgl and options.device != "cpu":
        parser.error("DGL is timed on the CPU only")
    peers = [*options.peers, *(["dgl"] if options.dgl else [])]
    results.print_heading(
        "Graph", "Model", *map(_TITLES.get, peers), "`edgefuse run`", "`patch()`", "Peak MB, stock / ours"
    )
    for graph, model, hidden in itertools.product(options.graphs, options.models, options.hidden):
        runs = measure((*peers, "run", "patch"), graph, model, hidden, options.device, options.dgl)
        check_losses(runs)
        cases.append({"graph": graph, "model": model, "hidden": hidden, "runs": runs})
        times = (results.milliseconds(run) for run in runs.values())
        results.print_row(graph, f"{model} {hidden}", *times, results.peaks(runs.get("stock"), runs["run"]))
        results.save(options.json, cases)
    print()
    for ours, peer in itertools.product(("run", "patch"), peers):
        results.summarise(f"{ours} over {_TITLES[peer]}", results.speed_ups(cases, peer, ours))
    for title, epochs in (
        ("Patching, preparing and compiling", slice(1)),
        ("The same with all tuning", slice(None)),
    ):
        excess = [
            sum(seconds - ours["seconds"] for seconds in ours["warm_up"][epochs]) / stock["seconds"]
            for stock, ours in ((case["runs"].get("stock"), case["runs"]["patch"]) for case in cases)
            if stock
        ]
        print(f"{title}, in stock epochs: at most {max(excess, default=math.nan):.2f}")


if __name__ == "__main__":
    main()
