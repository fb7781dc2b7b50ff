"""Data parallel training on the batches of a loader: each worker samples and trains on some parts of each batch."""
