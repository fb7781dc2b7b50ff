"""Training on several workers, on a whole graph or on batches. The names in `__all__` are its whole public API."""

from edgefuse.distributed.data.folder import partition
from edgefuse.distributed.data.stored_rows import load_partition
from edgefuse.distributed.startup import shard

__all__ = ["load_partition", "partition", "shard"]
