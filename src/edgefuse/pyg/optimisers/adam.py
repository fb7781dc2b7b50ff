"""Runs the step of Adam and AdamW on our kernel.

The wrapper takes the place of torch's loop over the parameters. All around it stays torch's own: hooks, the closure,
the making of the state, and the choice of `foreach` or `fused`, which never reach that loop.
"""

import functools
import importlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import adam
from edgefuse.backends.cpu.adam import Factors, Tensors
from edgefuse.core import decisions, internals, overrides
from edgefuse.pyg import bypass, layer_calls, replacements
from edgefuse.pyg.optimisers import checks
from edgefuse.pyg.optimisers.checks import Options, Stock

# Each module's loop. AdamW has its own only in older releases of torch.
_LOOPS = {"torch.optim.adam": "_single_tensor_adam", "torch.optim.adamw": "_single_tensor_adamw"}
_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_IGNORED = ("decoupled_weight_decay", "has_complex")
_TENSOR_METHODS = ("add", "add_", "addcdiv_", "addcmul_", "lerp_", "mul_", "sqrt")
_shape_of = operator.attrgetter("shape")


def install(undo: ExitStack) -> None:
    if internals.ADAM.obstacle:
        return
    for home, name in _LOOPS.items():
        module = importlib.import_module(home)
        if replacements.is_torch_function(stock := vars(module).get(name), name):
            overrides.override(undo, module, name, _wrapper(stock))


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(stock: Stock) -> Stock:
    step = torch.compiler.disable(_step)

    def single_tensor_adam(*lists: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or not layer_calls.active:
            return stock(*lists, **options)
        return step(stock, lists, options)

    return single_tensor_adam


def _step(stock: Stock, lists: Sequence[list[Any]], options: Options) -> None:
    caller = decisions.named("AdamW" if _is_decoupled(stock, options) else "Adam")
    if (
        reason := _tiny(lists)
        or bypass.obstacle()
        or _refusal(lists, options)
        or checks.mismatch(_matches, stock, tuple(options))
    ):
        caller.fell_back(reason)
        return stock(*lists, **options)
    tensors = Tensors(lists[0], lists[1], lists[2], lists[3], steps=lists[5])
    for run, why_not in _runs(tensors) if _unfit(tensors) else [(tensors, "")]:
        if why_not:
            caller.fell_back(why_not)
            _apply_stock(stock, run, options)
        else:
            _apply(stock, run, options, checks.roots_from_mkl(_matches, stock, tuple(options)) is True)
            caller.ran("one pass over each parameter, with stock's bits")
    return None


def _runs(tensors: Tensors) -> Iterator[tuple[Tensors, str]]:
    """Neighbours that are alike, so that the parameters change in stock's order even if one raises an error."""
    start = 0
    reasons = [_unfit(tensors.between(at, at + 1)) for at in range(len(tensors.parameters))]
    for reason, alike in itertools.groupby(reasons):
        run = tensors.between(start, start + len(list(alike)))
        start += len(run.parameters)
        yield run, reason or _unfit(run)


def _is_decoupled(stock: Stock, options: Options) -> bool:
    return bool(options.get("decoupled_weight_decay", stock.__name__.endswith("adamw")))


def _tiny(lists: Sequence[list[Any]]) -> str:
    is_tiny = lists and len(lists[0]) == 1 and lists[0][0].numel() < checks.MIN_ELEMENTS
    return "its only parameter is so small that stock is faster" if is_tiny else ""


def _refusal(lists: Sequence[list[Any]], options: Options) -> str:
    if list(map(type, lists)) != [list] * 6 or len({len(lists[at]) for at in (0, 1, 2, 3, 5)}) > 1:
        return "it was not given a gradient and a state for each parameter"
    return checks.refusal(options, _NUMBERS, _IGNORED, _TENSOR_METHODS)


def _unfit(tensors: Tensors) -> str:
    """Why the kernel cannot take all of these at once, or ""."""
    every = [*itertools.chain(*tensors)]
    if reason := checks.unfit(every):
        return reason
    count = len(tensors.parameters)
    shapes = list(map(_shape_of, every))
    if shapes != shapes[:count] * 4 + [()] * count:
        return "a gradient or a state has another shape than its parameter"
    steps = set(map(Tensor.item, tensors.steps))
    are_counts = all(0 <= step < checks.MAX_STEP and step % 1 == 0 for step in steps)
    return "" if are_counts else "a count of steps is out of range"


def _factors(options: Options, is_decoupled: bool, step: float) -> Factors:
    """In float64, by stock's own formulas."""
    rate, beta1, beta2, epsilon, decay = map(options.__getitem__, _NUMBERS)
    return Factors(
        decay=0 if is_decoupled else decay,
        shrink=1 - rate * decay if is_decoupled else 1,
        mean_rate=1 - beta1,
        square_keep=beta2,
        square_rate=1 - beta2,
        root_correction=(1 - beta2**step) ** 0.5,
        epsilon=epsilon,
        step_size=-(rate / (1 - beta1**step)),
    )


def _apply(stock: Stock, tensors: Tensors, options: Options, with_mkl: bool) -> None:
    is_decoupled = _is_decoupled(stock, options)
    steps = list(map(Tensor.item, tensors.steps))
    factors = {step: _factors(options, is_decoupled, step + 1) for step in set(steps)}
    adam.apply(tensors, [factors[step] for step in steps], with_mkl)
    # A version counts each of stock's ops in place. AdamW's own loop shrinks a parameter even by a factor of 1.
    shrinks = is_decoupled and (options["weight_decay"] != 0 or "decoupled_weight_decay" not in options)
    written = tensors.parameters * (1 + shrinks) + tensors.means + tensors.mean_squares * 2 + tensors.steps
    torch.autograd.graph.increment_version(written)


def _apply_stock(stock: Stock, tensors: Tensors, options: Options) -> None:
    stock(*tensors[:-1], [], tensors.steps, **options)


def _matches(with_mkl: bool, stock: Stock, names: tuple[str, ...]) -> bool:
    """Builds of torch differ in which products they fuse with a sum, and may treat a vector's tail differently."""
    generator = torch.Generator(device="cpu").manual_seed(0)
    for beta1, decay, is_decoupled in ((0.9, 0, False), (0.3, 0.3, False), (0.6, 0.3, True)):
        given = {"lr": 0.7, "beta1": beta1, "beta2": 0.8, "eps": 1e-3, "weight_decay": decay}
        given |= {"decoupled_weight_decay": is_decoupled, "grad_scale": None, "found_inf": None}  # type: ignore[dict-item]
        options = {name: given.get(name, False) for name in names}
        with torch.inference_mode(False), torch.no_grad():
            values = [
                torch.randn(4, n, generator=generator, dtype=torch.float32, device="cpu") for n in (2047, 15)
            ]
            ours, expected = (_probe_tensors(values) for _ in range(2))
            _apply(stock, ours, options, with_mkl)
            _apply_stock(stock, expected, options)
        if not checks.are_identical(itertools.chain(*ours), itertools.chain(*expected)):
            return False
    return True


def _probe_tensors(values: list[Tensor]) -> Tensors:
    parameters, gradients, means, roots = ([each[row].clone() for each in values] for row in range(4))
    steps = [each.new_full((), 2) for each in values]
    return Tensors(parameters, gradients, means, [root * root for root in roots], steps)
