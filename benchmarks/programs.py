"""Programs for `roofline.py` and `advice.py`. Each function returns a training step and its model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import GCN, GCNConv

from benchmarks import graphs, models
from edgefuse.cli.training.model import step

Program = tuple[Callable[[], object], nn.Module]


def _training(model: nn.Module, *inputs: Tensor) -> Program:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)

    def run() -> None:
        optimiser.zero_grad()
        model(*inputs).square().mean().backward()
        optimiser.step()

    return run, model


def gnn(graph: str, kind: str, hidden: int, hooked: bool = False) -> Program:
    data = graphs.labelled(graph)
    model = models.build(kind, data.x, hidden, int(data.y.max()) + 1, cached=False)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    if hooked:
        model.conv1.register_message_forward_hook(lambda *_: None)
    return lambda: step(model, optimiser, data.x, data.edge_index, data.y), model


def deep_gcn(hidden: int) -> Program:
    data = graphs.labelled("Tolokers")
    model = nn.ModuleDict({"body": GCN(10, hidden, 4), "head": GCNConv(hidden, 2)})
    model.forward = lambda x, edges: model.head(model.body(x, edges), edges)
    return _training(model, data.x, data.edge_index)


def perceptron(rows: int, width: int, layers: int) -> Program:
    blocks = (
        nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(layers)
    )
    return _training(nn.Sequential(*blocks), torch.randn(rows, width))


class Affine(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x * x + self.shift).relu() * x


def elementwise(dtype: str = "float32") -> Program:
    kind: Any = getattr(torch, dtype)
    return _training(Affine(256).to(kind), torch.randn(100_000, 256).to(kind))


def transformer() -> Program:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return _training(nn.TransformerEncoder(layer, 2), torch.randn(8, 256, 256))


def convolutional() -> Program:
    blocks = (each for _ in range(3) for each in (nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU()))
    return _training(nn.Sequential(*blocks, nn.MaxPool2d(2)), torch.randn(16, 64, 40, 40))
