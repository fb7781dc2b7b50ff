"""Supplies what PyG takes from its compiled extensions, where those are absent. `installation.py` installs it."""
