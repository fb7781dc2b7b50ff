"""Point-cloud networks in plain torch, which keep their channels first: DGCNN, PointNet++ and Point Transformer.

Each finds its neighbours at every step, from all distances within a cloud.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import shapes
from benchmarks.workloads.training import Workload, placed, training

CLASSES = 40


def nearest(centres: Tensor, points: Tensor, count: int) -> Tensor:
    with torch.no_grad():
        return torch.cdist(centres, points).topk(count, largest=False).indices


def neighbours(rows: Tensor, ids: Tensor) -> Tensor:
    """[clouds, centres, neighbours, features]."""
    return rows[torch.arange(len(rows), device=rows.device).view(-1, 1, 1), ids]


def shared_mlp(*widths: int, slope: float = 0) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 1, bias=False)).append(nn.BatchNorm2d(outputs))
        layers.append(nn.LeakyReLU(slope) if slope else nn.ReLU())
    return layers


class DGCNN(nn.Module):
    """Wang et al.'s four EdgeConv layers, on 20 neighbours in feature space."""

    def __init__(self) -> None:
        super().__init__()
        widths = itertools.pairwise([3, 64, 64, 128, 256])
        self.convs = nn.ModuleList(shared_mlp(2 * inputs, outputs, slope=0.2) for inputs, outputs in widths)
        self.embedding = shared_mlp(512, 1024, slope=0.2)
        self.head = nn.Linear(1024, CLASSES)

    def forward(self, pos: Tensor) -> Tensor:
        found = [pos.transpose(1, 2)]
        for conv in self.convs:
            x = found[-1].transpose(1, 2).contiguous()
            own = x.unsqueeze(2).repeat(1, 1, 20, 1)
            edges = torch.cat([neighbours(x, nearest(x, x, 20)) - own, own], dim=3)
            found.append(conv(edges.permute(0, 3, 1, 2).contiguous()).max(dim=-1)[0])
        return self.head(self.embedding(torch.cat(found[1:], dim=1).unsqueeze(-1)).flatten(2).max(dim=-1)[0])


class PointNet2(nn.Module):
    """Qi et al.'s two levels of set abstraction. The points are in random order, so the first are the centres."""

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList([shared_mlp(3 + 3, 64, 64, 128), shared_mlp(3 + 128, 128, 128, 256)])
        self.whole = shared_mlp(256, 256, 512, 1024)
        self.head = nn.Linear(1024, CLASSES)

    def forward(self, pos: Tensor) -> Tensor:
        x = pos
        for mlp, count, members in zip(self.levels, (512, 128), (32, 64), strict=True):
            centres = pos[:, :count].contiguous()
            ids = nearest(centres, pos, members)
            groups = torch.cat([neighbours(pos, ids) - centres.unsqueeze(2), neighbours(x, ids)], dim=-1)
            x = torch.max(mlp(groups.permute(0, 3, 2, 1)), 2)[0].permute(0, 2, 1)
            pos = centres
        return self.head(self.whole(x.permute(0, 2, 1).unsqueeze(-1)).flatten(2).max(dim=-1)[0])


class NeighbourNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2).contiguous()).transpose(1, 2).contiguous()


class VectorAttention(nn.Module):
    """Eight channels share each weight."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.position = nn.Sequential(nn.Linear(3, 3), NeighbourNorm(3), nn.ReLU(True), nn.Linear(3, width))
        self.weights = nn.Sequential(
            *(NeighbourNorm(width), nn.ReLU(True), nn.Linear(width, width // 8)),
            *(NeighbourNorm(width // 8), nn.ReLU(True), nn.Linear(width // 8, width // 8)),
        )

    def forward(self, x: Tensor, pos: Tensor, ids: Tensor) -> Tensor:
        offsets = self.position(pos[ids] - pos.unsqueeze(1))
        weights = self.weights(self.key(x)[ids] - self.query(x).unsqueeze(1) + offsets).softmax(dim=1)
        values = (self.value(x)[ids] + offsets).unflatten(-1, (8, -1))
        return (values * weights.unsqueeze(2)).sum(dim=1).flatten(1)


class PointTransformer(nn.Module):
    """Four of Zhao et al.'s layers, of width 64 on 16 neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(3, 64)
        self.layers = nn.ModuleList(VectorAttention(64) for _ in range(4))
        self.head = nn.Linear(64, CLASSES)

    def forward(self, pos: Tensor) -> Tensor:
        clouds, points, _ = pos.shape
        starts = points * torch.arange(clouds, device=pos.device).view(-1, 1, 1)
        ids = (nearest(pos, pos, 16) + starts).flatten(0, 1)
        pos = pos.flatten(0, 1)
        x = self.embedding(pos)
        for layer in self.layers:
            x = x + layer(x, pos, ids).relu()
        return self.head(x.view(clouds, points, -1).mean(dim=1))


def classifier(network: Callable[[], nn.Module]) -> Workload:
    """Batches of 8 clouds of 1,024 points, as in ModelNet40."""
    clouds = [placed(shapes.point_cloud(1024, 1, CLASSES)) for _ in range(64)]
    pos = torch.stack([cloud.pos for cloud in clouds]).split(8)
    labels = torch.cat([cloud.y for cloud in clouds]).split(8)
    batches = itertools.cycle(zip(pos, labels, strict=True))
    model = network()

    def loss() -> Tensor:
        points, classes = next(batches)
        return functional.cross_entropy(model(points), classes)

    return training(model, torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9), loss)


CASES = {
    "dgcnn": partial(classifier, DGCNN),
    "pointnet2": partial(classifier, PointNet2),
    "point-transformer": partial(classifier, PointTransformer),
}
