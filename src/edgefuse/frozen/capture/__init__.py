"""Records one run of a model as a graph of the IR."""
