"""Kernels for GPUs, as Triton source that is generated from the IR. Only `compiler` imports Triton."""
