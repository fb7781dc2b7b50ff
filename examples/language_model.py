"""A workload for `edgefuse regress`: a small transformer language model of `depth` layers, under torch.compile."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 512
TOKENS = 64
WIDTH = 128
HEADS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.join = nn.Linear(WIDTH, WIDTH)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class LanguageModel(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.zeros(TOKENS, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)), nn.LayerNorm(WIDTH))

    def forward(self, text: Tensor) -> Tensor:
        scores = self.blocks(self.words(text[:, :-1]) + self.places) @ self.words.weight.T
        return functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())


def train(depth: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model = torch.compile(LanguageModel(depth))
    text = torch.randint(VOCABULARY, (8, TOKENS + 1))
    return lambda: model(text).backward()
