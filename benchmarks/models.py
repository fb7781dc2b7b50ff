"""The models of the suites, written as a PyG user would. Each is built from (features, hidden, classes)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import APPNP, GATConv, GATv2Conv, GCNConv, LightGCN, MessagePassing, TransformerConv

from edgefuse.cli.training.model import LAYERS, Net

ATTENTION = {"gat": GATConv, "gatv2": GATv2Conv, "transformer": TransformerConv}
HEADS = 4


class Gated(MessagePassing):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__("mean")
        self.a, self.b, self.v = (nn.Linear(inputs, outputs) for _ in range(3))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, a=self.a(x), b=self.b(x), v=self.v(x))

    def message(self, a_i: Tensor, b_j: Tensor, v_j: Tensor) -> Tensor:
        return torch.sigmoid(a_i + b_j) * v_j


class Propagated(nn.Module):
    """Gasteiger, Bojchevski and Günnemann's APPNP: a perceptron, then ten steps of propagation."""

    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(features, hidden)
        self.second = nn.Linear(hidden, classes)
        self.steps = APPNP(10, 0.1)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.steps(
            self.second(functional.dropout(self.first(x).relu(), 0.5, self.training)), edge_index
        )


class Embedded(nn.Module):
    """PyG's LightGCN with three layers, under a linear classifier."""

    def __init__(self, nodes: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.embedding = LightGCN(nodes, hidden, num_layers=3)
        self.classifier = nn.Linear(hidden, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.classifier(self.embedding.get_embedding(edge_index))


def _attention(kind: Callable[..., nn.Module], features: int, hidden: int, classes: int) -> nn.Module:
    layers = iter([kind(features, hidden // HEADS, heads=HEADS), kind(hidden, classes)])
    return Net(lambda *_: next(layers), features, hidden, classes, dropout=0.5)


def build(name: str, x: Tensor, hidden: int, classes: int, cached: bool) -> nn.Module:
    nodes, features = x.shape
    if name in ATTENTION:
        return _attention(ATTENTION[name], features, hidden, classes)
    if name == "appnp":
        return Propagated(features, hidden, classes)
    if name == "lightgcn":
        return Embedded(nodes, hidden, classes)
    layers: dict[str, Any] = LAYERS | {"gated": Gated, "gcn": functools.partial(GCNConv, cached=cached)}
    return Net(layers[name], features, hidden, classes, dropout=0.5)
