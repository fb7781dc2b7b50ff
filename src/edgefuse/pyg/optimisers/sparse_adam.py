"""Runs the step of SparseAdam on our kernel. As for Adam, only torch's loop over the parameters is replaced."""

import functools
import math
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import sparse_adam
from edgefuse.backends.cpu.sparse_adam import Factors, Tables
from edgefuse.core import decisions, overrides
from edgefuse.graph.row_index import RowIndex, row_index
from edgefuse.pyg import bypass, layer_calls, replacements
from edgefuse.pyg.optimisers import checks
from edgefuse.pyg.optimisers.checks import Options, Stock

_NUMBERS = ("lr", "beta1", "beta2", "eps")
_TENSOR_METHODS = ("add_", "div_", "mul_", "pow", "sparse_mask", "sqrt_", "sub", "sub_")


def install(undo: ExitStack) -> None:
    home = sys.modules.get("torch.optim._functional")
    if home and replacements.is_torch_function(stock := vars(home).get("sparse_adam"), "sparse_adam"):
        overrides.override(undo, home, "sparse_adam", _wrapper(stock))


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(stock: Stock) -> Stock:
    step = torch.compiler.disable(_step)

    def update_each(*lists: Any, **options: Any) -> None:
        are_lists = list(map(type, lists)) == [list] * 5 and len(set(map(len, lists))) == 1
        if torch.compiler.is_compiling() or not (layer_calls.active and are_lists):
            return stock(*lists, **options)
        for parameter, gradient, mean, mean_square, steps in zip(*lists, strict=True):
            step(stock, Tables(parameter, mean, mean_square), gradient, steps, options)
        return None

    return update_each


def _step(stock: Stock, tables: Tables, gradient: Tensor, steps: Any, options: Options) -> None:
    caller = decisions.named("SparseAdam")
    if not (reason := _refusal(stock, tables, gradient, steps, options)):
        gradient = gradient.coalesce()
        values = gradient._values().contiguous()
        rows = row_index(gradient._indices()[0], len(tables.parameter))
        if rows is None or not rows.is_increasing or values.shape != (rows.count, gradient.shape[1]):
            reason = "its gradient is not a valid sparse tensor"
        elif not (reason := checks.unfit([*tables, values])):
            _apply(tables, rows, values, steps, options, checks.roots_from_mkl(_matches, stock) is True)
            return caller.ran("one pass over the rows that have a gradient, with stock's bits")
    caller.fell_back(reason)
    return _apply_stock(stock, tables, gradient, steps, options)


def _refusal(stock: Stock, tables: Tables, gradient: Tensor, steps: Any, options: Options) -> str:
    if not (type(gradient) is Tensor and gradient.is_sparse and gradient.is_cpu):
        return "its gradient is not a sparse tensor on the CPU"
    if (gradient.sparse_dim(), gradient.dense_dim()) != (1, 1):
        return "its gradient does not consist of whole rows"
    if gradient._values().numel() < checks.MIN_ELEMENTS:
        return "its gradient is so small that stock is faster"
    if any(table.shape != gradient.shape for table in tables):
        return "a gradient or a state has another shape than its parameter"
    if not (type(steps) is int and 0 < steps < checks.MAX_STEP):
        return "a count of steps is out of range"
    return (
        bypass.obstacle()
        or checks.refusal(options, _NUMBERS, (), _TENSOR_METHODS)
        or checks.mismatch(_matches, stock)
    )


def _apply(
    tables: Tables, rows: RowIndex, gradient: Tensor, steps: int, options: Options, with_mkl: bool
) -> None:
    rate, beta1, beta2, epsilon = map(options.__getitem__, _NUMBERS)
    step_size = rate * math.sqrt(1 - beta2**steps) / (1 - beta1**steps)
    sparse_adam.apply(tables, rows, gradient, Factors(1 - beta1, 1 - beta2, epsilon, -step_size), with_mkl)
    torch.autograd.graph.increment_version(list(tables))


def _apply_stock(stock: Stock, tables: Tables, gradient: Tensor, steps: Any, options: Options) -> None:
    stock([tables.parameter], [gradient], [tables.mean], [tables.mean_square], [steps], **options)


def _matches(with_mkl: bool, stock: Stock) -> bool:
    generator = torch.Generator(device="cpu").manual_seed(0)
    options = {"lr": 0.7, "beta1": 0.6, "beta2": 0.8, "eps": 1e-3, "maximize": False}
    with torch.inference_mode(False), torch.no_grad():
        values = torch.randn(4, 61, 47, generator=generator, dtype=torch.float32, device="cpu")
        ours, expected = (Tables(values[0].clone(), values[1].clone(), values[2] ** 2) for _ in range(2))
        gradient = values[3].to_sparse(1)
        rows = row_index(gradient.indices()[0], len(gradient))
        assert rows is not None
        _apply(ours, rows, gradient.values(), 3, options, with_mkl)
        try:
            _apply_stock(stock, expected, gradient, 3, options)
        except TypeError:  # a release whose loop takes other arguments
            return False
    return checks.are_identical(ours, expected)
