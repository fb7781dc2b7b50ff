"""Writes the LLVM IR of every kernel that some models compile into a folder, for `scripts/diff-ir`.

It uses only edgefuse's public names, so that it runs on any revision.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import torch
from torch import Tensor, nn
from torch_geometric import nn as gnn

import edgefuse

NODES, EDGES, WIDTH = 600, 9000, 64


def without_names(text: str) -> str:
    """Numbers the kernel's own names in order of appearance, since they follow the names in the source."""
    numbers: dict[str, int] = {}
    text = re.sub(r"; ModuleID.*|(?<=define void )@\S+?(?=\()", "", text)
    return re.sub(r'%"([^"]*)"', lambda name: f"%{numbers.setdefault(name[1], len(numbers))}", text)


def layers() -> Iterator[tuple[str, nn.Module]]:
    for kind in (gnn.GCNConv, gnn.SAGEConv, gnn.ResGatedGraphConv, gnn.GENConv, gnn.FiLMConv, gnn.FeaStConv):
        yield kind.__name__, kind(WIDTH, WIDTH)
    for kind in (gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv):
        yield kind.__name__, kind(WIDTH, WIDTH // 4, heads=4)
    yield "SAGEConv-max", gnn.SAGEConv(WIDTH, WIDTH, aggr="max")
    yield "GINConv", gnn.GINConv(nn.Linear(WIDTH, WIDTH))
    yield "AGNNConv", gnn.AGNNConv()
    yield "EdgeConv", gnn.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU()))


def train(layer: nn.Module, x: Tensor, edge_index: Tensor) -> None:
    layer(x.clone().requires_grad_(), edge_index).sum().backward()


def freeze(layer: nn.Module, x: Tensor, edge_index: Tensor) -> None:
    layer.eval()
    edgefuse.freeze(lambda features: layer(features, edge_index).relu().log_softmax(1), x)


def main(folder: Path) -> None:
    folder.mkdir()
    parse, compiled = llvmlite.binding.parse_assembly, list[str]()

    def recording_parse(text: str, *arguments: Any) -> Any:
        compiled.append(text)
        return parse(text, *arguments)

    llvmlite.binding.parse_assembly = recording_parse
    torch.manual_seed(0)
    x, edge_index = torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))
    with edgefuse.patch(), edgefuse.configure(tune=False):
        for (name, layer), run in itertools.product(layers(), (train, freeze)):
            run(layer, x, edge_index)
            for number, text in enumerate(compiled):
                (folder / f"{name}-{run.__name__}-{number}.ll").write_text(without_names(text))
            compiled.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
