"""Models with an MLP on every edge: MeshGraphNet, EdgeConv, gated messages and EGNN."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.loader import DataLoader
from torch_geometric.nn import EdgeConv, MessagePassing, global_add_pool, global_max_pool
from torch_geometric.utils import scatter

from benchmarks import graphs
from benchmarks.workloads import shapes
from benchmarks.workloads.training import Workload, endless, placed, training


def mlp(inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


def normalised_mlp(inputs: int, width: int) -> nn.Sequential:
    return mlp(inputs, width, width).append(nn.LayerNorm(width))


class MeshLayer(MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="sum")
        self.edge_mlp = normalised_mlp(3 * width, width)
        self.node_mlp = normalised_mlp(2 * width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> tuple[Tensor, Tensor]:
        update = self.edge_updater(edge_index, x=x, edge_attr=edge_attr)
        received = self.propagate(edge_index, message=update, size=(x.size(0), x.size(0)))
        return x + self.node_mlp(torch.cat([x, received], dim=-1)), edge_attr + update

    def edge_update(self, x_i: Tensor, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        return self.edge_mlp(torch.cat([x_i, x_j, edge_attr], dim=-1))

    def message(self, message: Tensor) -> Tensor:
        return message


class IndexedMeshBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge_mlp = normalised_mlp(3 * width, width)
        self.node_mlp = normalised_mlp(2 * width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        update = self.edge_mlp(torch.cat([x[dst], x[src], edge_attr], dim=-1))
        received = torch.zeros_like(x).index_add(0, dst, update)
        return x + self.node_mlp(torch.cat([x, received], dim=-1)), edge_attr + update


class MeshGraphNet(nn.Module):
    def __init__(self, block: type[nn.Module], width: int, blocks: int) -> None:
        super().__init__()
        self.node_encoder = normalised_mlp(11, width)
        self.edge_encoder = normalised_mlp(3, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(blocks))
        self.decoder = mlp(width, width, 2)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        x = self.node_encoder(x)
        edge_attr = self.edge_encoder(edge_attr)
        for block in self.blocks:
            x, edge_attr = block(x, edge_index, edge_attr)
        return self.decoder(x)


def mesh_graph_net(block: type[nn.Module]) -> Workload:
    """15 blocks of width 128, on batches of two meshes of CylinderFlow's size."""
    meshes = [shapes.mesh(nodes) for nodes in range(1800, 1960, 10)]
    batches = endless(DataLoader(meshes, batch_size=2, shuffle=True))
    model = MeshGraphNet(block, 128, 15)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.mse_loss(model(batch.x, batch.edge_index, batch.edge_attr), batch.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-4), loss)


class PointClassifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.conv1 = EdgeConv(mlp(2 * 3, width, width), aggr="max")
        self.conv2 = EdgeConv(mlp(2 * width, width, width), aggr="max")
        self.head = mlp(2 * width, 256, classes)

    def forward(self, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        first = self.conv1(pos, edge_index).relu()
        second = self.conv2(first, edge_index).relu()
        return self.head(global_max_pool(torch.cat([first, second], dim=1), batch))


def edge_conv() -> Workload:
    """Batches of 16 clouds as in ModelNet40, with 1,024 points and the 20 neighbours that a pre-transform finds."""
    clouds = [shapes.point_cloud(1024, 20, 40) for _ in range(64)]
    batches = endless(DataLoader(clouds, batch_size=16, shuffle=True))
    model = PointClassifier(64, 40)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.cross_entropy(model(batch.pos, batch.edge_index, batch.batch), batch.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


class GatedLayer(MessagePassing):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__(aggr="mean")
        self.gate = mlp(2 * width, hidden, 1).append(nn.Sigmoid())

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.gate(torch.cat([x_i, x_j], dim=-1)) * x_j


class GatedNet(nn.Module):
    def __init__(self, features: int, width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(features, width)
        self.convs = nn.ModuleList(GatedLayer(width, hidden) for _ in range(2))
        self.decoder = nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.encoder(x)
        for conv in self.convs:
            x = (x + conv(x, edge_index)).relu()
        return self.decoder(x)


def gated(graph: str, width: int, hidden: int) -> Workload:
    data = placed(graphs.labelled(graph))
    model = GatedNet(data.x.size(1), width, hidden, int(data.y.max()) + 1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    return training(
        model, optimiser, lambda: functional.cross_entropy(model(data.x, data.edge_index), data.y)
    )


class EGNNLayer(MessagePassing):
    """Satorras, Hoogeboom and Welling's equivariant layer, which updates features and positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge_mlp = mlp(2 * width + 1, width, width, nn.SiLU).append(nn.SiLU())
        self.pos_mlp = mlp(width, width, 1, nn.SiLU)
        self.node_mlp = mlp(2 * width, width, width, nn.SiLU)

    def forward(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        received, shift = self.propagate(edge_index, h=h, pos=pos)
        return h + self.node_mlp(torch.cat([h, received], dim=-1)), pos + shift

    def message(self, h_i: Tensor, h_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> tuple[Tensor, Tensor]:
        offset = pos_i - pos_j
        message = self.edge_mlp(torch.cat([h_i, h_j, offset.pow(2).sum(dim=-1, keepdim=True)], dim=-1))
        return message, offset * self.pos_mlp(message)

    def aggregate(self, inputs: tuple[Tensor, Tensor], index: Tensor, dim_size: int) -> tuple[Tensor, Tensor]:
        messages, shifts = inputs
        return scatter(messages, index, 0, dim_size, "sum"), scatter(shifts, index, 0, dim_size, "mean")


class EGNN(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.layers = nn.ModuleList(EGNNLayer(width) for _ in range(layers))
        self.head = mlp(width, width, 1, nn.SiLU)

    def forward(self, z: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        h = self.embedding(z)
        for layer in self.layers:
            h, pos = layer(h, pos, edge_index)
        return global_add_pool(self.head(h), batch).view(-1)


def egnn(forces: bool) -> Workload:
    """Four layers of width 128, on batches of 96 molecules of QM9's size. Forces need second derivatives."""
    molecules = [shapes.molecule(atoms) for atoms in torch.randint(12, 25, (960,)).tolist()]
    batches = endless(DataLoader(molecules, batch_size=96, shuffle=True))
    model = EGNN(128, 4)

    def loss() -> Tensor:
        batch = next(batches)
        pos = batch.pos.requires_grad_(forces)
        energy = model(batch.z, pos, batch.edge_index, batch.batch)
        error = functional.mse_loss(energy, batch.energy)
        if forces:
            force = -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]
            error = error + 10 * functional.mse_loss(force, batch.force)
        return error

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-4), loss)


CASES = {
    "mesh-layer": partial(mesh_graph_net, MeshLayer),
    "mesh-indexing": partial(mesh_graph_net, IndexedMeshBlock),
    "edgeconv": edge_conv,
    "gate-32": partial(gated, "arxiv-eighth", width=64, hidden=32),
    "gate-4": partial(gated, "arxiv-quarter", width=16, hidden=4),
    "egnn": partial(egnn, forces=False),
    "egnn-forces": partial(egnn, forces=True),
}
