"""Oracles and inputs that the tests share. No oracle calls edgefuse."""

import contextlib
import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import strategies
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import edgefuse
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.ir.break_even import BreakEven
from edgefuse.runtime import stages

BACKEND = "triton" if os.environ.get("EDGEFUSE_BACKEND") == "triton" else "cpu"
BACKENDS = ["triton"] if BACKEND == "triton" else ["cpu", "reference"]
NAN, INF = float("nan"), float("inf")
REDUCTIONS = ("sum", "mean", "max", "min")


def edges(text=""):
    """An edge_index from "0>2 1>2"."""
    pairs = [[int(node) for node in edge.split(">")] for edge in text.split()]
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).t().contiguous()


def column(*values, grad=False):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1).requires_grad_(grad)


def expect(tensor, values):
    wanted = torch.tensor(values, dtype=torch.float64)
    torch.testing.assert_close(tensor.detach().flatten().double(), wanted, rtol=0, atol=1e-4, equal_nan=True)


def random_edges(sources, targets, count, seed=0):
    """Unsorted, with duplicates, loops, a hub and an empty last row."""
    generator = torch.Generator().manual_seed(seed)
    source = torch.randint(sources, (count,), generator=generator)
    target = (torch.rand(count, generator=generator) ** 3 * max(targets - 1, 1)).long()
    return torch.stack([source, target])


@strategies.composite
def graphs(draw):
    """(edge_index, sources, targets)"""
    sources, targets = draw(strategies.integers(1, 200)), draw(strategies.integers(1, 40))
    edge_index = random_edges(
        sources, targets, draw(strategies.integers(0, 400)), draw(strategies.integers(0, 99))
    )
    order = draw(strategies.sampled_from([None, (0, 1), (1, 0)]))
    if order:
        edge_index = edge_index[:, (edge_index[order[0]] * 1000 + edge_index[order[1]]).argsort()]
    return edge_index, sources, targets


def oracle(edge_index, targets, x, weight=None, reduce="sum"):
    """Row by row in float64. torch's amax shares the gradient between ties, which is the true one."""
    messages = x.double()[edge_index[0]] * (1 if weight is None else weight.double()[:, None])
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    rows = [messages[edge_index[1] == target] for target in range(targets)]
    return torch.stack([getattr(row, name)(0) if len(row) else row.sum(0) for row in rows])


def csr(edge_index, size, weight=None):
    """adj_t with a row for each target. Duplicates add up."""
    edge_index = edge_index.cpu()
    weight = torch.ones(edge_index.shape[1], device="cpu") if weight is None else weight
    size = (size, size) if isinstance(size, int) else size[::-1]
    return torch.sparse_coo_tensor(edge_index.flip(0), weight, size).coalesce().to_sparse_csr()


@contextlib.contextmanager
def stages_at_any_size():
    """Lifts the size rule, under which small tensors are never deferred to stages."""
    if deferral.obstacle():
        torch.compiler.reset()  # which an earlier test has used
    never = BreakEven(0, 0)
    rules = ("STAGE", "STAGE_AFTER_GATHER", "STAGE_AFTER_LAYER", "STAGE_FROM_TABLE")
    limits = mock.patch.multiple(deferral, **dict.fromkeys(rules, never))
    with limits, mock.patch.object(stages, "MIN_ROWS", 2):
        yield


def only_entry():
    (entry,) = edgefuse.report().layers
    return entry


def ours_stock_and_exact(results):
    """Each tensor of `results(dtype)` patched, in stock and in float64; and the report's entries of the patched run."""
    stock = results(torch.float32)
    exact = results(torch.float64)
    with edgefuse.patch():
        edgefuse.report(reset=True)
        ours = results(torch.float32)
        return zip(ours, stock, exact, strict=True), edgefuse.report().layers


@contextlib.contextmanager
def deterministic(is_on=True, warn_only=False):
    torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def doubling_hook(module, arguments, out):
    return out * 2


@contextlib.contextmanager
def doubling(owner, name):
    """Replaces that function by one whose result is twice as large."""
    stock = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments, **options: stock(*arguments, **options) * 2)
        yield


def outputs_and_gradients(module, arguments, leaves=()):
    """`arguments` is a tuple, or a function that builds one from the leaves."""
    module = copy.deepcopy(module)
    torch.manual_seed(1)
    out = module(*(arguments() if callable(arguments) else arguments))
    wanted = [tensor for tensor in (*leaves, *module.parameters()) if tensor.requires_grad]
    seed = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, wanted, seed, allow_unused=True), torch.rand(1)]


def assert_like_stock(module, arguments, leaves=(), accelerated=True, **tolerance):
    """Output, gradients and the next random draw agree, and the fast path did or did not run."""
    stock = outputs_and_gradients(module, arguments, leaves)
    with edgefuse.patch():
        for _ in range(2):  # new, then from the cache
            edgefuse.report(reset=True)
            ours = outputs_and_gradients(module, arguments, leaves)
            torch.testing.assert_close(ours, stock, equal_nan=True, **tolerance)
            assert ours[0].is_contiguous() or not stock[0].is_contiguous()
            layers = edgefuse.report().layers
            assert layers
            assert all(layer.accelerated == accelerated for layer in layers), edgefuse.report()
    return layers[0]


def assert_as_accurate_under_autocast(layer, *arguments):
    """Output and gradients have stock's types, and at most twice its error. Returns the layer's entry in the report."""

    def run(module, convert):
        given = [
            convert(each).detach().requires_grad_() if each.is_floating_point() else each
            for each in arguments
        ]
        with torch.autocast("cpu", torch.bfloat16):
            return outputs_and_gradients(module, tuple(given), given)[:-1]

    exact = run(copy.deepcopy(layer).double(), torch.Tensor.double)
    stock = run(layer, torch.Tensor.clone)
    with edgefuse.patch():
        ours = run(layer, torch.Tensor.clone)
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - truth).norm() <= 2 * (theirs - truth).norm() + 1e-6 * truth.norm()
    return only_entry()


def torchscript():
    """`torch.jit`. The rest of the test is skipped from torch 2.16 on, which has no TorchScript."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def python(*arguments, timeout=300, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


class LargestTensor(TorchDispatchMode):
    """The most elements in any real tensor that torch allocates, lazy ones' own work included."""

    def __init__(self, monkeypatch, may_copy=None):
        super().__init__()
        self._may_copy = may_copy
        self.elements, dispatch = 0, Lazy.dispatch

        def watched(*arguments):
            with self:
                return dispatch(*arguments)

        self._monkeypatch, self._watched = monkeypatch, watched

    def during(self, call):
        with self._monkeypatch.context() as patch, self:
            patch.setattr(Lazy, "dispatch", staticmethod(self._watched))
            call()
        return self.elements

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Lazy in types:
            return NotImplemented
        out = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and args[0] is self._may_copy:
            return out
        for tensor in tree_leaves(out) if not any(result.alias_info for result in op._schema.returns) else ():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.elements = max(self.elements, tensor.numel())
        return out
