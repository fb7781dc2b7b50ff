"""Layers in which each edge has a matrix of its own: MPNN, MoNet, relational attention, and the decoder RESCAL."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GMMConv, NNConv, RGATConv, Set2Set, global_mean_pool

from benchmarks.workloads import shapes
from benchmarks.workloads.molecules import Molecules, bonded_molecule, conformer, train
from benchmarks.workloads.training import Workload, endless, placed, training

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


def relational_attention() -> Workload:
    """Two RGATConv of width 16 as in PyG's example, with AIFB's 8,285 nodes, 58,086 edges and 90 relations."""
    x = torch.randn(8285, 16)
    edge_index = torch.randint(8285, (2, 58_086))
    edge_type = torch.randint(90, (58_086,))
    labels = torch.randint(4, (140,))
    x, edge_index, edge_type, labels = placed((x, edge_index, edge_type, labels))
    first, second, head = model = nn.ModuleList(
        [RGATConv(16, 16, 90), RGATConv(16, 16, 90), nn.Linear(16, 4)]
    )

    def loss() -> Tensor:
        hidden = second(first(x, edge_index, edge_type).relu(), edge_index, edge_type).relu()
        return functional.cross_entropy(head(hidden)[: len(labels)], labels)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


class Rescal(nn.Module):
    def __init__(self, entities: int, relations: int, width: int) -> None:
        super().__init__()
        self.entities = nn.Embedding(entities, width)
        self.relations = nn.Parameter(torch.randn(relations, width, width) / width)

    def forward(self, heads: Tensor, types: Tensor, tails: Tensor) -> Tensor:
        return torch.einsum("bi,bij,bj->b", self.entities(heads), self.relations[types], self.entities(tails))


def rescal() -> Workload:
    """Width 64 with FB15k-237's entities and relations, on 8,192 triples and as many with another tail."""
    triples = torch.stack([torch.randint(count, (272_115,)) for count in (14_541, 237, 14_541)])
    labels = torch.cat([torch.ones(8192), torch.zeros(8192)])
    triples, labels = placed((triples, labels))
    model = Rescal(14_541, 237, 64)

    def loss() -> Tensor:
        heads, types, tails = triples[:, torch.randint(272_115, (8192,))]
        tails = torch.cat([tails, torch.randint(14_541, (8192,), device=tails.device)])
        return functional.binary_cross_entropy_with_logits(
            model(heads.repeat(2), types.repeat(2), tails), labels
        )

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


CASES = {
    "mpnn-pairs": partial(mpnn, all_pairs=True),
    "mpnn-bonds": partial(mpnn, all_pairs=False),
    "monet": monet,
    "rgat": relational_attention,
    "rescal": rescal,
}
