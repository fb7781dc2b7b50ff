"""GraphSAGE on sampled batches of a partition, on as many workers as were started. A restart resumes.

edgefuse partition Cora pieces/
torchrun --nproc-per-node 2 train.py pieces/ run/
"""

import argparse

import torch
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

import edgefuse.distributed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pieces", help="a partition's folder, with x, y, train_mask and val_mask")
parser.add_argument("run", help="the folder for checkpoints, the best model and the event log")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

edgefuse.patch()
data = edgefuse.distributed.load_partition(options.pieces)
loader = NeighborLoader(data, [10, 5], data.train_mask, batch_size=512, shuffle=True)
validation = NeighborLoader(data, [10, 5], data.val_mask, batch_size=512)
torch.manual_seed(0)
model = GraphSAGE(data.num_features, 64, num_layers=2, out_channels=int(data.y.max()) + 1, dropout=0.5)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)


def loss(batch: Data) -> torch.Tensor:
    out = model.train()(batch.x, batch.edge_index)[: batch.batch_size]
    return F.cross_entropy(out, batch.y[: batch.batch_size])


def hits(batch: Data) -> torch.Tensor:
    return (model.eval()(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size]


saving = {"checkpoints": options.run, "checkpoint_every": None, "checkpoint_seconds": 600}
with edgefuse.distributed.shard(loader, model, optimiser, **saving) as job:
    for epoch in job.epochs(options.epochs):
        for _ in job.steps():
            value = job.step(loss)
        accuracy = torch.cat(job.evaluate(hits, validation)).float().mean().item()
        job.keep_best(accuracy)
        if job.is_first:
            print(f"epoch {epoch}: loss {value:.6f}, accuracy {accuracy:.1%}", flush=True)
