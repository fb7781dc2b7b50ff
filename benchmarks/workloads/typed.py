"""Node classification on graphs with several types of node or edge, after PyG's own examples."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, HGTConv, Linear, RGCNConv, SAGEConv, to_hetero
from torch_geometric.transforms import ToUndirected

from benchmarks import graphs
from benchmarks.workloads.training import Workload, placed, training

WIDTH = 64
TRAINING_SHARE = 0.8
# A fiftieth of ogbn-mag.
MAG_NODES = {"paper": 14_728, "author": 22_693, "institution": 175, "field": 1_199}
MAG_EDGES = {
    ("author", "affiliated_with", "institution"): 20_880,
    ("author", "writes", "paper"): 142_913,
    ("paper", "cites", "paper"): 108_325,
    ("paper", "has_topic", "field"): 150_102,
}


def skewed(choices: int, count: int, exponent: float = 0.5) -> Tensor:
    """Draws whose frequencies follow a power law, with shuffled ids."""
    weights = (torch.randperm(choices) + 1.0) ** -exponent
    return torch.multinomial(weights, count, replacement=True)


def acm() -> HeteroData:
    """Only papers have features. Authors and subjects get random ones, where ogbn-mag's have metapath2vec's."""
    keywords, classes, edges = graphs.acm()
    data = HeteroData()
    data["paper"].x = keywords
    data["paper"].y = classes
    for kind, edge_index in edges.items():
        data[kind].x = torch.randn(int(edge_index[1].max()) + 1, 128)
        data["paper", "has", kind].edge_index = edge_index
    return ToUndirected()(data)


def generated(
    nodes: dict[str, int], edges: dict[tuple[str, str, str], int], features: int, classes: int
) -> HeteroData:
    data = HeteroData()
    for kind, count in nodes.items():
        data[kind].x = torch.randn(count, features)
    data["paper"].y = torch.randint(classes, (nodes["paper"],))
    for (source, name, target), count in edges.items():
        ends = [skewed(nodes[source], count), skewed(nodes[target], count)]
        data[source, name, target].edge_index = torch.stack(ends)
    return data


def mag_like() -> HeteroData:
    return ToUndirected()(generated(MAG_NODES, MAG_EDGES, 128, 349))


def many_relations() -> HeteroData:
    """A hundred relations of 500 edges between five types of 400 nodes, as in a biomedical knowledge graph."""
    kinds = ["paper", "gene", "drug", "disease", "pathway"]
    edges = {(kinds[at % 5], f"relation{at}", kinds[at // 5 % 5]): 500 for at in range(100)}
    return generated(dict.fromkeys(kinds, 400), edges, WIDTH, 8)


class SAGE(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = SAGEConv((-1, -1), WIDTH)
        self.conv2 = SAGEConv((-1, -1), classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


def hetero_sage(data: HeteroData, classes: int) -> nn.Module:
    return to_hetero(SAGE(classes), data.metadata(), aggr="sum")


class HeteroGNN(nn.Module):
    def __init__(self, data: HeteroData, classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            HeteroConv({kind: SAGEConv((-1, -1), WIDTH) for kind in data.edge_types}) for _ in range(2)
        )
        self.lin = Linear(WIDTH, classes)

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: dict[Any, Tensor]) -> dict[str, Tensor]:
        for conv in self.convs:
            x_dict = {kind: x.relu() for kind, x in conv(x_dict, edge_index_dict).items()}
        return {"paper": self.lin(x_dict["paper"])}


class HGT(nn.Module):
    def __init__(self, data: HeteroData, classes: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict({kind: Linear(-1, WIDTH) for kind in data.node_types})
        self.convs = nn.ModuleList(HGTConv(WIDTH, WIDTH, data.metadata(), heads=2) for _ in range(2))
        self.lin = Linear(WIDTH, classes)

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: dict[Any, Tensor]) -> dict[str, Tensor]:
        x_dict = {kind: self.encoders[kind](x).relu_() for kind, x in x_dict.items()}
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return {"paper": self.lin(x_dict["paper"])}


def paper_classification(build: Any, load: Any) -> Workload:
    data = placed(load())
    y = data["paper"].y
    train_mask = placed(torch.rand(len(y)) < TRAINING_SHARE)
    model = placed(build(data, int(y.max()) + 1))
    with torch.no_grad():  # which gives the lazy layers their sizes
        model(data.x_dict, data.edge_index_dict)

    def loss() -> Tensor:
        out = model(data.x_dict, data.edge_index_dict)["paper"]
        return functional.cross_entropy(out[train_mask], y[train_mask])

    return training(model, torch.optim.Adam(model.parameters(), lr=0.005), loss)


class RGCN(nn.Module):
    def __init__(self, nodes: int, relations: int, classes: int, **decomposition: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(nodes, WIDTH))
        self.conv1 = RGCNConv(WIDTH, WIDTH, relations, **decomposition)
        self.conv2 = RGCNConv(WIDTH, WIDTH, relations, **decomposition)
        self.lin = nn.Linear(WIDTH, classes)

    def forward(self, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        x = self.conv1(self.embedding, edge_index, edge_type).relu()
        x = functional.dropout(x, p=0.2, training=self.training)
        return self.lin(self.conv2(x, edge_index, edge_type))


def entity_classification(nodes: int, triples: int, relations: int, **decomposition: int) -> Workload:
    """Half of the relations are the inverses of the others."""
    edge_index = torch.stack([skewed(nodes, triples), skewed(nodes, triples)])
    edge_type = skewed(relations // 2, triples, exponent=1.0)
    edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    edge_type = torch.cat([edge_type, edge_type + relations // 2])
    y = torch.randint(8, (nodes,))
    train_mask = torch.rand(nodes) < TRAINING_SHARE
    edge_index, edge_type, y, train_mask = placed((edge_index, edge_type, y, train_mask))
    model = RGCN(nodes, relations, 8, **decomposition)

    def loss() -> Tensor:
        return functional.cross_entropy(model(edge_index, edge_type)[train_mask], y[train_mask])

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


wordnet_like = partial(entity_classification, 10_236, 35_360, 40)  # a quarter of WN18
freebase_like = partial(entity_classification, 1_818, 34_014, 474)  # an eighth of FB15k-237

CASES = {
    "hetero-sage-acm": partial(paper_classification, hetero_sage, acm),
    "hetero-sage-mag": partial(paper_classification, hetero_sage, mag_like),
    "hetero-sage-100": partial(paper_classification, hetero_sage, many_relations),
    "hetero-conv-100": partial(paper_classification, HeteroGNN, many_relations),
    "hgt-acm": partial(paper_classification, HGT, acm),
    "rgcn-40": wordnet_like,
    "rgcn-40-bases": partial(wordnet_like, num_bases=10),
    "rgcn-40-blocks": partial(wordnet_like, num_blocks=4),
    "rgcn-474": freebase_like,
    "rgcn-474-bases": partial(freebase_like, num_bases=30),
    "rgcn-474-blocks": partial(freebase_like, num_blocks=4),
}
