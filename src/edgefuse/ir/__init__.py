"""The graph IR: its values, the table of elementwise ops, kernels, derivatives and costs."""
