"""Graph-level tasks on shuffled batches of generated molecules, with the sizes of ogbg-molhiv and QM9.

Stock PyG cannot build SchNet's radius graph without an extension. So each molecule stores its pairs within the cutoff,
and every contender computes only their distances in a step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import (
    BatchNorm,
    GINConv,
    GINEConv,
    PNAConv,
    SchNet,
    global_add_pool,
    global_mean_pool,
)
from torch_geometric.utils import degree

from benchmarks.workloads.training import Workload, endless, training

GRAPHS = 2048
ATOM_CATEGORIES = (119, 5, 12, 12, 10, 6, 6, 2, 2)  # of OGB's features
BOND_CATEGORIES = (5, 6, 2)
CUTOFF = 10.0


class Molecules(InMemoryDataset):
    def __init__(self, molecule: Callable[[], Data]) -> None:
        super().__init__()
        self.data, self.slices = self.collate([molecule() for _ in range(GRAPHS)])


def _categories(rows: int, counts: tuple[int, ...]) -> Tensor:
    return (torch.rand(rows, len(counts)) ** 3 * torch.tensor(counts)).long()


def bonded_molecule() -> Data:
    """A tree with a few rings. It has 25.5 atoms and 27.5 bonds on average, as in ogbg-molhiv."""
    atoms = int((3.16 + 0.42 * torch.randn(())).exp().clamp(7, 222))
    later = torch.arange(1, atoms)
    earlier = (later - 1 - (torch.rand(atoms - 1) ** 4 * 4).long()).clamp(min=0)
    rings = torch.randperm(atoms - 5)[: round(atoms / 8.5)]
    bonds = torch.stack([torch.cat([earlier, rings]), torch.cat([later, rings + 5])])
    return Data(
        x=_categories(atoms, ATOM_CATEGORIES),
        edge_index=torch.stack([bonds, bonds.flip(0)], dim=2).flatten(1),
        edge_attr=_categories(bonds.size(1), BOND_CATEGORIES).repeat_interleave(2, dim=0),
        y=torch.randint(2, (1, 1)),
        num_nodes=atoms,
    )


def conformer() -> Data:
    """It has 18 atoms on average and at most 29, as in QM9."""
    atoms = int((18.5 + 3 * torch.randn(())).clamp(3, 29))
    pos = 1.7 * torch.randn(atoms, 3)
    is_near = (torch.cdist(pos, pos) < CUTOFF).fill_diagonal_(False)
    z = torch.tensor([1, 1, 1, 1, 6, 6, 6, 7, 8, 9])[torch.randint(10, (atoms,))]
    return Data(z=z, pos=pos, edge_index=is_near.nonzero().t().flip(0), y=torch.randn(1, 19))


class CategoryEncoder(nn.Module):
    """OGB's AtomEncoder and BondEncoder."""

    def __init__(self, categories: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, width) for count in categories)
        for embedding in self.embeddings:
            nn.init.xavier_uniform_(embedding.weight)

    def forward(self, x: Tensor) -> Tensor:
        out = 0
        for column, embedding in enumerate(self.embeddings):
            out += embedding(x[:, column])
        return out


class GIN(nn.Module):
    """OGB's example: five layers, each with an MLP of twice the width. With `bonds` they are GINEConv."""

    def __init__(self, width: int, bonds: bool) -> None:
        super().__init__()
        self.atoms = CategoryEncoder(ATOM_CATEGORIES, width)
        self.bonds = nn.ModuleList(CategoryEncoder(BOND_CATEGORIES, width) for _ in range(5 * bonds))
        self.convs = nn.ModuleList()
        for _ in range(5):
            mlp = nn.Sequential(
                nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU(), nn.Linear(2 * width, width)
            )
            self.convs.append((GINEConv if bonds else GINConv)(mlp, train_eps=True))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(5))
        self.head = nn.Linear(width, 1)

    def forward(self, data: Batch) -> Tensor:
        x = self.atoms(data.x)
        for at, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            bonds = [self.bonds[at](data.edge_attr)] if self.bonds else []
            x = norm(conv(x, data.edge_index, *bonds))
            x = functional.dropout(x.relu() if at < 4 else x, 0.5, self.training)
        return self.head(global_mean_pool(x, data.batch))


class PNA(nn.Module):
    """PyG's example, with OGB's encoders."""

    def __init__(self, degrees: Tensor) -> None:
        super().__init__()
        self.atoms = CategoryEncoder(ATOM_CATEGORIES, 75)
        self.bonds = CategoryEncoder(BOND_CATEGORIES, 50)
        aggregators = ["mean", "min", "max", "std"]
        scalers = ["identity", "amplification", "attenuation"]
        self.convs = nn.ModuleList(
            PNAConv(75, 75, aggregators, scalers, degrees, edge_dim=50, towers=5) for _ in range(4)
        )
        self.norms = nn.ModuleList(BatchNorm(75) for _ in range(4))
        self.head = nn.Sequential(
            nn.Linear(75, 50), nn.ReLU(), nn.Linear(50, 25), nn.ReLU(), nn.Linear(25, 1)
        )

    def forward(self, data: Batch) -> Tensor:
        x = self.atoms(data.x)
        edge_attr = self.bonds(data.edge_attr)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = functional.relu(norm(conv(x, data.edge_index, edge_attr)))
        return self.head(global_add_pool(x, data.batch))


class StoredPairsSchNet(nn.Module):
    """PyG's SchNet with its default sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.schnet = SchNet(cutoff=CUTOFF, interaction_graph=self._interaction_graph)

    def _interaction_graph(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        row, col = self.pairs
        return self.pairs, (pos[row] - pos[col]).norm(dim=-1)

    def forward(self, data: Batch) -> Tensor:
        self.pairs = data.edge_index
        return self.schnet(data.z, data.pos, data.batch)


def train(
    model: nn.Module, dataset: Molecules, batch_size: int, loss_of: Callable[[Tensor, Tensor], Tensor]
) -> Workload:
    batches = endless(DataLoader(dataset, batch_size, shuffle=True))

    def loss() -> Tensor:
        data = next(batches)
        return loss_of(model(data), data.y[:, :1].float())

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


def gin(batch_size: int, width: int, bonds: bool) -> Workload:
    dataset = Molecules(bonded_molecule)
    return train(GIN(width, bonds), dataset, batch_size, functional.binary_cross_entropy_with_logits)


def pna(batch_size: int) -> Workload:
    dataset = Molecules(bonded_molecule)
    degrees = torch.cat([degree(data.edge_index[1], data.num_nodes, torch.long) for data in dataset])
    return train(PNA(degrees.bincount()), dataset, batch_size, functional.binary_cross_entropy_with_logits)


def schnet(batch_size: int) -> Workload:
    return train(StoredPairsSchNet(), Molecules(conformer), batch_size, functional.mse_loss)


_MODELS = {
    "gin": partial(gin, width=128, bonds=False),
    "gine": partial(gin, width=300, bonds=True),
    "pna": pna,
    "schnet": schnet,
}
CASES = {f"{name}-{size}": partial(build, size) for name, build in _MODELS.items() for size in (32, 256)}
