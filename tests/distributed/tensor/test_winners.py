"""A max or min over lazy messages has stock's float32 gradients on a sharded graph."""

import copy

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import EdgeConv

import edgefuse
from edgefuse.distributed import shard
from tests.distributed.workers import on_workers
from tests.pyg.catalogue import EDGES, N, W, pna


def errors():
    """For each layer, whether it ran on our kernels, and its gradients' error as a share of their norm."""
    torch.manual_seed(0)
    mlps = [nn.Sequential(nn.Linear(2 * W, 40), nn.ReLU()) for _ in range(2)]
    layers = [EdgeConv(mlps[0]), EdgeConv(mlps[1], "min", flow="target_to_source"), pna(2, divide_input=True)]
    model, data, found = nn.ModuleList(layers), Data(torch.randn(N, W), EDGES), []
    stock = copy.deepcopy(model)
    sum(layer(data.x, EDGES).sin().sum() for layer in stock).backward()
    with shard(data, model, torch.optim.SGD(model.parameters(), lr=0.0), mesh="2x1") as job:
        for layer, twin in zip(model, stock, strict=True):
            edgefuse.report(reset=True)
            job.step(lambda part, layer=layer: layer(part.x, part.edge_index).sin().sum())
            ours, theirs = (
                torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (layer, twin)
            )
            found.append(
                (edgefuse.report().layers[0].accelerated, float((ours - theirs).norm() / theirs.norm()))
            )
    return found


def test_edge_conv_and_pna_on_two_workers():
    for found in on_workers(2, errors):
        assert found[0][0] and found[2][0]
        assert max(error for _, error in found) < 1e-4
