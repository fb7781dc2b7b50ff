"""Programs beyond the textbook: an explainer, models without PyG's layers, and layers that encode edge features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, MessagePassing, TransformerConv, global_add_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter, softmax

from benchmarks import graphs
from benchmarks.workloads import shapes
from benchmarks.workloads.edge_mlps import mlp
from benchmarks.workloads.training import Workload, endless, placed, training

GRAPH = "arxiv-eighth"
CLASSES = 40
CUTOFF = 5.0


def explainer() -> Workload:
    """Five epochs of GNNExplainer on one node's prediction, with masks on the edges and on the features."""
    data = placed(graphs.labelled(GRAPH))
    model = placed(GCN(data.x.size(1), 64, 2, CLASSES))
    task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explain = Explainer(model, GNNExplainer(epochs=5), "model", task, "attributes", "object")
    return lambda: explain(data.x, data.edge_index, index=10).edge_mask.sum().item(), model


class SparseGCN(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(features, width)
        self.second = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        x = torch.sparse.mm(adjacency, self.first(x)).relu()
        return torch.sparse.mm(adjacency, self.second(functional.dropout(x, 0.5, self.training)))


def sparse_gcn() -> Workload:
    """Two layers of width 64 on a COO matrix, as code written without PyG's layers has them."""
    data = placed(graphs.labelled("arxiv-quarter"))
    nodes = len(data.x)
    adjacency = torch.sparse_coo_tensor(*gcn_norm(data.edge_index, None, nodes), (nodes, nodes)).coalesce()
    model = SparseGCN(data.x.size(1), 64)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    return training(model, optimiser, lambda: functional.cross_entropy(model(data.x, adjacency), data.y))


def learned_edges() -> Workload:
    """The same model with a learned weight on each edge, as in structure learning."""
    data = placed(graphs.labelled(GRAPH))
    nodes = len(data.x)
    edge_index, weights = gcn_norm(data.edge_index, None, nodes)
    model = SparseGCN(data.x.size(1), 64)
    model.gates = nn.Parameter(torch.zeros(len(weights)))

    def loss() -> Tensor:
        adjacency = torch.sparse_coo_tensor(edge_index, weights * model.gates.sigmoid(), (nodes, nodes))
        return functional.cross_entropy(model(data.x, adjacency), data.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


class EdgeAttention(nn.Module):
    def __init__(self, features: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(features, 3 * heads * width)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        query, key, value = self.qkv(x).view(len(x), 3, self.heads, -1).unbind(1)
        scores = (query[dst] * key[src]).sum(-1) / math.sqrt(query.size(-1))
        weights = softmax(scores, dst, num_nodes=len(x))
        return scatter(weights.unsqueeze(-1) * value[src], dst, 0, len(x)).flatten(1)


def own_attention() -> Workload:
    """Two layers of four heads of 16, written with plain indexing as in graph transformers."""
    data = placed(graphs.labelled(GRAPH))
    layers = [EdgeAttention(inputs, 4, 16) for inputs in (data.x.size(1), 64)]
    model = nn.ModuleList([*layers, nn.Linear(64, CLASSES)])

    def loss() -> Tensor:
        x = data.x
        for layer in layers:
            x = layer(x, data.edge_index).relu()
        return functional.cross_entropy(model[-1](x), data.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


def edge_transformer() -> Workload:
    """Two TransformerConv of four heads of 16, with eight features on each edge."""
    data = placed(graphs.labelled(GRAPH))
    edge_attr = placed(torch.randn(data.edge_index.size(1), 8))
    convs = [TransformerConv(inputs, 16, 4, edge_dim=8) for inputs in (data.x.size(1), 64)]
    model = nn.ModuleList([*convs, nn.Linear(64, CLASSES)])

    def loss() -> Tensor:
        x = data.x
        for conv in convs:
            x = conv(x, data.edge_index, edge_attr).relu()
        return functional.cross_entropy(model[-1](x), data.y)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


class PaiNNMessage(MessagePassing):
    """Schütt, Unke and Gastegger's message block, which updates a scalar and a vector for each feature."""

    def __init__(self, width: int, radial: int) -> None:
        super().__init__(node_dim=0)
        self.scalar_mlp = mlp(width, width, 3 * width, nn.SiLU)
        self.filter = nn.Linear(radial, 3 * width)

    def forward(
        self, s: Tensor, v: Tensor, edge_index: Tensor, radial: Tensor, envelope: Tensor, direction: Tensor
    ) -> tuple[Tensor, Tensor]:
        filters = self.filter(radial) * envelope
        ds, dv = self.propagate(edge_index, phi=self.scalar_mlp(s), v=v, filters=filters, direction=direction)
        return s + ds, v + dv

    def message(
        self, phi_j: Tensor, v_j: Tensor, filters: Tensor, direction: Tensor
    ) -> tuple[Tensor, Tensor]:
        scalars, gates, lengths = (phi_j * filters).chunk(3, dim=-1)
        return scalars, v_j * gates.unsqueeze(1) + lengths.unsqueeze(1) * direction.unsqueeze(2)

    def aggregate(self, inputs: tuple[Tensor, Tensor], index: Tensor, dim_size: int) -> tuple[Tensor, Tensor]:
        scalars, vectors = inputs
        return scatter(scalars, index, 0, dim_size), scatter(vectors, index, 0, dim_size)


class PaiNN(nn.Module):
    """Without the update blocks, which work on the nodes alone."""

    def __init__(self, width: int, layers: int, radial: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.arange(1, radial + 1) * math.pi / CUTOFF)
        self.embedding = nn.Embedding(10, width)
        self.layers = nn.ModuleList(PaiNNMessage(width, radial) for _ in range(layers))
        self.head = mlp(width, width, 1, nn.SiLU)

    def forward(self, z: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        offset = pos[edge_index[0]] - pos[edge_index[1]]
        distance = offset.norm(dim=-1, keepdim=True)
        radial = (distance * self.frequencies).sin() / distance
        envelope = 0.5 * ((distance * math.pi / CUTOFF).cos() + 1) * (distance < CUTOFF)
        s = self.embedding(z)
        v = s.new_zeros(len(s), 3, s.size(1))
        for layer in self.layers:
            s, v = layer(s, v, edge_index, radial, envelope, offset / distance)
        return global_add_pool(self.head(s + v.square().sum(1)), batch).view(-1)


def painn() -> Workload:
    """Three blocks of width 128 with 20 radial functions, on batches of 96 molecules of QM9's size."""
    molecules = [shapes.molecule(atoms) for atoms in torch.randint(12, 25, (960,)).tolist()]
    batches = endless(DataLoader(molecules, batch_size=96, shuffle=True))
    model = PaiNN(128, 3, 20)

    def loss() -> Tensor:
        batch = next(batches)
        return functional.mse_loss(model(batch.z, batch.pos, batch.edge_index, batch.batch), batch.energy)

    return training(model, torch.optim.Adam(model.parameters(), lr=1e-4), loss)


CASES = {
    "explainer": explainer,
    "sparse-gcn": sparse_gcn,
    "learned-edges": learned_edges,
    "own-attention": own_attention,
    "edge-transformer": edge_transformer,
    "painn": painn,
}
