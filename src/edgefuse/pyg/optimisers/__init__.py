"""The steps of torch's optimisers that run on our kernels while PyG is patched, with stock's bits."""
