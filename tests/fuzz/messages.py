"""Random message functions. A seed and the operands' shapes decide every step, so two runs take the same ones."""

import random

import torch
from torch.nn import functional
from torch_geometric.utils import scatter, softmax

WIDTHS = (1, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 40)
UNARY = {
    **{name: getattr(functional, name) for name in ("relu", "leaky_relu", "elu", "silu", "softplus", "gelu")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "abs", "neg", "square", "sin", "clone")},
    "clamp": lambda a: a.clamp(-0.5, 1),
    "exp": lambda a: (a.clamp(max=2) * 0.5).exp(),
    "log1p": lambda a: a.abs().log1p(),
    "rsqrt": lambda a: (a * a + 1).rsqrt(),
    "affine": lambda a: 0.3 - 1.7 * a,
    "dropout": lambda a: functional.dropout(a, 0.3),
    "detach": lambda a: a.detach(),
    "double": lambda a: (a.double() * 1.1).to(a.dtype),
    "contiguous": lambda a: a.contiguous(),
    "sum": lambda a: a.sum(1, keepdim=True),
    "mean": lambda a: a - a.mean(-1, keepdim=True),
    "norm": lambda a: (a + 0.1).norm(dim=1, keepdim=True),
    "mean over edges": lambda a: a - a.mean(0),
    "flip": lambda a: a.flip(1),
    "transposed": lambda a: (a.t() * 2).t(),
    "one element": lambda a: a * (a[1, 0] + 2),
    "one row": lambda a: a + a[0],
    "shifted edges": lambda a: a + a.roll(1, 0),
}
BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "maximum", "minimum")},
    "div": lambda a, b: a / (b * b + 1),
    "where": lambda a, b: torch.where(a > 0.1, a, b),
    "gate": lambda a, b: a.sigmoid() * b,
    "masked_fill": lambda a, b: (a + b).masked_fill(b < -0.2, 0.5),
    "dot": lambda a, b: (a * b).sum(-1, keepdim=True) * b,
}
IN_PLACE = {
    "relu_": lambda a, b: a.relu_(),
    "mul_": lambda a, b: a.mul_(0.5),
    "add_": lambda a, b: a.add_(b),
    "clamp_": lambda a, b: a.clamp_(min=-0.3),
    "dropout_": lambda a, b: functional.dropout(a, 0.3, inplace=True),
    "a column": lambda a, b: a[:, 0].zero_(),
    "some edges": lambda a, b: a[1:3].mul_(2),
    "through a view": lambda a, b: a.unsqueeze(1).sub_(b.unsqueeze(1)),
    "setitem": lambda a, b: a.__setitem__((slice(None), slice(0, 1)), b[:, :1] * 2),
}


class Message:
    """Calling it takes the steps. Each adds an [edges, width] tensor to those that later steps choose from."""

    def __init__(self, seed, tensor, scribble):
        """`tensor(*shape)` makes a parameter, and `scribble()` writes to the caller's data."""
        self.random, self.tensor, self.scribble, self.trace = random.Random(seed), tensor, scribble, []

    def __call__(self, operands, index, nodes):
        self.values, self.index, self.nodes = list(operands), index, nodes
        steps = [self.unary] * 5 + [self.binary] * 5 + [self.linear] * 4 + [self.cat] * 2 + [self.heads] * 2
        steps += [self.slice, self.stack, self.shared, self.in_place, self.in_place, self.write, self.pool]
        for _ in range(self.random.randint(1, 6)):
            self.values.append(self.random.choice(steps)())
        return self.values[-1]

    def choose(self, options):
        choice = self.random.choice(list(options))
        self.trace.append(choice)
        return choice

    def latest(self):
        return self.values[-1] if self.random.random() < 0.75 else self.any()

    def any(self):
        return self.values[self.choose(range(len(self.values)))]

    def like(self, a, broadcasts=True):
        """Another operand that fits `a`."""
        b = self.any()
        if b.shape[1] == a.shape[1] or (broadcasts and 1 in (a.shape[1], b.shape[1])):
            return b
        return b[:, -a.shape[1] :] if b.shape[1] > a.shape[1] else self.project(b, a.shape[1])

    def project(self, a, width):
        weight, bias = self.tensor(width, a.shape[1]), self.tensor(width)
        return functional.linear(a, weight / a.shape[1] ** 0.5, bias if self.random.random() < 0.7 else None)

    def unary(self):
        return UNARY[self.choose(UNARY)](self.latest())

    def binary(self):
        a = self.latest()
        return BINARY[self.choose(BINARY)](*self.random.sample([a, self.like(a)], 2))

    def linear(self):
        out = self.project(self.latest(), self.choose(WIDTHS))
        return out.relu() if self.choose(["linear", "linear, relu"]) != "linear" else out

    def cat(self):
        parts = [self.latest(), *(self.any() for _ in range(self.choose([1, 1, 2])))]
        return torch.cat(self.random.sample(parts, len(parts)), self.choose([1, -1]))

    def slice(self):
        a = self.latest()
        start = self.choose(range(a.shape[1]))
        return a[:, start : self.choose(range(start + 1, a.shape[1] + 1)) : self.choose([1, 1, 2])]

    def stack(self):
        a = self.latest()
        both = torch.stack([a, self.like(a, broadcasts=False)], self.choose([1, 2]))
        return both.flatten(1) if self.choose(["flatten", "sum"]) == "flatten" else both.sum(1)

    def shared(self):
        a = self.latest()
        row = self.tensor(*self.choose([(a.shape[1],), (1, a.shape[1]), (1,), ()]))
        return a * row if self.choose(["scale", "shift"]) == "scale" else row + a

    def heads(self):
        a = self.latest()
        count = self.choose(each for each in (1, 2, 3, 4) if a.shape[1] % each == 0)
        a, b = (each.reshape(len(a), count, -1) for each in (a, self.like(a, broadcasts=False)))
        match self.choose(["attention", "gate", "towers", "swap", "spread"]):
            case "attention":
                out = softmax((a * b).sum(-1) * 0.3, self.index, num_nodes=self.nodes).unsqueeze(-1) * a
            case "gate":
                out = b.mean(-1, keepdim=True).sigmoid() * a
            case "towers":
                out = torch.stack([self.project(a[:, head], a.shape[2]) for head in range(count)], 1)
            case "swap":
                out = functional.dropout(a.transpose(1, 2) * b.transpose(1, 2), 0.2)
            case _:
                out = a.sum(-1, keepdim=True).expand_as(b)
        return out.reshape(len(a), -1)

    def pool(self):
        a, how = self.latest(), self.choose(["sum", "max", "softmax"])
        if how == "softmax":
            return softmax(a, self.index, num_nodes=self.nodes)
        return a - 0.5 * scatter(a, self.index, 0, self.nodes, how)[self.index]

    def in_place(self):
        """Changes a tensor that earlier steps may have read, and goes on with it or with another."""
        a = self.latest()
        IN_PLACE[self.choose(IN_PLACE)](a, self.like(a, broadcasts=False))
        return a if self.random.random() < 0.6 else self.any()

    def write(self):
        self.trace.append("scribble")
        self.scribble()
        return self.latest()
