"""What each measure contributes: epochs under `edgefuse run`, with one measure turned off at a time."""

import statistics

from benchmarks import results
from benchmarks.contender import MEASURES, measure

_CASES = (
    "Cora:gcn:32",
    "Computers:sage:128",
    "Tolokers:gcn:128",
    "arxiv-like:gcn:32",
    "proteins-like:sage:32",
)


def _seconds(case: str, rounds: int) -> dict[str, list[float]]:
    """By the measure that is off. Runs with all on open and close each round, since every ratio rests on them."""
    graph, model, hidden = case.split(":")
    seconds: dict[str, list[float]] = {name: [] for name in ("", *MEASURES)}
    for name in ("", *(*MEASURES, "") * rounds):
        seconds[name].append(measure("run", graph, model, int(hidden), without=name)["seconds"])
    return seconds


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--cases", nargs="+", default=list(_CASES), metavar="GRAPH:MODEL:HIDDEN")
    parser.add_argument("--rounds", type=int, default=3, help="of which each figure is the median")
    options, cases = parser.parse_args(), []
    results.print_heading("Epoch time without", *MEASURES)
    for case in options.cases:
        seconds = _seconds(case, options.rounds)
        whole = statistics.median(seconds[""])
        ratios = {name: statistics.median(seconds[name]) / whole for name in MEASURES}
        cases.append({"case": case, "seconds": seconds, "ratios": ratios})
        results.print_row(case.replace(":", " "), *(f"{ratio:.2f}x" for ratio in ratios.values()))
        results.save(options.json, cases)
    means = (statistics.geometric_mean(case["ratios"][name] for case in cases) for name in MEASURES)
    results.print_row("Geometric mean", *(f"{mean:.2f}x" for mean in means))


if __name__ == "__main__":
    main()
