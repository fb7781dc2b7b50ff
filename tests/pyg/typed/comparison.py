"""Compares a typed module under the patch with stock, and with stock in float64."""

import contextlib
import copy

import torch
from torch.utils._pytree import tree_leaves

import edgefuse
from edgefuse.core.trees import map_tensors


@contextlib.contextmanager
def default_dtype(dtype):
    """RGCNConv starts its sum in the default type."""
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def seed_for(out):
    return torch.arange(out.numel(), dtype=torch.float32).sin().view(out.shape).to(out.dtype)


def first_order(outs, leaves):
    return torch.autograd.grad(outs, leaves, list(map(seed_for, outs)), allow_unused=True)


def second_order(outs, leaves):
    loss = sum((out * out * seed_for(out)).sum() for out in outs)
    gradients = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
    penalty = sum(each.square().sum() for each in gradients if each is not None)
    return torch.autograd.grad(penalty, leaves, allow_unused=True)


def with_bad_gradient(value):
    """One element of each result's gradient is `value`. It is in the last row, into which `random_edges` has none."""

    def differentiate(outs, leaves):
        seeds = list(map(seed_for, outs))
        for seed in seeds:
            seed[-1, 0] = seed[0, 1] = value
        return torch.autograd.grad(outs, leaves, seeds, allow_unused=True)

    return differentiate


def results(module, arguments, differentiate=first_order, dtype=torch.float32):
    """The module's results, then the gradients of its float arguments and its parameters."""
    module = copy.deepcopy(module).to(dtype)
    leaves = {}

    def as_leaf(tensor):
        if not tensor.is_floating_point():
            return tensor
        return leaves.setdefault(id(tensor), tensor.detach().to(dtype).requires_grad_())

    with default_dtype(dtype):
        out = module(*map_tensors(as_leaf, arguments))
        wanted = [*leaves.values(), *(each for each in module.parameters() if each.requires_grad)]
        return [out, *differentiate(tree_leaves(out), wanted)]


def entries():
    return [entry for entry in edgefuse.report().layers if entry.kind != "dropout"]


def assert_ran(method, count=None):
    found = [entry for entry in entries() if entry.accelerated and entry.method.startswith(method)]
    assert len(found) == (len(entries()) if count is None else count), edgefuse.report()
    assert found or count == 0


def assert_as_accurate(ours, stock, exact):
    """The same structure and types, and at most twice stock's error plus a few units in the last place."""
    assert [list(each[0]) for each in (ours, stock) if isinstance(each[0], dict)] in (
        [],
        [list(stock[0])] * 2,
    )
    largest = max(
        float(each.detach().abs().max()) for each in tree_leaves(exact) if each is not None and each.numel()
    )
    for mine, theirs, true in zip(*map(tree_leaves, (ours, stock, exact)), strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
            slack = 5e-7 * true.norm() + 1e-7 * largest
            assert (mine - true).norm() <= 2 * (theirs - true).norm() + slack


def assert_fused(module, arguments, method, differentiate=first_order, count=None):
    """`count` entries of the report, or else all, have a method that begins so."""
    stock = results(module, arguments, differentiate)
    exact = results(module, arguments, differentiate, torch.float64)
    with edgefuse.patch():
        for _ in range(2):  # new, then from the cache
            edgefuse.report(reset=True)
            assert_as_accurate(results(module, arguments, differentiate), stock, exact)
            assert_ran(method, count)


def assert_equal_to_stock(module, arguments, differentiate=first_order, dtype=torch.float32):
    """With the same NaN and infinities."""
    stock = results(module, arguments, differentiate, dtype)
    edgefuse.report(reset=True)
    with edgefuse.patch():
        ours = results(module, arguments, differentiate, dtype)
    torch.testing.assert_close(ours, stock, equal_nan=True, rtol=1e-4, atol=1e-4)
    return stock


def assert_same_error(module, arguments):
    errors = []
    for context in (contextlib.nullcontext, edgefuse.patch):
        with context():
            try:
                module(*arguments)
            except Exception as error:
                errors.append((type(error), str(error)))
    assert len(errors) == 2
    assert errors[0] == errors[1]
