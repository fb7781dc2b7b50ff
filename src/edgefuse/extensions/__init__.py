"""Stand-ins for torch_scatter, torch_sparse and torch_cluster, which a patched program imports where they are absent."""
