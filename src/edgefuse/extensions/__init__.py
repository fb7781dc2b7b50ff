"""Stand-ins for torch_scatter, torch_sparse and torch_cluster, for programs that lack them."""
