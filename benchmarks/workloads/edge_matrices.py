"""Layers in which each edge has a matrix of its own: Gilmer and others' MPNN, and Monti and others' MoNet."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GMMConv, NNConv, Set2Set, global_mean_pool

from benchmarks.workloads import shapes
from benchmarks.workloads.molecules import Molecules, bonded_molecule, conformer, train
from benchmarks.workloads.training import Workload, endless, training

ATOM_FEATURES = 11
EDGE_FEATURES = 5


def _with_features(all_pairs: bool) -> Data:
    shape = conformer() if all_pairs else bonded_molecule()
    return Data(
        x=torch.rand(shape.num_nodes, ATOM_FEATURES),
        edge_index=shape.edge_index,
        edge_attr=torch.rand(shape.num_edges, EDGE_FEATURES),
        y=torch.randn(1, 1),
    )


class MPNN(nn.Module):
    """With the sizes of PyG's example on QM9: three rounds of one NNConv and a GRU, and then Set2Set."""

    def __init__(self, width: int = 64, hidden: int = 128) -> None:
        super().__init__()
        self.encoder = nn.Linear(ATOM_FEATURES, width)
        matrices = nn.Sequential(
            nn.Linear(EDGE_FEATURES, hidden), nn.ReLU(), nn.Linear(hidden, width * width)
        )
        self.conv = NNConv(width, width, matrices, aggr="mean")
        self.gru = nn.GRU(width, width)
        self.readout = Set2Set(width, processing_steps=3)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, data: Batch) -> Tensor:
        state = self.encoder(data.x).relu()[None]
        for _ in range(3):
            received = self.conv(state[0], data.edge_index, data.edge_attr).relu()
            _, state = self.gru(received[None], state)
        return self.head(self.readout(state[0], data.batch))


def mpnn(all_pairs: bool) -> Workload:
    """Batches of 128 molecules, with an edge for each bond or for each pair of atoms."""
    return train(MPNN(), Molecules(partial(_with_features, all_pairs)), 128, functional.mse_loss)


class MoNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(GMMConv(*widths, 3, 25) for widths in ((3, 32), (32, 64), (64, 64)))
        self.head = nn.Linear(64, classes)

    def forward(self, data: Batch) -> Tensor:
        sources, targets = data.edge_index
        offsets = data.pos[sources] - data.pos[targets]
        x = data.pos
        for conv in self.convs:
            x = functional.elu(conv(x, data.edge_index, offsets))
        return self.head(global_mean_pool(x, data.batch))


def monet() -> Workload:
    """25 Gaussians, on batches of 64 graphs with the sizes of MNIST's superpixels: 75 nodes of 18 neighbours."""
    batches = endless(DataLoader([shapes.point_cloud(75, 18, 10) for _ in range(1024)], 64, shuffle=True))
    model = MoNet(10)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.cross_entropy(model(batch), batch.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


CASES = {
    "mpnn-pairs": partial(mpnn, all_pairs=True),
    "mpnn-bonds": partial(mpnn, all_pairs=False),
    "monet": monet,
}
