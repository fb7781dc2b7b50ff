"""The names that a generated program may use. `Run` has those that differ from one run of it to the next."""

import contextlib
import copy
import ctypes
import pickle
import random
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import (
    GATConv,
    GatedGraphConv,
    GCNConv,
    MessagePassing,
    SAGEConv,
    global_add_pool,
    global_max_pool,
    global_mean_pool,
)
from torch_geometric.utils import negative_sampling, scatter, softmax

import edgefuse

__all__ = [
    "Filtering",
    "GATConv",
    "GCNConv",
    "GatedGraphConv",
    "Product",
    "Reversed",
    "SAGEConv",
    "Tripled",
    "Updating",
    "at_pointer",
    "checkpoint",
    "copy",
    "edgefuse",
    "functional",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "in_threads",
    "index",
    "negative_sampling",
    "nn",
    "np",
    "pickle",
    "ramp",
    "random",
    "saving_copies",
    "scatter",
    "softmax",
    "torch",
]


def index(seed, bound, *shape):
    return torch.randint(bound, shape, generator=torch.Generator().manual_seed(seed))


def ramp(like):
    """Weights that differ from each element to the next."""
    return torch.linspace(-1, 2, like.numel()).view(like.shape).to(like.dtype)


def in_threads(function, count=1):
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(function) for _ in range(count)]
        return [future.result() for future in futures]


def at_pointer(tensor):
    """The first element's memory, as a compiled extension would find it."""
    address = tensor.data_ptr()
    if not (address and tensor.numel()):
        raise ValueError("the tensor has no memory")
    return torch.frombuffer((ctypes.c_char * tensor.element_size()).from_address(address), dtype=tensor.dtype)


def saving_copies():
    return torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)


class Reversed(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Product(torch.autograd.Function):
    """Gathers in forward and scatters in backward, from saved tensors."""

    @staticmethod
    def forward(context, x, rows):
        context.save_for_backward(x, rows)
        return x[rows] * x[rows]

    @staticmethod
    def backward(context, gradient):
        x, rows = context.saved_tensors
        return torch.zeros_like(x).index_add_(0, rows, 2 * gradient * x[rows]), None


class Tripled(torch.autograd.Function):
    """Works in place."""

    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient


class Updating(MessagePassing):
    """Calls a network on plain tensors and on lazy ones."""

    def __init__(self, network):
        super().__init__("mean")
        self.network = network

    def forward(self, x, edge_index):
        return self.network(x) + self.network(self.propagate(edge_index, x=x))


class Filtering(MessagePassing):
    """Encodes its edge features, and returns them too if it is asked to."""

    def __init__(self, encoder):
        super().__init__("mean")
        self.encoder = encoder

    def forward(self, x, edge_index, edge_attr, returns_edges):
        filters = self.encoder(edge_attr)
        out = self.propagate(edge_index, x=x, filters=filters)
        return filters + out[edge_index[0]] if returns_edges else out

    def message(self, x_j, filters):
        return x_j * filters


@dataclass(frozen=True)
class Seen:
    kind: str
    dtype: torch.dtype | None = None
    values: np.ndarray | None = None


def _flattened(value):
    if isinstance(value, tuple | list):
        return [seen for part in value for seen in _flattened(part)]
    if isinstance(value, torch.Tensor):
        kind = f"{value.layout} tensor {list(value.shape)}, requires_grad={value.requires_grad}"
        return [Seen(kind, value.dtype, value.detach().to_dense().double().numpy().copy())]
    if isinstance(value, float | np.ndarray):
        return [Seen(f"numbers {list(np.shape(value))}", None, np.array(value, np.float64))]
    return [Seen(repr(value))]


class Run:
    """One run of a program. A `nudge` is a seed for moving each input by about `spread` of its size."""

    def __init__(self, dtype, nudge=0, spread=0.0):
        self.dtype = dtype
        self.nudges = torch.Generator().manual_seed(nudge)
        self.spread = spread
        self.seen = defaultdict(list)  # by line, since hooks on different tensors may fire in any order

    def names(self):
        """The program's globals. This also seeds the generators that it draws from."""
        torch.default_generator.manual_seed(0)
        random.seed(0)
        own = {name: getattr(self, name) for name in ("tensor", "module", "see", "raises")}
        return {name: globals()[name] for name in __all__} | own

    def tensor(self, seed, *shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.dtype)
        if self.spread:
            values *= 1 + self.spread * torch.randn(shape, generator=self.nudges).to(self.dtype)
        return values

    def module(self, seed, module):
        for at, parameter in enumerate(module.to(self.dtype).parameters()):
            is_matrix = parameter.dim() == 2 and not isinstance(module, nn.Embedding)
            scale = parameter.shape[1] ** -0.5 if is_matrix else 1
            parameter.data.copy_(self.tensor(1000 * seed + at, *parameter.shape) * scale)
        return module

    def see(self, *values):
        self.seen[sys._getframe(1).f_lineno] += _flattened(values)

    def raises(self):
        return self._recording_error(sys._getframe(1).f_lineno)

    @contextlib.contextmanager
    def _recording_error(self, line):
        try:
            yield
        except Exception as error:
            self.seen[line].append(Seen(type(error).__name__))
        else:
            self.seen[line].append(Seen("no error"))
