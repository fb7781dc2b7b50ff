"""The other ways in which programs write a gather, a product or a scatter. Each fuses as the usual one does."""

import re

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import edgefuse
from edgefuse.frontend.lazy.tensor import Lazy
from tests.support import only_entry, ours_stock_and_exact

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, EDGES, WIDTH, MEMBERS = 60, 700, 20, 5

SPELLINGS = [
    "z[a, :] * z[b, ...]",
    "torch.linalg.vector_norm(torch.stack([z[a] - z[b].cos(), z[a] * z[b]], 2), dim=(1, 2))",
    "torch.einsum('eu,ej->euj', z[a], z[b, :9])",
    "(lambda v: v * v.norm(dim=-1, keepdim=True).sigmoid())(z[a, :18].view(-1, 6, 3))",
    "torch.cross(z[a, :18].view(-1, 6, 3), z[b][:, None, :3], dim=-1)",
    "torch.linalg.cross(z[a, :18].view(-1, 3, 6), z[b, 2:].view(-1, 3, 6), dim=1)",
    "z[a].roll(3, 1) * z[b].view(-1, 4, 5).flip(1, 2).roll((1, -2), (1, 2)).flatten(1)",
    "z[a].view(-1, 5, 4) @ z[b, :16].view(-1, 4, 4)",
    "z[b, :4].view(-1, 2, 2).mT @ z[a].view(-1, 2, 10)",
    "z[a].view(-1, 2, 10) @ z[b].view(-1, 2, 10).mT",
    "z[a][:, :, None] @ z[b][:, None, :3]",
    "z[a].view(-1, 10, 2).amin(2) * z[b].amax(1, True)",
    "torch.stack([z[a].tanh(), z[b] * z[a], z[b] @ w]).mean(0)",
    "torch.stack([z[firsts][:, None] - z[negatives], z[negatives].cos()]).norm(dim=0).sum(2)",
    "zeros.index_add(0, torch.cat([b, torch.arange(60)]), torch.cat([z[a] * z[b], z]).tanh(), alpha=0.5)",
    "zeros.scatter_reduce(0, spread, z[a].tanh(), 'sum', include_self=True)",
    "(lambda x: x.__setitem__(x < 0.1, -1) or x.__setitem__(a % 3 == 0, 0.5) or x)(z[a] * z[b])",
    "(z[a] * z[b]).view(-1, 2, 10).softmax(-1) + z[a].view(-1, 2, 10).softmax(1)",
    "functional.layer_norm((z[a] * z[b]).view(-1, 2, 10), (10,), w[0, :10], w[1, :10])",
    "(clouds[which, near] - clouds[:, :, None].repeat(1, 1, 5, 1)).tanh().sum(2)",
    "z.view(2, 20, 30).mT[which, near].tanh().sum(2)",
    "z.view(2, 20, 30).mT.gather(1, near.view(2, -1, 1).repeat(1, 1, 20)).tanh()",
    "(z[a] + z.repeat_interleave(degrees, dim=0)).tanh().sum(1)",
    "torch.repeat_interleave(clouds, degrees[:30].int(), 1).tanh()",
    "z[a].tanh().repeat_interleave(2, 0).sum(1)",
    "z[a].view(-1, 2, 10).tanh().repeat_interleave(2, 1).sum(2)",
    "torch.segment_reduce(z[a].tanh(), 'sum', lengths=degrees)",
    "torch.segment_reduce(z[a].view(-1, 2, 10) * 2, 'mean', offsets=pointers, initial=0)",
    "z[a, :10] * z[b, 10:]",
    "(lambda q, k: q[a] * k.index_select(0, b))(*z.chunk(2, -1))",
    "(lambda q, k: q[a] * k[b])(*z[torch.arange(60)].view(60, 2, 2, 5).unbind(1))",
    "z.view(60, 2, 10).transpose(0, 1)[:, a].tanh()",
    "z.t()[a % 20, :15].tanh()",
    "w.expand(3, -1, -1).index_select(1, a % 20).tanh()",
    "clouds[..., 5:][which, near].tanh()",
    "z[:, 10:].gather(0, spread[:, :10]).tanh()",
    "z[a.numpy()] * z[pairs.int().numpy()[:, 1], :]",
    "(z[a] * z[b])[(a < 20).numpy()].tanh()",
    "torch.nan_to_num(z[a] + 1 / z[b].detach().relu(), posinf=3) * z[b]",
    "z[a] * (functional.cosine_similarity(z[a], z[b]).mul(0.9).acos()[:, None] * w[0]).cos()",
    "torch.cat([z[a] * z[b], z[a[:300]] * z[b[400:]]]).relu() @ w",
    "torch.cat([(z[a] @ w).tanh() * b[:, None], (z[b] @ w).tanh() * a[:, None], (z[a] @ w).tanh() * a[:, None]])",
    "zeros.index_add(0, ends.flatten(), torch.cat([z[a], w[b % 20]], -2).tanh())",
    "(lambda rows: torch.cat([rows, rows]).mul_(2).tanh())(torch.cat([z[a], z[b]], 1))",
    "torch.stack([z[a].tanh(), z[b].tanh()]).max(0).values",
    "z[a - 60, :] * w[b % 20 - 1]",
    "clouds[:, a % 30 - 15].tanh()",
    "(z[a] - z[b]).square().mean()",
    "torch.sum(z[a].view(-1, 2, 10).tanh() * 3)",
    "functional.mse_loss(z[a], z[b])",
    "functional.l1_loss(z[a] * z[b], w[0].repeat(700, 1), reduction='sum')",
    "functional.huber_loss(z[a], z[b], delta=0.7, reduction='none')",
    "torch.nn.SmoothL1Loss(beta=2)(z[a].detach(), z[b])",
    "(z[a] - z[b]).var(1)",
    "z[a] / (z[a] * z[b]).std(-1, unbiased=False, keepdim=True)",
    "(z[a] * z[b]).logsumexp(-1)",
    "z[a] - torch.logsumexp(z[b], dim=1, keepdim=True)",
    "w[:2].view(1, 40).mm(torch.cat([z[a], z[b]], 1).t())",
    "(w[:5] @ (z[a] * z[b]).T).mul_(2)",
    "z[a, 1::2] * z[..., b, :10]",
    "z.view(2, 30, 20)[:, a % 30, :].tanh()",
    "z.view(60, 2, 10)[a, :, 1:].tanh()",
    "z[a] * (z[a] * z[b]).sum(1, keepdim=True).repeat(1, 20)",
    "z[a] * z[b, :10].repeat(1, 2)",
    "(z[a] * z[b]) @ w[0]",
    "torch.mv(z[a] * z[b], w[0])",
    "torch.einsum('ij,j->i', z[a] * z[b], w[0])",
    "torch.einsum('ij,jk,ik->i', z[a], w, z[b])",
    "functional.bilinear(z[a], z[b], w[None], w[0, :1])",
    "torch.bilinear(input1=z[a], input2=z[b].tanh(), weight=w[None], bias=None)",
    "torch.einsum('ehd,hd->eh', z[a].view(-1, 4, 5), w[0].view(4, 5))",
    "functional.dropout(torch.einsum('nhc, hc -> nh', [z[a].view(-1, 2, 10), w[0].view(2, 10)]))",
    "functional.linear(z[a].view(-1, 2, 10), w[:7, :10], w[0, :7]).tanh()",
    "functional.linear((z[a] * z[b]).view(-1, 4, 5), weight=w[:5, :5]).norm(dim=1)",
    "functional.glu(z[a] * z[b])",
    "functional.logsigmoid(z[a] * z[b] * 5)",
    "functional.pad(z[a, :7], (3, 10)) * z[b]",
    "functional.pad(z[a, :7], [0, 13], value=0.0) * z[b]",
    "z[a].clamp(1e-4, 100) ** (w[0, :1] + 2)",
    "z[a].abs() ** w[0].abs()",
    "functional.pairwise_distance(z[a], z[b] + 1)",
    "functional.prelu(z[a] * z[b], w[0])",
    "functional.prelu(z[a] * z[b], w[0, :1])",
    "(z[firsts][:, None] * z[negatives]).sum(-1)",
    "(z[firsts].unsqueeze(1) - z[negatives]).norm(p=1, dim=2)",
    "torch.bmm(z[negatives], z[firsts].unsqueeze(2))",
    "z[negatives].relu().mean(1)",
    "z[negatives].tanh().sum(-2, keepdim=True)",
    "zeros.index_put((b,), z[a].tanh(), accumulate=True)",
    "zeros.index_put_([b], z[a].tanh(), True)",
    "zeros.scatter_reduce(0, spread, z[a].tanh(), 'mean', include_self=False)",
    "zeros.scatter_reduce_(0, spread, z[a].tanh(), 'sum', include_self=False)",
    "zeros.scatter_add(0, b[:, None].repeat(1, 20), z[a].tanh())",
    "zeros.index_reduce(0, b, z[a].tanh(), 'mean', include_self=False)",
    "zeros.index_reduce_(0, b, z[a].tanh(), 'amax', include_self=False)",
    "z.gather(0, spread) * z[a]",
    "torch.gather(z * 2, -2, index=b[:, None].repeat(1, 20)).tanh()",
    "torch.take_along_dim(z, b[:, None], 0).tanh()",
    "clouds.gather(1, near.view(2, -1, 1).expand(-1, -1, 20)).tanh()",
    "clouds[which, near].tanh().sum(2)",
    "(clouds[which, near, :] - clouds[:, :, None]).tanh().mean(-2)",
    "(clouds[which, near] * clouds.unsqueeze(2).expand(-1, -1, 5, -1)).sum(2, keepdim=True)",
    "(torch.cat([clouds[which, near], clouds[:, :, None].repeat(1, 1, 5, 1)], -1) @ w.view(40, 10)).amax(2)",
    "(clouds[which, near] @ w).relu().max(2)[0]",
    "torch.min(z[negatives].tanh(), dim=1, keepdim=True).values",
    "z[negatives].relu().amin(1)",
    "z[negatives].sum(0)",
    "((z[negatives] @ w / 4).softmax(1) * z[negatives]).sum(1)",
    "torch.einsum('bk,bkd->bd', (z[negatives] @ w[0] / 4).softmax(-1), z[negatives])",
    "torch.einsum('bnkf,bnkf->bnf', clouds[which, near].softmax(2), clouds[which, near].tanh())",
    "z[firsts, :5].unsqueeze(1) @ z[negatives]",
    "torch.bmm(z[firsts, :5].unsqueeze(1), z[negatives])",
    "torch.mul(*z[ends]).sum(1)",
    "(lambda both: both[0].tanh() * both[-1] + both[0])(z[ends])",
    "(lambda both: torch.cat([both[:700], both[700:, 3:]], 1) @ torch.ones_like(z[:37]))(z[ends.flatten()])",
    "torch.sub(*z[ends.flatten()].chunk(2)).norm(dim=1)",
    "z[ends][1].tanh()",
    "z[ends].diff(dim=0).tanh()",
    "z[ends].prod(0)",
    "z[ends].mean(0, keepdim=True).tanh()",
    "z[ends.t()].reshape(-1, 40).relu() @ w.view(40, 10)",
    "functional.dropout(z[ends.T].flatten(1))",
    "z[ends.t()].contiguous().view(-1, 40).tanh()",
    "z[pairs].prod(1).sum(1)",
    "(lambda both: both[:, 0] * both[:, 1].tanh())(z[pairs])",
    "z[pairs].view(-1, 40).tanh() @ w.view(40, 10)",
    "functional.dropout(z[negatives].flatten(1)) @ w.view(100, 4)",
]
# These only look like one of those.
LOOK_ALIKES = [
    "z[a].repeat_interleave(2, 1).tanh()",
    "z[a].repeat_interleave(torch.tensor([2]), 0).tanh()",
    "z[a].repeat_interleave(2).tanh()",
    "torch.segment_reduce(z[a], 'sum', lengths=degrees, initial=1)",
    "torch.segment_reduce(z[a], 'mean', lengths=degrees).nan_to_num(5)",
    "torch.segment_reduce(z[a], 'sum', offsets=pointers[1:])",
    "torch.segment_reduce(z[a], 'max', lengths=degrees[:-1])",
    "z[:30, None].repeat(2, 1, 5, 1).sub_(clouds[which, near]).tanh()",
    "clouds[which, near] * clouds[:, :, None].repeat(1, 1, 5, 1).index_fill(1, torch.tensor(29), 1).cumprod(2)",
    "clouds[which, near] * torch.ones(2, 30, 5, 20).index_put((torch.tensor(-1),) * 4, torch.tensor(3.0))",
    "z.view(5, 2, 6, 20).permute(1, 2, 3, 0)[which, near % 6].tanh()",
    "torch.stack([z[a], z[b], z[a] * z[b]], -1).max(-1)[0]",
    "torch.stack([z[a].tanh(), z[b] * 2])[1] * z[a]",
    "((z[a] * z[b]) @ w).view(-1, 5, 4).amax(1)",
    "((z[a] * z[b]) @ w)[:, 2:5].amin(1)[a < 9]",
    "torch.stack([z[a].tanh(), z[b] * z[a]]).amax(0)",
    "torch.stack([z[a].tanh(), z[b] * z[a]]).sum(0, True)",
    "torch.stack([z[a].tanh(), z[b] * z[a]]).view(4, 350, 20).sum(0)",
    "torch.cat([z[a].tanh(), z[b] * z[a]])[650:800] * 2",
    "(lambda x: (x[:700].mul_(2), x.view(2, 700, 20).sum(0))[1])(torch.cat([z[a].tanh(), z[b] * 3]))",
    "(lambda x: (torch.stack([x, z[b].tanh()]), x.mul_(2))[0].mean(0))(z[a] * 3)",
    "(lambda x: x.__setitem__(a % 3, 0.5) or x)(z[a] * z[b])",
    "z[a].roll(3) + z[b].roll(1, 0).flip(0, 1)",
    "z[a].roll((1, 2), (1, 1))",
    "z[a].view(-1, 4, 5).mT.flip(1)",
    "z[a].view(-1, 4, 5).amax((0, 2))",
    "torch.linalg.cross(z[a, :18].view(-1, 6, 3), w[:6, :3][None])",
    "functional.layer_norm(z[a].view(-1, 2, 10), (2, 10))",
    "z[a] * ((z[a] > 0).sum(1, keepdim=True) // 3 + (z[b] > 0).sum())",
    "z[a, 3]",
    "z[a, None]",
    "torch.einsum('ehh,hh->eh', z[a, :16].view(-1, 4, 4), w[0, :16].view(4, 4))",
    "torch.einsum('ehd,hd->eh', z[a].view(-1, 4, 5), w[:1, :5])",
    "functional.linear(z[a].view(-1, 2, 10), w[:1, :10])",
    "functional.linear(z[a].view(-1, 2, 10), w[0, :10])",
    "functional.linear(z[a].view(-1, 2, 10), w[:7, :10], w[:2, :7])",
    "functional.linear(z[a].view(-1, 2, 10).mT, w[:7, :2])",
    "functional.glu(z[a], 0)",
    "functional.pad(z[a], (-2, 3))",
    "functional.pad(z[a], (1, 1), value=2)",
    "functional.pad(z[a], (1, 1), 'reflect')",
    "z[a].repeat(2, 1)",
    "z[a].sum(1).repeat(1)",
    "z[a, b % 20]",
    "z[1:, a % 20]",
    "functional.l1_loss(z[a], z[b].double()).to(z.dtype)",
    "functional.smooth_l1_loss(z[a], z[b], beta=0)",
    "functional.dropout(functional.mse_loss(z[b].t().contiguous().t(), z[a], reduction='none'))",
    "torch.ops.aten.mse_loss(z[a], z[b], 2)",
    "z[a].mean(dtype=torch.float64).to(z.dtype)",
    "z[a].sum(None, True)",
    "z[a].var()",
    "z[a].std(0)",
    "z[a].view(-1, 2, 10).var(-1)",
    "z[a].logsumexp((0, 1))",
    "w @ z[a].t()",
    "w[0] @ z[a].t()",
    "w[:3] @ z[a][:20]",
    "z[a, 20:]",
    "torch.stack([z[a], z[b]]).mean(0).tanh()",
    "torch.cat([z[a] * z[b], z[a] + z[b]])",
    "torch.cat([z[a] * 2, z[b] * 3])",
    "torch.cat([z[a] * w[0], z[b] * w[1]])",
    "torch.cat([(z[a] * z[b]) @ w, (z[a] * z[b]) @ w.t()])",
    "torch.cat([z[a] * z[b], z[a] * w[0]])",
    "torch.cat([z[a], z, z[b]])",
    "torch.cat([functional.dropout(z[a]), functional.dropout(z[b])])",
    "torch.cat([(z[a] * z[b]).softmax(1), (z[b] * z[b]).softmax(1)])",
    "torch.stack([z[a], z[b]], -3).tanh() * z[a]",
    "torch.stack([z[a], z[b]]).transpose(0, 1).tanh()",
    "torch.atan2(z[a], z[b]).mul_(2).tanh()",
    "(lambda rows: (rows.sinh().relu_(), rows.mul_(2))[0] * rows)(z[a].detach()) * z[b]",
    "z.t()[a % 20, :5]",
    "functional.dropout(z.view(60, 2, 10).mT[a])",
    "functional.dropout(z.view(2, 30, 20).permute(2, 1, 0)[:, a % 30])",
    "functional.bilinear(z[a], z[b], w.view(2, 20, 10).repeat(1, 1, 2))",
    "zeros.index_put((b - 60,), z[a], accumulate=True)",
    "zeros.index_put((torch.arange(60),), z[a[:60]])",
    "(zeros + 1).scatter_reduce(0, spread, z[a], 'mean', include_self=False)",
    "zeros.scatter_reduce(0, spread, z[a], 'mean')",
    "z[negatives].sum((1, 2))",
    "z[negatives].sum((0, 1))",
    "z[negatives].prod(1)",
    "z[ends.t()][:, 0].tanh()",
    "functional.dropout(z[ends.t()])",
    "functional.dropout(z[ends.t()].reshape(-1, 2, 4, 5))",
    "z[ends.t()].mul_(2).flatten(0, 1)",
    "z[ends.t()].reshape(shape=(-1,)).tanh()",
    "torch.flatten(z[ends.t()], 1).detach_() * w[0, 0]",
    "(lambda both: (both.flatten(2).mul_(3), both.tanh())[1])(z[ends.t()])",
    "z.view(60, 2, 10)[ends.t()].flatten(1).tanh()",
    "z[ends][:, :, 3].tanh()",
    "z[ends][0, 5:-5:2].tanh()",
    "z[a][1::2] * z[a][::2]",
    "z[a].view(-1)[10:-10].view(-1, 20).tanh()",
    "z[a][100:].t() @ z[b][:600]",
    "(lambda both: both[0].tanh() * both)(z[ends])",
    "(lambda both: both[:, :1] * both)(z[pairs])",
    "(lambda both: (both[0] * 2, both[0].mul_(3), both[1].add_(both[0]))[0] * both[1])(z[ends])",
    "(lambda both: (both[0], both.mul_(3))[0].tanh())(z[ends])",
    "z[negatives].transpose(0, 1).max(1).values",
    "z[negatives][:, 1:].amax(1)",
    "torch.max(z[negatives], z[firsts][:, None])",
    "z[negatives].softmax(1, torch.float64).to(z.dtype)",
    "z.gather(0, (spread + torch.arange(20)) % 60)",
    "z.gather(0, spread[:, :10])",
    "z[a].gather(1, spread % 20)",
    "torch.take_along_dim(z, b)",
    "clouds[which, near - 30]",
    "clouds[which, near, 3]",
    "zeros.scatter_add(0, (spread + torch.arange(20)) % 60, z[a])",
    "zeros.index_reduce(0, b, z[a], 'amax')",
    "(zeros + 1).index_reduce(0, b, z[a].tanh(), 'prod')",
    "torch.einsum('bk,bkd->db', z[firsts, :5], z[negatives])",
    "torch.einsum('bk,bkd->bd', z[firsts, :1], z[negatives])",
    "z[firsts, :10].view(-1, 2, 5) @ z[negatives]",
]
MISTAKES = [
    "z.repeat_interleave(degrees - 1, 0)",
    "z.repeat_interleave(degrees[1:], 0)",
    "z.repeat_interleave(degrees, 0, output_size=701)",
    "torch.segment_reduce(z[a], 'sum', lengths=degrees + 1)",
    "torch.stack([z[a] * 2, z[b][:, 1:] + 1])",
    "(z[a] * 2).__setitem__(torch.ones(20, dtype=torch.bool), 0)",
    "z[a].flip(1, -1)",
    "z[a].amax((1, 1))",
    "z[a].roll((1, 2), 1)",
    "torch.linalg.cross(z[a], z[b])",
    "torch.linalg.cross(z[a, :18].view(-1, 6, 3), z[b, :6].view(-1, 2, 3))",
    "z[a].view(-1, 4, 5).softmax(3)",
    "functional.layer_norm(z[a].view(-1, 2, 10), (10,), w[0])",
    "z[a, :, :]",
    "z[a.clamp(min=60), :]",
    "z[a - 61]",
    "torch.stack([z[a], z[b[1:]]])",
    "torch.cat([z[a], z[b].view(-1, 2, 10)])",
    "z[a.numpy() + 2]",
    "z[a.numpy()[::-1]]",
    "z.index_select(0, a - 1)",
    "functional.mse_loss(z[a], z[b], reduction='all')",
    "functional.huber_loss(z[a], z[b], delta=0)",
    "w[:2, 1:] @ z[a].t()",
    "z[a, ::-1]",
    "functional.linear(z[a].view(-1, 2, 10), w)",
    "z[ends.t()].reshape(-1, 41)",
    "z[ends.t()].view(-1, 40)",
    "functional.glu(z[a, 1:])",
    "torch.einsum('ehd,hd->eh', z[a].view(-1, 4, 5), w[:4, :4])",
    "z[a] @ w[0, 1:]",
    "functional.bilinear(z[a], z[b, 1:], w[None])",
    "torch.bmm(z[negatives], z[firsts[1:]].unsqueeze(2))",
    "zeros.index_put((b.clamp(min=60),), z[a], accumulate=True)",
    "z.gather(0, spread - 1)",
    "z.gather(0, spread + 2)",
    "z.gather(0, b)",
    "clouds[which, near + 1]",
    "clouds[which + 1, near]",
    "clouds[torch.arange(3).view(3, 1, 1), near]",
    "zeros.index_reduce(0, b, z[a], 'sum', include_self=False)",
    "z[negatives].max(3)",
    "z[negatives].sum((1, -2))",
    "z[firsts, :4].unsqueeze(1) @ z[negatives]",
    "torch.einsum('bk,bkd->bd', z[firsts, :4], z[negatives])",
    "torch.einsum('bk,bkd->bx', z[firsts, :5], z[negatives])",
]


def names(dtype=torch.float32):
    torch.manual_seed(0)
    z, w = (torch.randn(rows, WIDTH).to(dtype).requires_grad_() for rows in (NODES, WIDTH))
    a, b = torch.randint(NODES - 1, (2, EDGES))  # the last node has no edge
    indices = {"a": a, "b": b, "spread": b[:, None].expand(-1, WIDTH)}
    indices |= {"firsts": a[::MEMBERS], "negatives": b.view(-1, MEMBERS)}
    indices |= {"clouds": z.view(2, 30, WIDTH), "which": torch.arange(2).view(2, 1, 1)}
    indices |= {"ends": torch.stack([a, b]), "pairs": torch.stack([a, b], 1)}
    degrees = b.bincount(minlength=NODES)
    indices |= {"degrees": degrees, "pointers": functional.pad(degrees.cumsum(0), (1, 0))}
    indices |= {"near": b[:300].view(2, 30, MEMBERS) % 30}
    return {"torch": torch, "functional": functional, "z": z, "w": w, "zeros": torch.zeros_like(z), **indices}


def results(text, dtype):
    given = names(dtype)
    out = eval(text, given)
    out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype))
    return [out.detach(), *(given[name].grad for name in "zw" if given[name].grad is not None)]


def assert_as_exact_as_stock(text):
    """Returns the report's entries from before the comparison, which reads the whole result."""
    triples, layers = ours_stock_and_exact(lambda dtype: results(text, dtype))
    for mine, theirs, true in triples:
        assert (mine.shape, mine.dtype, mine.is_contiguous()) == (
            theirs.shape,
            theirs.dtype,
            theirs.is_contiguous(),
        )
        assert (mine - true).norm() <= 2 * (theirs - true).norm() + 2e-7 * true.norm()
    return layers


@pytest.mark.parametrize("text", SPELLINGS)
def test_it_fuses_with_stocks_results(text, small_stages):
    layers = assert_as_exact_as_stock(text)
    assert any(layer.accelerated for layer in layers)
    assert [layer.made_real for layer in layers if layer.made_real] == []


@pytest.mark.parametrize("text", LOOK_ALIKES)
def test_a_look_alike_keeps_its_meaning(text, small_stages):
    assert_as_exact_as_stock(text)


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_raises_torchs_error(text, small_stages):
    with pytest.raises((IndexError, RuntimeError, ValueError)) as stock:
        eval(text, names())
    with edgefuse.patch(), pytest.raises(stock.type, match=re.escape(str(stock.value)[:20])):
        eval(text, names())


def test_a_batched_gather_is_no_view_and_so_may_be_written_after_a_checkpoint(small_stages):
    given = names()
    batch = given["z"].view(2, 30, WIDTH)
    with edgefuse.patch():
        rows = checkpoint(lambda x: x[:, given["a"] % 30], batch, use_reentrant=True)
        assert type(rows) is Lazy
        rows.mul_(2)
    assert torch.equal(rows, 2 * batch[:, given["a"] % 30])


@pytest.mark.parametrize("how", ["max", "min", "amax", "amin"])
@pytest.mark.parametrize("odd", [0, torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("shape", "dim"), [((-1, MEMBERS, WIDTH), 1), ((EDGES, 10, 2), -1), ((EDGES, 2, 10), 1)]
)
def test_ties_and_odd_values_among_members_or_heads_win_as_in_stock(how, odd, shape, dim, small_stages):
    def extremes():
        given = names()
        table = given["z"].detach().round().index_fill(0, torch.arange(0, NODES, 2), odd).requires_grad_()
        if shape[0] == EDGES:
            table = table.detach().t().reshape(table.shape).requires_grad_()
        out = getattr(table[given["b"] if shape[0] == EDGES else given["negatives"]].view(shape), how)(dim)
        values, *indices = out if isinstance(out, tuple) else [out]
        return values, indices, torch.autograd.grad(values, table, torch.randn(values.shape))

    stock = extremes()
    with edgefuse.patch():
        torch.testing.assert_close(extremes(), stock, equal_nan=True)


@pytest.mark.parametrize("dim", [1, 2])
def test_the_winners_among_a_products_heads_are_found_however_it_is_sliced(dim, small_stages):
    """A few columns of a product are dot products, which round otherwise than the whole does."""
    given = names()
    with edgefuse.patch():
        values, one_hot = (eval("((z[a] * z[b]) @ w).view(-1, 5, 4)", given) for _ in range(2))
        best, places = values.max(dim, keepdim=True)
        winners = (one_hot == one_hot.amax(dim, True)).sum(dim)
        assert torch.equal(winners, torch.ones_like(winners))
        assert type(places) is type(winners) is torch.Tensor
        assert torch.equal(places, values.argmax(dim, keepdim=True))
        assert torch.equal(best, values.gather(dim, places))


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"functional.{loss}_loss(z[a], z[b], reduction='none')"
            for loss in ("mse", "l1", "huber", "smooth_l1")
        ),
        *(f"z[a].{name}(1)" for name in ("var", "std", "logsumexp")),
    ],
)
def test_infinities_and_nans_go_through_a_loss_as_in_stock(text, small_stages):
    def outcome():
        given = names()
        z = given["z"].detach().round()
        z[:5, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e15, 100])
        z[5:7] = torch.tensor([[-torch.inf], [1]])
        given["b"] = given["b"].clamp(min=7)
        out = eval(text, given | {"z": z.requires_grad_()})
        return out, torch.autograd.grad(out, z, torch.ones(out.shape))[0][:7]

    stock = outcome()
    with edgefuse.patch():
        torch.testing.assert_close(outcome(), stock, equal_nan=True)


def test_a_constant_row_has_no_deviation_and_so_no_gradient(small_stages):
    given = names()
    z = given["z"].detach()[:, :1].repeat(1, WIDTH).requires_grad_()
    with edgefuse.patch():
        out = z[given["a"]].std(1)
        assert type(out) is Lazy
        out.sum().backward()
    assert not out.any() and not z.grad.any()


class Recording(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.last = function
        return function(*args, **kwargs or {})


def test_torchs_gather_stays_the_function_that_a_mode_or_an_earlier_import_knows(small_stages):
    given = names()
    arguments = (given["z"], 0, given["spread"])
    imported = torch.gather
    with edgefuse.patch():
        assert type(imported(*arguments)) is Lazy
        with Recording() as mode:
            watched = torch.gather(*arguments)
        assert mode.last is torch.gather is imported
    assert type(watched) is type(imported(*arguments)) is torch.Tensor


def test_the_report_names_the_line_that_called_index_select(small_stages):
    given = names()
    with edgefuse.patch():
        torch.index_select(given["z"], 0, given["a"])
    assert only_entry().name.startswith(f"gather at {__file__}:")
