"""An ordinary PyG script, which never imports edgefuse. It prints each model's loss at every step, as JSON."""

import json
import sys

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import EdgeConv, GCNConv, PNAConv
from torch_geometric.utils import degree

data, steps, width = Planetoid(sys.argv[1], sys.argv[2])[0], int(sys.argv[3]), int(sys.argv[4])
degrees = degree(data.edge_index[1], data.num_nodes, torch.long).bincount()
LAYERS = {
    "EdgeConv": lambda: EdgeConv(nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())),
    "PNA": lambda: PNAConv(
        width,
        width,
        ["mean", "min", "max"],
        ["identity", "amplification"],
        degrees,
        towers=4,
        divide_input=True,
    ),
    "GCN": lambda: GCNConv(width, width),
}


class Net(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.encoder, self.conv = nn.Linear(data.num_features, width), make()
        self.decoder = nn.Linear(width, int(data.y.max()) + 1)

    def forward(self, x, edge_index):
        x = functional.dropout(self.conv(self.encoder(x), edge_index).relu(), 0.5)
        return self.decoder(x)


losses = {name: [] for name in LAYERS}
for name, make in LAYERS.items():
    torch.manual_seed(0)
    model = Net(make)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.002)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(data.x, data.edge_index), data.y)
        loss.backward()
        optimiser.step()
        losses[name].append(loss.item())
print(json.dumps(losses))
