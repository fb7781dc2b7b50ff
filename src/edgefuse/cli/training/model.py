"""The textbook two-layer node classifier, written as any PyG user would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphConv, SAGEConv


def _gin(inputs: int, outputs: int) -> nn.Module:
    return GINConv(
        nn.Sequential(
            nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Linear(outputs, outputs)
        )
    )


LAYERS: dict[str, Callable[..., nn.Module]] = {
    "gcn": GCNConv,
    "sage": SAGEConv,
    "gin": _gin,
    "gat": lambda inputs, outputs: GATConv(inputs, outputs, heads=2, concat=False),
    "graphconv": lambda inputs, outputs: GraphConv(inputs, outputs, aggr="mean"),
}


class Net(nn.Module):
    def __init__(
        self, layer: Callable[..., nn.Module], features: int, hidden: int, classes: int, dropout: float
    ) -> None:
        super().__init__()
        self.conv1 = layer(features, hidden)
        self.conv2 = layer(hidden, classes)
        self.dropout = dropout

    def forward(self, x: Tensor, edge_index: Any) -> Tensor:
        x = self.conv1(x, edge_index).relu()
        return self.conv2(functional.dropout(x, self.dropout, self.training), edge_index)


def step(
    model: Callable[[Tensor, Any], Tensor],
    optimiser: torch.optim.Optimizer,
    x: Tensor,
    graph: Any,
    y: Tensor,
    mask: Tensor | slice | None = None,
) -> float:
    """One step of the optimiser, on the whole graph or on a batch. Returns its loss."""
    optimiser.zero_grad()
    out = model(x, graph)
    loss = functional.cross_entropy(out, y) if mask is None else functional.cross_entropy(out[mask], y[mask])
    loss.backward()
    optimiser.step()
    return loss.item()
