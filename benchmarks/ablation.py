"""What each measure contributes: epochs under `edgefuse run`, with one measure turned off at a time."""

import statistics

from benchmarks import results
from benchmarks.contender import MEASURES, measure

_CASES = ("Computers:sage:128", "Tolokers:gcn:128", "arxiv-like:gcn:32", "proteins-like:sage:32")


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--cases", nargs="+", default=list(_CASES), metavar="GRAPH:MODEL:HIDDEN")
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {name: [] for name in ("", *MEASURES)}
    for case in options.cases:
        graph, model, hidden = case.split(":")
        for name, times in seconds.items():
            times.append(measure("run", graph, model, int(hidden), without=name)["seconds"])
    results.print_heading(
        "Epoch time without", *(case.replace(":", " ") for case in options.cases), "Geometric mean"
    )
    for name in MEASURES:
        ratios = [slow / fast for slow, fast in zip(seconds[name], seconds[""], strict=True)]
        results.print_row(name, *(f"{ratio:.2f}x" for ratio in (*ratios, statistics.geometric_mean(ratios))))
    results.save(options.json, [seconds])


if __name__ == "__main__":
    main()
