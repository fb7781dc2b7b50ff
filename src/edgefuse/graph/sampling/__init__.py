"""Neighbour sampling, with the draws and the numbering of pyg-lib. `hops.sample` is the way in."""
