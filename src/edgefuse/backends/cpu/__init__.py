"""The generated CPU kernels."""
