"""Runs the step of Adam and AdamW on our kernel while PyG is patched, with stock's bits. `installation.py` installs it.

The wrapper takes the place of torch's loop over the parameters. All around it stays torch's own: hooks, the closure,
the making of the state, and the choice of `foreach` or `fused`, which never reach that loop.
"""

import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import adam
from edgefuse.backends.cpu.adam import Factors, Tensors
from edgefuse.core import decisions, internals, overrides, watch
from edgefuse.core.errors import CompileError
from edgefuse.pyg import bypass, layer_calls, replacements

Stock = Callable[..., None]
Options = dict[str, Any]

# Each module's loop. AdamW has its own only in older releases of torch.
_LOOPS = {"torch.optim.adam": "_single_tensor_adam", "torch.optim.adamw": "_single_tensor_adamw"}
_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_COVERED = frozenset([*_NUMBERS, "decoupled_weight_decay", "has_complex"])  # any other option must be off
_TENSOR_METHODS = ("add", "add_", "addcdiv_", "addcmul_", "lerp_", "mul_", "sqrt")
_MIN_LONE_ELEMENTS = 1 << 14
_MAX_NUMBER = 1e20  # torch raises an error where a step size overflows float32
_MAX_STEP = 1 << 24  # float32 counts no further
_kind_of = operator.attrgetter("dtype", "is_cpu", "layout", "is_nested")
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
        or _mismatch(stock, tuple(options))
    ):
        caller.fell_back(reason)
        return stock(*lists, **options)
    tensors = Tensors(lists[0], lists[1], lists[2], lists[3], steps=lists[5])
    for run, why_not in _runs(tensors) if _unfit(tensors) else [(tensors, "")]:
        if why_not:
            caller.fell_back(why_not)
            _apply_stock(stock, run, options)
        else:
            _apply(stock, run, options, _roots_from_mkl(stock, tuple(options)) is True)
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
    is_tiny = lists and len(lists[0]) == 1 and lists[0][0].numel() < _MIN_LONE_ELEMENTS
    return "its only parameter is so small that stock is faster" if is_tiny else ""


def _refusal(lists: Sequence[list[Any]], options: Options) -> str:
    for name, value in options.items():
        if name not in _COVERED and value is not None and value is not False:
            return f"{name} is set"
    for name in _NUMBERS:
        value = options.get(name)
        if not (isinstance(value, (int, float)) and 0 <= value < (1 if "beta" in name else _MAX_NUMBER)):
            return f"{name} is a tensor, or out of range"
    if list(map(type, lists)) != [list] * 6 or len({len(lists[at]) for at in (0, 1, 2, 3, 5)}) > 1:
        return "it was not given a gradient and a state for each parameter"
    if torch.is_grad_enabled():
        return "autograd is recording"
    if not vars(Tensor).keys().isdisjoint(_TENSOR_METHODS):
        return "a method of Tensor that it calls was replaced"
    if sys.float_info.min / 2 == 0:  # which holds for some threads only, so the bits depend on who does what
        return "subnormal numbers are flushed to zero"
    return ""


def _unfit(tensors: Tensors) -> str:
    """Why the kernel cannot take all of these at once, or "". Each test maps over all, as a loop would cost more."""
    every = [*itertools.chain(*tensors)]
    if not (
        {Tensor, torch.nn.Parameter}.issuperset(map(type, every))
        and set(map(_kind_of, every)) == {(torch.float32, True, torch.strided, False)}
        and all(map(Tensor.is_contiguous, every))
        and not any([*map(Tensor.is_neg, every), *map(Tensor.is_inference, every)])
    ):
        return "a tensor is not plain, contiguous float32 on the CPU"
    count = len(tensors.parameters)
    shapes = list(map(_shape_of, every))
    if shapes != shapes[:count] * 4 + [()] * count:
        return "a gradient or a state has another shape than its parameter"
    if not all(0 <= step < _MAX_STEP and step % 1 == 0 for step in set(map(Tensor.item, tensors.steps))):
        return "a count of steps is out of range"
    return "" if _are_apart(every) else "its tensors overlap, or have no memory"


def _are_apart(tensors: list[Tensor]) -> bool:
    """They are not if a parameter is listed twice, or is a view of another."""
    try:
        spans = sorted(zip(map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors), strict=True))
    except RuntimeError:  # such as a wrapper that has escaped from `torch.func`
        return False
    end = 1
    for start, count in spans:
        if count:
            if start < end:
                return False
            end = start + 4 * count
    return True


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


def _mismatch(stock: Stock, names: tuple[str, ...]) -> str:
    try:
        return "this build of torch rounds in another way" if _roots_from_mkl(stock, names) is None else ""
    except CompileError as error:
        return f"compiling failed: {error}"


@functools.cache
@watch.point("compile")
def _roots_from_mkl(stock: Stock, names: tuple[str, ...]) -> bool | None:
    """Whether it is with MKL's square roots that our kernel gives stock's bits. None if it never does."""
    choices = (True, False) if adam.mkl_square_root() else (False,)
    return next((with_mkl for with_mkl in choices if _matches(stock, names, with_mkl)), None)


def _matches(stock: Stock, names: tuple[str, ...], with_mkl: bool) -> bool:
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
        for mine, theirs in zip(itertools.chain(*ours), itertools.chain(*expected), strict=True):
            if not torch.equal(mine, theirs) or mine._version != theirs._version:
                return False
    return True


def _probe_tensors(values: list[Tensor]) -> Tensors:
    parameters, gradients, means, roots = ([each[row].clone() for each in values] for row in range(4))
    steps = [each.new_full((), 2) for each in values]
    return Tensors(parameters, gradients, means, [root * root for root in roots], steps)
