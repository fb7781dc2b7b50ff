"""The training runs that the demo and the benchmarks measure."""
