"""Neighbour sampling, with pyg-lib's random draws and node numbering. The entry point is `hops.sample`."""
