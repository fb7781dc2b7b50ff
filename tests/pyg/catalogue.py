"""Every conv layer of PyG in a small form, which Triton's interpreter and sharded jobs can run quickly.

`typical_layers.py` has the layers as people configure them, and docs/layers.md counts only those.
"""

import functools

import pytest
import torch
from torch import nn
from torch_geometric.nn import conv

import edgefuse
from tests.support import LargestTensor, outputs_and_gradients, random_edges

N, E, W, D = 40, 3000, 16, 3
EDGES = random_edges(N, N, E)
RELATION = ("a", "to", "a")
METADATA = (["a"], [RELATION])
DEGREES = torch.tensor([0, 3, 5, 2])

NEED_EXTENSIONS = {
    *("CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv", "FusedGATConv"),
    *("DynamicEdgeConv", "GravNetConv", "XConv", "SplineConv", "PANConv"),
}

# How the CASES below run. All others run on lazy tensors, and make no edges-by-features tensor.
ON_FAST_PATHS = {
    *("GCNConv", "SAGEConv", "GINConv", "GraphConv", "GATConv", "GATv2Conv", "TransformerConv"),
    *("APPNP", "LGConv", "GCN2Conv", "GINEConv", "ChebConv", "TAGConv", "AntiSymmetricConv", "DirGNNConv"),
    *("NNConv", "GMMConv"),
}
RUN_STOCK = {"ARMAConv", "DNAConv", "FastRGCNConv", "MeshCNNConv", "RGATConv", "WLConv"}
NOT_FUSED = {*RUN_STOCK, "FeaStConv", "HEATConv", "PointGNNConv", "SuperGATConv"}


def mlp(inputs, outputs=W):
    return nn.Sequential(nn.Linear(inputs, W), nn.ReLU(), nn.Linear(W, outputs))


def data(*shape):
    return _data(shape, torch.get_default_dtype())


@functools.cache  # so that it does not count as a tensor that the layer made
def _data(shape, dtype):
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype)


def kinds(count, rows):
    return torch.arange(rows) % count


def plain(x):
    return x, EDGES


def with_attributes(width):
    return lambda x: (x, EDGES, data(E, width))


# name -> (constructor arguments, the call's arguments from x)
CASES = {
    **{
        name: (lambda: (W, W), plain)
        for name in (
            *(
                "GCNConv",
                "SAGEConv",
                "GraphConv",
                "ResGatedGraphConv",
                "TAGConv",
                "ARMAConv",
                "SGConv",
                "MFConv",
            ),
            *("LEConv", "ClusterGCNConv", "GENConv", "EGConv", "GeneralConv", "MixHopConv"),
        )
    },
    **{
        name: (lambda: (W, W, 2), plain)
        for name in ("GATConv", "GATv2Conv", "TransformerConv", "SuperGATConv", "FeaStConv", "ChebConv")
    },
    **dict.fromkeys(("SimpleConv", "LGConv", "AGNNConv", "WLConvContinuous"), (tuple, plain)),
    **{
        name: (lambda: (W, W, 2), lambda x: (x, EDGES, kinds(2, E)))
        for name in ("RGCNConv", "FastRGCNConv", "RGATConv", "FiLMConv")
    },
    "GatedGraphConv": (lambda: (W, 2), plain),
    "GINConv": (lambda: (mlp(W),), plain),
    "GINEConv": (lambda: (mlp(W),), with_attributes(W)),
    "SSGConv": (lambda: (W, W, 0.1, 2), plain),
    "APPNP": (lambda: (3, 0.1), plain),
    "SignedConv": (lambda: (W, W, True), lambda x: (x, EDGES, EDGES.flip(0))),
    "DNAConv": (lambda: (W,), lambda x: (torch.stack([x, x * 2], 1), EDGES)),
    "PointNetConv": (
        lambda: (nn.Sequential(nn.Linear(W + D, W), nn.ReLU()),),
        lambda x: (x, data(N, D), EDGES),
    ),
    "PPFConv": (
        lambda: (nn.Sequential(nn.Linear(W + 4, W), nn.ReLU()),),
        lambda x: (x, data(N, D), data(N, D) - 0.5, EDGES),
    ),
    "PointTransformerConv": (lambda: (W, W), lambda x: (x, data(N, D), EDGES)),
    "PointGNNConv": (lambda: (mlp(W, D), mlp(W + D), mlp(W)), lambda x: (x, data(N, D), EDGES)),
    "GMMConv": (lambda: (W, W, D, 2), with_attributes(D)),
    "NNConv": (lambda: (W, W, nn.Linear(D, W * W)), with_attributes(D)),
    "CGConv": (lambda: (W, D), with_attributes(D)),
    "EdgeConv": (lambda: (nn.Sequential(nn.Linear(2 * W, W), nn.ReLU()),), plain),
    "HypergraphConv": (lambda: (W, W), plain),
    "PNAConv": (lambda: (W, W, ["mean", "max", "std"], ["identity"], DEGREES), plain),
    "GCN2Conv": (lambda: (W, 0.1), lambda x: (x, x * 2, EDGES)),
    "FAConv": (lambda: (W,), lambda x: (x, x * 2, EDGES)),
    "PDNConv": (lambda: (W, W, D, 2), with_attributes(D)),
    "WLConv": (tuple, lambda x: (kinds(3, N), EDGES)),
    "HEATConv": (lambda: (W, W, 2, 2, 4, D, 4), lambda x: (x, EDGES, kinds(2, N), kinds(2, E), data(E, D))),
    "HGTConv": (lambda: (W, W, METADATA, 2), lambda x: ({"a": x}, {RELATION: EDGES})),
    "HANConv": (lambda: (W, W, METADATA, 2), lambda x: ({"a": x}, {RELATION: EDGES})),
    "HeteroConv": (
        lambda: ({RELATION: conv.ResGatedGraphConv(W, W)},),
        lambda x: ({"a": x}, {RELATION: EDGES}),
    ),
    "GPSConv": (lambda: (W, conv.ResGatedGraphConv(W, W)), plain),
    "AntiSymmetricConv": (lambda: (W,), plain),
    "DirGNNConv": (lambda: (conv.SAGEConv(W, W),), plain),
    "MeshCNNConv": (
        lambda: (W, W),
        lambda x: (x, torch.stack([kinds(N, 4 * N).roll(1), torch.arange(4 * N) // 4])),
    ),
}


def deep_mlp(inputs, norm=nn.Identity):
    return nn.Sequential(
        nn.Linear(inputs, 64), norm(64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, W)
    )


def pna(towers, outputs=2 * W, **options):
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    return conv.PNAConv(W, outputs, aggregators, scalers, DEGREES, towers=towers, **options)


def with_positions(x):
    return x, data(N, D), EDGES


# Deeper messages, towers and maxima, for the float32 test. name -> (the layer, the call's arguments from x)
RECIPES = {
    "EdgeConv, two Linears": (lambda: conv.EdgeConv(mlp(2 * W)), plain),
    "EdgeConv, three Linears": (lambda: conv.EdgeConv(deep_mlp(2 * W)), plain),
    "EdgeConv, one wide Linear": (
        lambda: conv.EdgeConv(nn.Sequential(nn.Linear(2 * W, 64), nn.LeakyReLU(0.2))),
        plain,
    ),
    "EdgeConv, LayerNorm": (lambda: conv.EdgeConv(deep_mlp(2 * W, nn.LayerNorm), "min"), plain),
    "PointNetConv, three Linears": (lambda: conv.PointNetConv(deep_mlp(W + D), mlp(W)), with_positions),
    "PointTransformerConv, MLPs": (lambda: conv.PointTransformerConv(W, W, mlp(D), mlp(W)), with_positions),
    "PNAConv, towers of 8": (lambda: pna(2, divide_input=True), plain),
    "PNAConv, max and mean": (
        lambda: conv.PNAConv(2 * W, W, ["max", "mean"], ["identity"], DEGREES, towers=4, divide_input=True),
        lambda x: (torch.cat([x, x.sin()], 1), EDGES),
    ),
    "PNAConv, towers of 4": (lambda: pna(4, divide_input=True), plain),
    "PNAConv, 5 towers of 16": (lambda: pna(5, 75, edge_dim=D), with_attributes(D)),
    "PNAConv, deep towers": (lambda: pna(2, divide_input=True, pre_layers=2, post_layers=2), plain),
    "GENConv, max": (lambda: conv.GENConv(W, W, "max", norm="layer"), with_attributes(W)),
    "GINEConv, max": (lambda: conv.GINEConv(deep_mlp(W), edge_dim=D, aggr="max"), with_attributes(D)),
    "GeneralConv, heads": (lambda: conv.GeneralConv(W, W, aggr="max", heads=2, attention=True), plain),
    "SAGEConv, pooling": (lambda: conv.SAGEConv(W, 64, "max", project=True), plain),
}


class Case(nn.Module):
    def __init__(self, name):
        super().__init__()
        make, self.arguments = (CASES | RECIPES)[name]
        self.conv = make() if name in RECIPES else getattr(conv, name)(*make())

    def forward(self, x):
        out = self.conv(*self.arguments(x))
        return (out["a"] if isinstance(out, dict) else out) + x[:, :1]


def measure(name):
    """Stock's results, ours, the report, and whether ours made a tensor of half the edges by all features."""
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # some layers make tensors of the default type
    try:
        case, x = Case(name).to(EDGES.device), torch.randn(N, W, requires_grad=True)
        stock = outputs_and_gradients(case, (x,), [x])
        edgefuse.report(reset=True)
        with edgefuse.patch(), pytest.MonkeyPatch.context() as monkeypatch:
            ours = outputs_and_gradients(case, (x,), [x])
            report = edgefuse.report()
            watch = LargestTensor(monkeypatch, may_copy=data(E, W))  # backward reads a copy of edge_attr
            largest = watch.during(lambda: outputs_and_gradients(case, (x,), [x]))
    finally:
        torch.set_default_dtype(default)
    fused = largest < E * W * 0.45 and any(layer.accelerated for layer in report.layers)
    return stock, ours, report, fused


def path_taken(report):
    methods = [layer.method for layer in report.layers if layer.accelerated and layer.kind != "dropout"]
    if not methods:
        return "stock"
    return "lazy tensors" if any("own code" in method for method in methods) else "fast path"


def expected_path(name):
    if name in RUN_STOCK:
        return "stock"
    return "fast path" if name in ON_FAST_PATHS else "lazy tensors"
