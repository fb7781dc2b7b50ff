"""Models whose time is neither in a sum over edges nor in an MLP on them: Node2Vec, and a gated graph network."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GatedGraphConv, Node2Vec
from torch_geometric.utils import degree, sort_edge_index

from benchmarks import graphs
from benchmarks.workloads.training import Workload, endless, placed, training


class SkipGram(Node2Vec):
    """Node2Vec's table and loss, without its sampler, for which stock needs an extension."""

    def __init__(self, nodes: int, width: int) -> None:
        nn.Module.__init__(self)
        self.embedding = nn.Embedding(nodes, width, sparse=True)
        self.embedding_dim = width
        self.EPS = 1e-15


def _walks(edge_index: Tensor, starts: Tensor, length: int) -> Tensor:
    """Uniform ones. The edges are sorted by their sources, and each end of one has an edge of its own."""
    degrees = degree(edge_index[0], dtype=torch.int64)
    firsts = degrees.cumsum(0) - degrees
    nodes = [starts]
    for _ in range(length - 1):
        choices = torch.randint(1 << 30, starts.shape) % degrees[nodes[-1]]
        nodes.append(edge_index[1, firsts[nodes[-1]] + choices])
    return torch.stack(nodes, dim=1)


def node2vec() -> Workload:
    """PyG's example on arxiv-like: 128 nodes a batch, with 10 walks of 20 steps in windows of 10."""
    data = graphs.labelled("arxiv-like")
    edge_index = sort_edge_index(data.edge_index)
    connected = edge_index[0].unique()

    def batch() -> tuple[Tensor, ...]:
        starts = connected[torch.randint(len(connected), (128,))].repeat(10)
        random_walks = torch.cat([starts[:, None], torch.randint(len(data.x), (len(starts), 19))], dim=1)
        walks = (_walks(edge_index, starts, 20), random_walks)
        return tuple(each.unfold(1, 10, 1).flatten(0, 1) for each in walks)

    batches = endless([batch() for _ in range(16)])
    model = SkipGram(len(data.x), 128)
    optimiser = torch.optim.SparseAdam(list(model.parameters()), lr=0.01)
    return training(model, optimiser, lambda: model.loss(*next(batches)))


def gated_graph_network() -> Workload:
    """Four rounds of GatedGraphConv at width 128, on a quarter of arxiv-like."""
    data = placed(graphs.labelled("arxiv-quarter"))
    conv, head = model = nn.ModuleList([GatedGraphConv(128, 4), nn.Linear(128, int(data.y.max()) + 1)])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.001)
    return training(
        model, optimiser, lambda: functional.cross_entropy(head(conv(data.x, data.edge_index)), data.y)
    )


CASES = {"node2vec": node2vec, "ggnn": gated_graph_network}
