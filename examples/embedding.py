"""A force-directed graph embedding, whose update is one fused pass: the sum of sigmoid(dot) * x_source."""

import torch

import edgefuse

NODES = 4000
GROUPS = 8
DEGREE = 20
WIDTH = 32
torch.manual_seed(0)

# Each node has neighbours in its own group, and at every step as many negative samples, picked at random.
target = torch.arange(NODES).repeat(DEGREE)
same_group = torch.randint(NODES // GROUPS, target.shape) * GROUPS + target % GROUPS
neighbours = edgefuse.Graph(torch.stack([same_group, target]), NODES)


def similar(x_source: torch.Tensor, x_target: torch.Tensor, edge: None) -> torch.Tensor:
    return torch.sigmoid((x_source * x_target).sum(-1, keepdim=True)) * x_source


x = 0.01 * torch.randn(NODES, WIDTH)
for _ in range(100):
    negatives = edgefuse.Graph(torch.stack([torch.randint(NODES, target.shape), target]), NODES)
    # The gradient of log sigmoid(dot) for neighbours, and of log sigmoid(-dot) for negatives.
    pull = edgefuse.spmm(neighbours, x) - edgefuse.propagate(neighbours, similar, x, x)
    x = x + 0.02 * (pull - edgefuse.propagate(negatives, similar, x, x))

nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).argmin(1)
share = (nearest % GROUPS == torch.arange(NODES) % GROUPS).float().mean()
print(f"{share:.0%} of the nodes lie nearest to one of their own group")
