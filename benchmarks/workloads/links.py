"""Link prediction: decoders on a GCN's embeddings, LightGCN, and knowledge graph embeddings."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torch_geometric.nn import DistMult, GCNConv, KGEModel, LightGCN, TransE
from torch_geometric.utils import coalesce, negative_sampling

from benchmarks import graphs
from benchmarks.workloads.training import Workload, endless, placed, training


class DotDecoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, z: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        return (z[src] * z[dst]).sum(dim=-1)


class MLPDecoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(2 * width, width)
        self.second = nn.Linear(width, 1)

    def forward(self, z: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        pairs = torch.cat([z[src], z[dst]], dim=-1)
        return self.second(self.first(pairs).relu()).view(-1)


class LinkPredictor(nn.Module):
    def __init__(self, features: int, width: int, decoder: type[nn.Module]) -> None:
        super().__init__()
        self.conv1 = GCNConv(features, width)
        self.conv2 = GCNConv(width, width)
        self.decoder = decoder(width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_label_index: Tensor) -> Tensor:
        z = self.conv2(self.conv1(x, edge_index).relu(), edge_index)
        return self.decoder(z, edge_label_index[0], edge_label_index[1])


def link_prediction(decoder: type[nn.Module]) -> Workload:
    """Every edge of an eighth of ogbl-collab, against as many negatives, which are drawn at each step."""
    data = placed(graphs.labelled("collab-eighth"))
    positives = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    model = LinkPredictor(data.x.size(1), 128, decoder)

    def loss() -> Tensor:
        negatives = negative_sampling(data.edge_index, data.x.size(0), positives.size(1))
        edge_label_index = torch.cat([positives, negatives], dim=-1)
        edge_label = torch.cat([data.x.new_ones(positives.size(1)), data.x.new_zeros(negatives.size(1))])
        out = model(data.x, data.edge_index, edge_label_index)
        return functional.binary_cross_entropy_with_logits(out, edge_label)

    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), loss)


def _popular(choices: int, count: int) -> Tensor:
    """Draws ids whose frequencies have a heavy tail."""
    weights = (torch.randperm(choices) + 1.0) ** -0.7
    return torch.multinomial(weights, count, replacement=True)


def light_gcn() -> Workload:
    """The BPR loss on batches of 8,192, with Gowalla's users and items and a third of its check-ins."""
    users = 29_858
    items = 40_981
    visits = placed(coalesce(torch.stack([_popular(users, 340_000), users + _popular(items, 340_000)])))
    edge_index = torch.cat([visits, visits.flip(0)], dim=1)
    batches = endless(DataLoader(range(visits.size(1)), batch_size=8192, shuffle=True))
    model = LightGCN(users + items, embedding_dim=64, num_layers=3)

    def loss() -> Tensor:
        positives = visits[:, next(batches)]
        other_items = torch.randint(users, users + items, (positives.size(1),), device=visits.device)
        edge_label_index = torch.cat([positives, torch.stack([positives[0], other_items])], dim=1)
        positive_rank, negative_rank = model(edge_index, edge_label_index).chunk(2)
        return model.recommendation_loss(positive_rank, negative_rank, node_id=edge_label_index.unique())

    return training(model, torch.optim.Adam(model.parameters(), lr=0.001), loss)


def knowledge_graph(kind: type[KGEModel]) -> Workload:
    """FB15k-237's entities, relations and triples, in eight batches an epoch."""
    entities = 14_541
    relations = 237
    triples = [placed(_popular(choices, 272_115)) for choices in (entities, relations, entities)]
    model = kind(entities, relations, hidden_channels=256)
    batches = endless(model.loader(*triples, batch_size=34_015, shuffle=True))
    return training(model, torch.optim.Adam(model.parameters(), lr=0.01), lambda: model.loss(*next(batches)))


CASES = {
    "link-dot": partial(link_prediction, DotDecoder),
    "link-mlp": partial(link_prediction, MLPDecoder),
    "lightgcn": light_gcn,
    "transe": partial(knowledge_graph, TransE),
    "distmult": partial(knowledge_graph, DistMult),
}
