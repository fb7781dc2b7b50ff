"""Attention suite: 4 heads of 16 and then one head, against stock PyG and, if given, DGL."""

import itertools

from benchmarks import results
from benchmarks.contender import check_losses, measure
from benchmarks.models import ATTENTION

_HIDDEN = 64


def main() -> None:
    parser = results.parser(__doc__, ("Computers", "Tolokers", "arxiv-like"), devices=True)
    parser.add_argument("--models", nargs="+", default=list(ATTENTION), help="also gated, appnp and lightgcn")
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    options = parser.parse_args()
    cases = []
    if options.dgl and options.device != "cpu":
        parser.error("DGL is timed on the CPU only")
    results.print_heading(
        "Graph", "Model", "Stock", "DGL", "`edgefuse run`", "Over stock", "Peak MB, stock / ours"
    )
    for graph, model in itertools.product(options.graphs, options.models):
        peers = ("stock", "dgl") if options.dgl and model in ("gat", "gatv2") else ("stock",)
        runs = measure((*peers, "run"), graph, model, _HIDDEN, options.device, options.dgl)
        check_losses(runs)
        cases.append({"graph": graph, "model": model, "runs": runs})
        times = (results.milliseconds(runs[name]) if name in runs else "" for name in ("stock", "dgl", "run"))
        ratio = "".join(f"{ratio:.1f}x" for ratio in results.speed_ups(cases[-1:], "stock", "run"))
        results.print_row(graph, model, *times, ratio, results.peaks(runs["stock"], runs["run"]))
        results.save(options.json, cases)
    print()
    for peer in ("stock", "dgl"):
        results.summarise(f"Speed-up over {peer}", results.speed_ups(cases, peer, "run"))


if __name__ == "__main__":
    main()
