"""A small training script, with places at which a test can interrupt it."""

import os

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from edgefuse.distributed import shard


def small_graph():
    generator = torch.Generator().manual_seed(0)
    x, edge_index = torch.randn(40, 4, generator=generator), torch.randint(40, (2, 150), generator=generator)
    return Data(x, edge_index, y=x[:, :2].clone(), train_mask=torch.arange(40) % 2 == 0)


class Script:
    def __init__(self, folder, data=None, kind=torch.optim.Adam, lr=0.05, gamma=0.5, hidden=4, **options):
        """It has no scheduler if `gamma` is None."""
        torch.manual_seed(0)
        self.folder, self.data, self.model = folder, data or small_graph(), GCN(4, hidden, 2, 2)
        self.optimiser = kind(self.model.parameters(), lr=lr)
        self.also = [torch.optim.lr_scheduler.StepLR(self.optimiser, 2, gamma)] if gamma else []
        self.options = {"mesh": f"{os.environ.get('WORLD_SIZE', 1)}x1", "also": self.also} | options

    def start(self):
        return shard(self.data, self.model, self.optimiser, checkpoints=self.folder, **self.options)

    def loss(self, data):
        return (self.model(data.x, data.edge_index) - data.y)[data.train_mask].square().mean()

    def run(self, steps, at=lambda place, step: None):
        """The steps that it took. It breaks where `at` returns True."""
        taken = []
        with self.start() as job:
            for step in job.steps(steps):
                job.step(lambda data, step=step: (at("in step", step), self.loss(data))[1])
                taken.append(step)
                if at("after step", step):
                    break
                job.evaluate(lambda data, step=step: at("in evaluate", step))
                for scheduler in self.also:
                    scheduler.step()
                if at("end", step):
                    break
        return taken

    def weights(self):
        return torch.cat([each.detach().flatten() for each in self.model.parameters()]).tolist()


def uninterrupted(steps, **options):
    script = Script(None, **options)
    script.run(steps)
    return script.weights()


def names_in(folder):
    return sorted(path.name.removesuffix(".safetensors") for path in folder.glob("*.safetensors"))
