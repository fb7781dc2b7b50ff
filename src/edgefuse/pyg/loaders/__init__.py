"""PyG's neighbour loaders and HGTLoader on our samplers. `installation.py` and `hgt.py` put them in place."""
