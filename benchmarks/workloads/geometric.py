"""Models whose features are pairs or vectors in space, which they keep in a short last dimension."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MessagePassing, RotatE, global_add_pool, global_mean_pool
from torch_geometric.utils import scatter

from benchmarks.workloads import shapes
from benchmarks.workloads.edge_mlps import mlp
from benchmarks.workloads.training import Workload, endless, training


def rotate() -> Workload:
    """PyG's RotatE of width 256, on batches of 16,384 random triples over FB15k-237's entities and relations."""
    entities, relations, count = 14541, 237, 16384
    model = RotatE(entities, relations, 256)

    def loss() -> Tensor:
        heads, tails = torch.randint(entities, (2, count))
        return model.loss(heads, torch.randint(relations, (count,)), tails)

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-3), loss)


def lengths(vectors: Tensor, dim: int) -> Tensor:
    return vectors.square().sum(dim).clamp(min=1e-8).sqrt()


class VectorPerceptron(nn.Module):
    """Jing, Eismann, Suriana, Townshend and Dror's GVP, on scalars and on `[rows, channels, 3]` vectors."""

    def __init__(self, scalars_in: int, vectors_in: int, scalars_out: int, vectors_out: int) -> None:
        super().__init__()
        self.mix = nn.Linear(vectors_in, vectors_in, bias=False)
        self.to_scalars = nn.Linear(scalars_in + vectors_in, scalars_out)
        self.to_vectors = nn.Linear(vectors_in, vectors_out, bias=False)

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self.mix(vectors.mT)
        scalars = self.to_scalars(torch.cat([scalars, lengths(mixed, 1)], dim=1))
        vectors = self.to_vectors(mixed).mT
        return scalars.relu(), vectors * lengths(vectors, 2).sigmoid().unsqueeze(2)


class VectorLayer(MessagePassing):
    def __init__(self, width: int, channels: int) -> None:
        super().__init__(aggr="mean", node_dim=0)
        first = VectorPerceptron(2 * width + 1, 2 * channels + 1, width, channels)
        others = (VectorPerceptron(width, channels, width, channels) for _ in range(2))
        self.perceptrons = nn.ModuleList([first, *others])

    def forward(self, s: Tensor, v: Tensor, edge_index: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        received = self.propagate(edge_index, s=s, v=v, offset=offset)
        return s + received[:, : s.size(1)], v + received[:, s.size(1) :].view_as(v)

    def message(self, s_i: Tensor, s_j: Tensor, v_i: Tensor, v_j: Tensor, offset: Tensor) -> Tensor:
        scalars = torch.cat([s_j, offset.norm(dim=1, keepdim=True), s_i], dim=1)
        vectors = torch.cat([v_j, offset.unsqueeze(1), v_i], dim=1)
        for perceptron in self.perceptrons:
            scalars, vectors = perceptron(scalars, vectors)
        return torch.cat([scalars, vectors.flatten(1)], dim=1)


class VectorNet(nn.Module):
    def __init__(self, width: int, channels: int, layers: int, classes: int) -> None:
        super().__init__()
        self.channels = channels
        self.encoder = nn.Linear(3, width)
        self.layers = nn.ModuleList(VectorLayer(width, channels) for _ in range(layers))
        self.head = nn.Linear(width + channels, classes)

    def forward(self, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        offset = pos[edge_index[0]] - pos[edge_index[1]]
        s = self.encoder(pos)
        v = pos.new_zeros(len(pos), self.channels, 3)
        for layer in self.layers:
            s, v = layer(s, v, edge_index, offset)
        return self.head(global_mean_pool(torch.cat([s, lengths(v, 2)], dim=1), batch))


def gvp() -> Workload:
    """Three layers of 100 scalars and 16 vectors, on batches of 3,000 points with 30 neighbours, as for proteins."""
    clouds = [shapes.point_cloud(300, 30, 20) for _ in range(40)]
    batches = endless(DataLoader(clouds, batch_size=10, shuffle=True))
    model = VectorNet(100, 16, 3, 20)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.cross_entropy(model(batch.pos, batch.edge_index, batch.batch), batch.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-3), loss)


class AtomicBasis(nn.Module):
    """Sums each neighbour's features times a radial network and the monomials of its direction, as ACE models do."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 5, 8))
        self.embedding = nn.Embedding(10, width)
        self.radials = nn.ModuleList(mlp(8, 64, width, nn.SiLU) for _ in range(layers))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.Linear(width, 1)

    def forward(self, z: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        sources, targets = edge_index
        offset = pos[sources] - pos[targets]
        distance = offset.norm(dim=1, keepdim=True)
        basis = (distance - self.centres).square().neg().exp()
        u = offset / distance
        monomials = torch.cat([u, u * u, u * u.roll(1, 1)], dim=1)
        h = self.embedding(z)
        for radial, update in zip(self.radials, self.updates, strict=True):
            messages = torch.einsum("ec,em->ecm", h[sources] * radial(basis), monomials)
            h = h + update(scatter(messages, targets, 0, len(h), "mean").square().sum(2))
        return global_add_pool(self.head(h), batch).view(-1)


def atomic_basis() -> Workload:
    """Two layers of width 128 with 9 monomials, on batches of 96 molecules of QM9's size."""
    molecules = [shapes.molecule(atoms) for atoms in torch.randint(12, 25, (960,)).tolist()]
    batches = endless(DataLoader(molecules, batch_size=96, shuffle=True))
    model = AtomicBasis(128, 2)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.mse_loss(model(batch.z, batch.pos, batch.edge_index, batch.batch), batch.energy)

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-4), loss)


CASES = {"rotate": rotate, "gvp": gvp, "atomic-basis": atomic_basis}
