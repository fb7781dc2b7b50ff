"""PyG's conv layers as people configure them, for the tables in docs/layers.md.

Where PyG's examples, benchmarks or models use a layer, its options follow theirs, at a width of 64 or more.
The layers are given as source text, so that the page shows exactly what was run.
"""

from dataclasses import dataclass

import torch
import torch_geometric.nn
from torch import nn

from tests.support import random_edges

NODES = 40
EDGES = 7000
RELATIONS = 4
EDGE_TYPES = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "by", "author")]


@dataclass(frozen=True)
class Setup:
    layer: str  # the expression that builds it
    arguments: str = "x, edge_index"
    width: int = 64  # of x
    edge_width: int = 0  # of edge_attr

    @property
    def name(self):
        return self.layer.partition("(")[0]

    def build(self):
        names = {
            **vars(torch_geometric.nn),
            "metadata": (["paper", "author"], EDGE_TYPES),
            "edge_types": EDGE_TYPES,
            "deg": torch.tensor([0, 3, 5, 2]),
            "aggregators": ["mean", "min", "max", "std"],
            "scalers": ["identity", "amplification", "attenuation"],
        }
        return eval(self.layer, names)


class Model(nn.Module):
    """One layer and its inputs. Node and edge features need gradients, as they do behind an encoder."""

    def __init__(self, setup):
        super().__init__()
        self.conv = setup.build()
        self.arguments = setup.arguments
        self.x = nn.Parameter(torch.randn(NODES, setup.width))
        self.edge_attr = nn.Parameter(torch.randn(EDGES, setup.edge_width))
        edge_index = random_edges(NODES, NODES, EDGES)
        parts = [part.contiguous() for part in edge_index.chunk(len(EDGE_TYPES), dim=1)]
        self.data = {
            "edge_index": edge_index,
            "neg_edge_index": edge_index.flip(0),
            "edge_index_dict": dict(zip(EDGE_TYPES, parts, strict=True)),
            "edge_weight": torch.rand(EDGES),
            "edge_type": torch.arange(EDGES) % RELATIONS,
            "node_type": torch.arange(NODES) % 2,
            "pseudo": torch.rand(EDGES, 3),
            "pos": torch.rand(NODES, 3),
            "normal": torch.randn(NODES, 3),
            "mesh_index": torch.stack(
                [torch.arange(4 * NODES).roll(1) % NODES, torch.arange(4 * NODES) // 4]
            ),
        }

    def forward(self):
        features = {
            "x": self.x,
            "x_0": self.x * 2,
            "x_all": torch.stack([self.x, self.x * 2], 1),
            "x_dict": {"paper": self.x, "author": self.x * 2},
            "edge_attr": self.edge_attr,
        }
        out = eval(f"conv({self.arguments})", {"conv": self.conv, **self.data, **features})
        if isinstance(out, dict):
            out = torch.cat(list(out.values()), dim=1)
        return out + self.x[:, :1]  # WLConv's own result has no gradient


WITH_EDGE_ATTR = "x, edge_index, edge_attr"
WITH_EDGE_TYPE = "x, edge_index, edge_type"
WITH_EDGE_WEIGHT = "x, edge_index, edge_weight"
WITH_POSITIONS = "x, pos, edge_index"
TYPED = "x_dict, edge_index_dict"

SETUPS = [
    Setup("AGNNConv()"),
    Setup("APPNP(K=10, alpha=0.1)"),
    Setup("ARMAConv(64, 64, num_stacks=3, num_layers=2, shared_weights=True, dropout=0.25)"),
    Setup("AntiSymmetricConv(64, num_iters=3)"),
    Setup("CGConv(64, dim=41, batch_norm=True)", WITH_EDGE_ATTR, edge_width=41),
    Setup("ChebConv(64, 64, K=3)"),
    Setup("ClusterGCNConv(64, 64, diag_lambda=1.0)"),
    Setup("DNAConv(128, heads=8, groups=16, dropout=0.8)", "x_all, edge_index", width=128),
    Setup("DirGNNConv(SAGEConv(64, 64), root_weight=False)"),
    Setup('EGConv(64, 64, ["sum", "mean", "max"], num_heads=4, num_bases=4)'),
    Setup("EdgeConv(MLP([128, 64, 64]))"),
    Setup("EdgeConv(MLP([128, 64, 64], norm=None))"),
    Setup("FAConv(64, dropout=0.5)", "x, x_0, edge_index"),
    Setup("FastRGCNConv(64, 64, num_relations=4, num_bases=2)", WITH_EDGE_TYPE),
    Setup("FeaStConv(64, 64, heads=8)"),
    Setup("FiLMConv(64, 64, num_relations=4)", WITH_EDGE_TYPE),
    Setup("GATConv(64, 8, heads=8, dropout=0.6)"),
    Setup("GATConv(64, 16, heads=4, edge_dim=16)", WITH_EDGE_ATTR, edge_width=16),
    Setup("GATv2Conv(64, 8, heads=8, dropout=0.6)"),
    Setup("GATv2Conv(64, 16, heads=4, edge_dim=16)", WITH_EDGE_ATTR, edge_width=16),
    Setup("GCN2Conv(64, alpha=0.1, theta=0.5, layer=1)", "x, x_0, edge_index"),
    Setup("GCNConv(64, 64)"),
    Setup('GENConv(64, 64, aggr="softmax", learn_t=True, norm="layer")', WITH_EDGE_ATTR, edge_width=64),
    Setup("GINConv(MLP([64, 64, 64]), train_eps=True)"),
    Setup("GINEConv(MLP([64, 64, 64]), train_eps=True)", WITH_EDGE_ATTR, edge_width=64),
    Setup("GMMConv(64, 64, dim=3, kernel_size=25)", "x, edge_index, pseudo"),
    Setup(
        "GPSConv(64, GINEConv(MLP([64, 64, 64], norm=None)), heads=4)",
        "x, edge_index, edge_attr=edge_attr",
        edge_width=64,
    ),
    Setup("GatedGraphConv(64, num_layers=3)"),
    Setup("GeneralConv(64, 64, heads=4, attention=True)"),
    Setup("GraphConv(64, 64)", WITH_EDGE_WEIGHT),
    Setup("HANConv(64, 128, metadata, heads=8, dropout=0.6)", TYPED),
    Setup(
        "HEATConv(64, 64, 2, 4, edge_type_emb_dim=16, edge_dim=16, edge_attr_emb_dim=16, heads=4)",
        "x, edge_index, node_type, edge_type, edge_attr",
        edge_width=16,
    ),
    Setup("HGTConv(64, 64, metadata, heads=2)", TYPED),
    Setup("HeteroConv({kind: SAGEConv(64, 64) for kind in edge_types})", TYPED),
    Setup("HypergraphConv(64, 64)"),
    Setup("LEConv(64, 64)", WITH_EDGE_WEIGHT),
    Setup("LGConv()"),
    Setup("MFConv(64, 64)"),
    Setup("MeshCNNConv(64, 64)", "x, mesh_index"),
    Setup("MixHopConv(64, 64, powers=[0, 1, 2])"),
    Setup('NNConv(64, 64, MLP([3, 25, 64 * 64], norm=None), aggr="mean")', "x, edge_index, pseudo"),
    Setup("PDNConv(64, 64, edge_dim=16, hidden_channels=32)", WITH_EDGE_ATTR, edge_width=16),
    Setup(
        "PNAConv(75, 75, aggregators, scalers, deg, edge_dim=50, towers=5)",
        WITH_EDGE_ATTR,
        width=75,
        edge_width=50,
    ),
    Setup("PPFConv(MLP([68, 64, 64]), MLP([64, 64]))", "x, pos, normal, edge_index"),
    Setup("PointGNNConv(MLP([64, 64, 3]), MLP([67, 64, 64]), MLP([64, 64, 64]))", WITH_POSITIONS),
    Setup("PointNetConv(MLP([67, 64, 64, 128]), add_self_loops=False)", WITH_POSITIONS),
    Setup(
        "PointTransformerConv(64, 64, MLP([3, 64, 64], norm=None), MLP([64, 64, 64], norm=None))",
        WITH_POSITIONS,
    ),
    Setup("RGATConv(64, 64, num_relations=4)", WITH_EDGE_TYPE),
    Setup("RGCNConv(64, 64, num_relations=4, num_blocks=4)", WITH_EDGE_TYPE),
    Setup("ResGatedGraphConv(64, 64)"),
    Setup("SAGEConv(64, 64)"),
    Setup("SGConv(64, 64, K=2)"),
    Setup("SSGConv(64, 64, alpha=0.05, K=16)"),
    Setup("SignedConv(64, 32, first_aggr=True)", "x, edge_index, neg_edge_index"),
    Setup('SimpleConv(aggr="mean", combine_root="self_loop")'),
    Setup("SuperGATConv(64, 8, heads=8, dropout=0.6, edge_sample_ratio=0.8)"),
    Setup("TAGConv(64, 64, K=3)"),
    Setup("TransformerConv(64, 32, heads=2, beta=True, dropout=0.3)"),
    Setup("TransformerConv(64, 32, heads=2, dropout=0.1, edge_dim=64)", WITH_EDGE_ATTR, edge_width=64),
    Setup("WLConv()", "node_type, edge_index"),
    Setup("WLConvContinuous()"),
]
