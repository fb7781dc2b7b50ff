"""The built-in workloads: patched two-layer models of width `size`, on `size` thousand edges.

They use only edgefuse's public names, so that they run on any release.
"""

from collections.abc import Callable
from typing import Any

import edgefuse  # before PyG, which cannot be imported otherwise on a torch without TorchScript

# isort: split
import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GCNConv, GINEConv, ResGatedGraphConv, SAGEConv


def _training(size: int, *layers: Any) -> Callable[[], None]:
    edgefuse.patch()
    torch.manual_seed(0)
    x = torch.randn(50 * size, size)
    edge_index = torch.randint(50 * size, (2, 1000 * size))

    def step() -> None:
        hidden: Tensor = torch.nn.functional.dropout(layers[0](x, edge_index).relu())
        layers[1](hidden, edge_index).square().mean().backward()

    return step


def convolutions(size: int) -> Callable[[], None]:
    return _training(size, GCNConv(size, size), SAGEConv(size, 8))


def attention(size: int) -> Callable[[], None]:
    """The second layer has no fast path, and runs on lazy edge tensors."""
    return _training(size, GATConv(size, size, heads=2, concat=False), ResGatedGraphConv(size, 8))


def stages(size: int) -> Callable[[], None]:
    """A layer that replays a stage graph, and a decoder of links on lazy tensors."""
    edgefuse.patch()
    torch.manual_seed(0)
    nn = torch.nn
    layer = GINEConv(nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size)))
    decoder = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 1))
    x = torch.randn(4000, size)
    edge_index = torch.randint(4000, (2, 24_000))
    edge_features = torch.randn(24_000, size)
    sources, targets = torch.randint(4000, (2, 1000 * size))

    def step() -> None:
        hidden = layer(x, edge_index, edge_features)
        decoder(hidden[sources] * hidden[targets]).square().mean().backward()

    return step
