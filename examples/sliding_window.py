"""Sliding-window attention for a transformer, checked and timed against torch's dense attention with a mask."""

import argparse
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import edgefuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--window", type=int, default=128, help="how many tokens each one sees, itself included")
options = parser.parse_args()

position = torch.arange(options.tokens)
distance = position[:, None] - position
mask = (distance >= 0) & (distance < options.window)  # mask[t, s]: token t attends to token s
graph = edgefuse.Graph(mask.nonzero().t().flip(0), options.tokens)
inputs = [torch.randn(options.tokens, 4, 32, requires_grad=True) for _ in range(3)]  # [tokens, heads, width]


def dense() -> torch.Tensor:
    return scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in inputs), mask)[0].transpose(0, 1)


def sparse() -> torch.Tensor:
    return edgefuse.attention(graph, *inputs)


def step(attend: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, ...]:
    out = attend()
    return out, *torch.autograd.grad(out.square().sum(), inputs)


def milliseconds(attend: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        step(attend)
        times.append(time.perf_counter() - started)
    return 1e3 * sorted(times)[4]


torch.testing.assert_close(step(sparse), step(dense), rtol=1e-4, atol=1e-4)
theirs = milliseconds(dense)
ours = milliseconds(sparse)
print(f"Results and gradients agree. Forward and backward: torch {theirs:.1f} ms, edgefuse {ours:.1f} ms")
