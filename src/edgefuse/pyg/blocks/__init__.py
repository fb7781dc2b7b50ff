"""What fast paths are made of: the meaning of PyG's graph arguments, normalisation, projections and attention."""
