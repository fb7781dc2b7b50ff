"""Torch's functions on sharded tensors give what they give on whole ones, gradients included, or are refused."""

# ruff: noqa: E501
import copy
import re

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils
from torch_geometric.data import Data

from edgefuse.distributed import shard
from tests.distributed.workers import on_workers
from tests.support import random_edges

N, E, W = 23, 90, 6
IDS = torch.tensor([22, 3, 3, 0, 17])


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


KEPT = [np.arange(E) % 7 != drop for drop in (3, 4)]


def written_back(x):
    y = x * 1
    y[5:20] *= 2
    y[3] += 1
    return y


def stale_slice(x):
    y = x * 1
    first = y[:4]
    y.mul_(2)
    return first + 1


def in_place(x):
    y = x * 1
    y += x[:, :1]
    y[:, 1:3].mul_(2)
    return y.relu_()


# Each takes features that need a gradient, the data, and the model.
CASES = {
    "pointwise": lambda x, d, m: (2 - x).exp() / (1 + x**2) * torch.where(x > 0, x, 0.1) + F.gelu(x).clamp(max=1),
    "in place": lambda x, d, m: in_place(x),
    "plain rows": lambda x, d, m: x * torch.linspace(0, 1, N)[:, None] + torch.arange(N)[:, None] + torch.ones(N, W),
    "sizes are the whole's": lambda x, d, m: x.sum() / len(x) / x.size(0) / x.numel() / d.num_nodes / d.num_edges,
    "sums": lambda x, d, m: x.sum(0) + x.mean(0) + x.mean() + x.sum(1, keepdim=True) + x.t().sum(1),
    "extremes": lambda x, d, m: x.amax(0) + x.min(0).values + x.max() + x.argmax(0) + x.argmin() + x.max(1)[0][:, None],
    "ties": lambda x, d, m: (x - x.detach() + x.detach().round()).amax(0),
    "moments": lambda x, d, m: x.var(0) + x.std() + x.var(0, unbiased=False) + x.std(1, keepdim=True),
    "norms": lambda x, d, m: x.norm() + x.norm(1, dim=0) + F.normalize(x) + F.normalize(x, dim=0) + x.norm(float("inf")),
    "softmax": lambda x, d, m: x.softmax(0) + F.log_softmax(x, dim=1) + x.logsumexp(0) + x.log_softmax(0),
    "truth": lambda x, d, m: x * (x > 9).any() + (x > -9).all(0) + torch.count_nonzero(d.y) + torch.equal(x, x * 1),
    "shapes": lambda x, d, m: x.view(-1, 2, 3).permute(2, 0, 1).flatten(1).T.reshape(N, W).unsqueeze(0).squeeze(),
    "stacks": lambda x, d, m: torch.stack([x, x * 2]).reshape(-1, W).view(2, N, W).sum(0),
    "joins": lambda x, d, m: torch.cat([x, x[d.mask], torch.ones(2, W)])[5:-1],
    "splits": lambda x, d, m: sum(x.chunk(2, 1)) * x.split(7)[1].sum() + x.unbind(1)[2][:, None] + x.narrow(0, -3, 2).sum(),
    "repeats": lambda x, d, m: x.repeat(2, 2).repeat_interleave(2, 0),
    "products": lambda x, d, m: x @ (x.t() @ x) + torch.einsum("ni,nj->ij", x, x)[0] + torch.bmm(x[:, :, None], x[:, None])[:, 0],
    "masks": lambda x, d, m: x[d.mask][d.y[d.mask] > 0] * x[x > 0].mean(),
    "one row of a mask": lambda x, d, m: x + x[torch.arange(N) == 4] + x[d.y > 99].sum(),
    "plain indices": lambda x, d, m: x[IDS] + x[-1] + x[2:12:2] + x[IDS, IDS % W][:, None] + x[IDS.tolist(), 1:2],
    "nonzero": lambda x, d, m: x[d.mask.nonzero().flatten()] + x[torch.where(d.mask)[0]],
    "own class": lambda x, d, m: x[torch.arange(N), d.y] + x.gather(1, d.y[:, None])[:, 0] + F.one_hot(d.y).sum(1),
    "edges": lambda x, d, m: (x[d.edge_index[0]] * x[d.edge_index[1]]).sum(1) * d.edge_weight + x[d.edge_index].sum((0, 2)),
    "writes": lambda x, d, m: written(x, d.mask, 1.0) + written(x, IDS[2:], x[:3]) + written(x, x > 1, 0.0) + written(x, d.mask, x[d.mask] * 2) + written(x, 4, x[0]),
    "scatters": lambda x, d, m: sum(utils.scatter(x[d.edge_index[1 - end]], d.edge_index[end], 0, N, how) for end in (0, 1) for how in ("sum", "mean", "max", "mul")),
    "pools": lambda x, d, m: pyg.global_mean_pool(x, d.y) + pyg.global_max_pool(x, d.y) + pyg.global_max_pool(x, None),
    "degrees": lambda x, d, m: x * utils.degree(d.edge_index[0], N)[:, None],
    "graph edits": lambda x, d, m: m.gcn(x, utils.to_undirected(d.edge_index)) + m.gcn(x, d.edge_index[:, d.edge_weight > 0.5]),
    "weighted": lambda x, d, m: m.gcn(x, d.edge_index, d.edge_weight) + m.gcn(x, d.edge_index, x[d.edge_index[0], 0].sigmoid()),
    "reversed": lambda x, d, m: m.gat(x, d.edge_index.flip(0)),
    "edge features": lambda x, d, m: m.gat(x, d.edge_index, d.edge_weight),
    "attention weights": lambda x, d, m: m.gat(x, d.edge_index, return_attention_weights=True)[1][1],
    "embedded nodes": lambda x, d, m: m.gcn(m.table.weight, d.edge_index) + m.table(d.y) + x,
    "batch norm": lambda x, d, m: m.norm(x) + m.norm.running_var,
    "graph norms": lambda x, d, m: m.graph_norm(x) + pyg.PairNorm()(x) + F.layer_norm(x, (W,)),
    "checkpointed": lambda x, d, m: checkpoint(m.gcn, x, d.edge_index, use_reentrant=False),
    "classes": lambda x, d, m: F.cross_entropy(x, d.y, torch.arange(W) + 1.0, ignore_index=1, label_smoothing=0.1) + F.nll_loss(x, d.y, reduction="sum") + F.cross_entropy(x, x.softmax(1)),
    "losses": lambda x, d, m: F.mse_loss(x, d.x) + F.binary_cross_entropy_with_logits(x[:, 0], d.mask.double()) + F.kl_div(x, d.x.abs(), reduction="batchmean"),
    "metrics": lambda x, d, m: x * (x.argmax(1) == d.y)[d.mask].double().mean().item() + torch.bincount(d.y).max() + x[:, 0].sort()[0][3],
    "numpy masks": lambda x, d, m: sum(m.gcn(x, d.edge_index[:, keep]) * at for at, keep in enumerate(KEPT, 1)),
    "sizes that coincide": lambda x, d, m: x[torch.arange(N) < W].sum() + torch.ones(W) * x @ torch.ones(W, W) + torch.ones(W).diag().sum(),
    "slices written back": lambda x, d, m: written_back(x),
    "more indices": lambda x, d, m: x[range(N), d.y][:, None] + x[d.y - 1] + x[d.mask, d.y[d.mask]].sum() + written(x, (slice(None), IDS[1:4]), 0.0),
    "sequences": lambda x, d, m: m.jump([x, x * 2]) + pyg.InstanceNorm(W)(x) + torch.cdist(x, torch.eye(W)),
    "more losses": lambda x, d, m: F.multilabel_soft_margin_loss(x, (d.x > 0).double()) + F.triplet_margin_loss(x, d.x, x * 2) + F.multi_margin_loss(x, d.y),
    "odds and ends": lambda x, d, m: torch.column_stack([x, torch.as_tensor(d.y, dtype=x.dtype)]).sum() + x.nanmean(0) + torch.outer(x[:, 0], x[0]) + (1 in d.y) + d.x.aminmax().max,
}  # fmt: skip


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 3)


REFUSED = {
    "all pairs": (lambda x, d, m: x @ x.t(), "matmul at .*test_rules.py:\\d+ would combine rows"),
    "running sum": (lambda x, d, m: x.cumsum(0), "cumsum at .* would combine rows"),
    "no rule": (lambda x, d, m: torch.fft.rfft(x).real, "fft_rfft at .* has no rule"),
    "own backward": (lambda x, d, m: Twice.apply(x), "TwiceBackward.* comes from an autograd.Function"),
    "flipped rows": (lambda x, d, m: x.flip(1, 0), "flip at .* would combine rows"),
    "written slice": (
        lambda x, d, m: (y := x * 1)[:5].zero_().sum() + y,
        "slice of rows that was changed in place",
    ),
    "written row": (lambda x, d, m: (y := x * 1)[3].zero_() + y, "slice of rows that was changed in place"),
    "stale slice": (lambda x, d, m: stale_slice(x), "slice of rows whose original has changed"),
    "changed data": (lambda x, d, m: x + d.x.mul_(1), "changes data.x in place"),
}


def problem():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"gcn": pyg.GCNConv(W, W), "gat": pyg.GATConv(W, 3, 2, edge_dim=1), "table": nn.Embedding(N, W)}
    )
    model.update(
        {
            "norm": nn.BatchNorm1d(W),
            "graph_norm": pyg.GraphNorm(W),
            "jump": pyg.JumpingKnowledge("lstm", W, 2),
        }
    )
    model.shift = nn.Parameter(torch.randn(N, W))
    data = Data(torch.randn(N, W), random_edges(N, N, E), y=torch.randint(3, (N,)), mask=torch.rand(N) < 0.5)
    data.edge_weight = torch.rand(E)
    return model, data


def weighed(case, model):
    def loss(data):
        out = case(data.x + model.shift, data, model)
        return (out * torch.linspace(-1, 2, out.numel()).view(out.shape)).sum()

    return loss


def all_cases(mesh):
    torch.set_default_dtype(torch.float64)
    np.set_printoptions(threshold=5)  # so that the two masks read alike
    (model, data), found = problem(), {}
    stock = copy.deepcopy(model)
    with shard(data, model, torch.optim.SGD(model.parameters(), 0.0), mesh=mesh) as job:
        for name, case in (CASES | {name: case for name, (case, _) in REFUSED.items()}).items():
            try:
                ours = [job.step(weighed(case, model)), [p.grad for p in model.parameters()]]
                stock.zero_grad()
                (loss := weighed(case, stock)(data)).backward()
                torch.testing.assert_close(ours, [loss.item(), [p.grad for p in stock.parameters()]])
                found[name] = "equal"
            except Exception as error:
                found[name] = f"{type(error).__name__}: {error}"
    return found


@pytest.fixture(scope="module")
def outcomes():
    return on_workers(3, all_cases, "3x1")


@pytest.mark.parametrize("name", CASES)
def test_equal_to_the_whole(name, outcomes):
    assert [each[name] for each in outcomes] == ["equal"] * 3


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_the_reason(name, outcomes):
    assert all(re.search(f"cannot be sharded: .*{REFUSED[name][1]}", each[name]) for each in outcomes), (
        outcomes[0][name]
    )
