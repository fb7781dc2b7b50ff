"""Node classification with the normalisation, dropout and residuals of leaderboard models, on ogbn-arxiv's widths."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCN2Conv, GCNConv, SAGEConv

from benchmarks import graphs
from benchmarks.workloads.training import Workload, placed, training

FEATURES = 128
EDGE_FEATURES = 8
CLASSES = 40
TRAINING_SHARE = 0.54


class ResidualNet(nn.Module):
    def __init__(
        self, conv: Callable[[int, int], nn.Module], norm: type[nn.Module], width: int = 256
    ) -> None:
        super().__init__()
        self.encoder = nn.Linear(FEATURES, width)
        self.convs = nn.ModuleList(conv(width, width) for _ in range(3))
        self.norms = nn.ModuleList(norm(width) for _ in range(3))
        self.decoder = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.encoder(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = functional.relu(norm(conv(x, edge_index)))
            x = x + functional.dropout(h, p=0.5, training=self.training)
        return self.decoder(x)


class GCNII(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.Linear(FEATURES, width)
        self.convs = nn.ModuleList(GCN2Conv(width, alpha=0.1, theta=0.5, layer=at + 1) for at in range(8))
        self.decoder = nn.Linear(width, CLASSES)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = initial = self.encoder(self.dropout(x)).relu()
        for conv in self.convs:
            x = conv(self.dropout(x), initial, edge_index).relu()
        return self.decoder(self.dropout(x))


class EdgeGAT(nn.Module):
    def __init__(self, heads: int = 4, width: int = 64) -> None:
        super().__init__()
        self.conv1 = GATConv(FEATURES, width, heads, edge_dim=EDGE_FEATURES)
        self.conv2 = GATConv(heads * width, CLASSES, edge_dim=EDGE_FEATURES)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        x = functional.elu(self.conv1(x, edge_index, edge_attr))
        x = functional.dropout(x, p=0.5, training=self.training)
        return self.conv2(x, edge_index, edge_attr)


def classification(
    build: Callable[[], nn.Module], bf16: bool = False, edge_features: bool = False
) -> Workload:
    data = placed(graphs.labelled("arxiv-eighth"))
    train_mask = placed(torch.rand(len(data.y)) < TRAINING_SHARE)
    inputs = [data.x, data.edge_index]
    if edge_features:
        inputs.append(placed(torch.randn(data.edge_index.size(1), EDGE_FEATURES)))
    model = build()

    def loss() -> Tensor:
        with torch.autocast(data.x.device.type, dtype=torch.bfloat16, enabled=bf16):
            out = model(*inputs)
            return functional.cross_entropy(out[train_mask], data.y[train_mask])

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


CASES = {
    "gcn-batchnorm": partial(classification, partial(ResidualNet, GCNConv, nn.BatchNorm1d)),
    "sage-layernorm": partial(classification, partial(ResidualNet, SAGEConv, nn.LayerNorm)),
    "gcnii": partial(classification, GCNII),
    "gcn-bf16": partial(classification, partial(ResidualNet, GCNConv, nn.BatchNorm1d), bf16=True),
    "gat-edges-bf16": partial(classification, EdgeGAT, bf16=True, edge_features=True),
}
