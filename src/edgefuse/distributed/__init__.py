"""Full-graph training on several workers. The names in `__all__` are its whole public API."""

from edgefuse.distributed.data.folder import partition
from edgefuse.distributed.startup import shard

__all__ = ["partition", "shard"]
