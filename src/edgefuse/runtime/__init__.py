"""Executors, which run a graph of the IR: eagerly, under torch.compile, sharded or into a plan."""
