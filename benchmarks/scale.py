"""Scale: peak memory and time per edge, on reddit-size and on a tenth of its nodes and edges."""

from benchmarks import results
from benchmarks.contender import measure


def main() -> None:
    parser = results.parser(__doc__, ("reddit-tenth", "reddit-size"), devices=True)
    parser.add_argument("--models", nargs="+", default=["gcn", "sage"])
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    cases = []
    results.print_heading("Graph", "Model", "Epoch s", "ns an edge", "First epoch s", "Process peak GB")
    for model in options.models:
        for graph in options.graphs:
            run = measure(["run"], graph, model, options.hidden, options.device)["run"]
            cases.append({"graph": graph, "model": model, "run": run})
            cells = ["out of memory"]
            if run is not None:
                cells = [f"{run['seconds']:.2f}", f"{run['seconds'] / run['edges'] * 1e9:.1f}"]
                cells += [f"{run['warm_up'][0]:.1f}", f"{run['process_peak'] / 1e9:.1f}"]
            results.print_row(graph, f"{model} {options.hidden}", *cells)
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
