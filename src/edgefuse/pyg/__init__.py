"""The patch for PyTorch Geometric."""
