"""Does once, in the process that workers are forked from, the importing and compiling that each would repeat."""

import torch

from tests.distributed import models
from tests.pyg import catalogue  # noqa: F401

torch.set_num_threads(1)
for kind in ("gcn", "sage", "gat"):
    models.sharded_losses(kind, models.graph(), 1, 0.5)
