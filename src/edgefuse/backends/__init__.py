"""Back ends: each runs any program of the IR."""
