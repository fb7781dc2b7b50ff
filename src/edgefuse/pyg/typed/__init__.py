"""PyG's modules for typed graphs that pass no messages themselves, and so need hooks of their own."""
