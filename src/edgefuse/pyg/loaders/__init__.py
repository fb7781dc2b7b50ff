"""PyG's neighbour loaders on our sampler. `hooks.install` puts it in place."""
