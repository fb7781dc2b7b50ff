"""From the column sums of a batch to the numbers that normalise it, for a batch norm between two replayed stages.

Torch would take some twenty small ops each way, and a kernel takes one call. The formulas are written once, in float64,
for the kernel's values and for tensors, which serve second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.core import settings
from edgefuse.core.errors import CompileError
from edgefuse.jit import calls
from edgefuse.jit.calls import Arguments, Builder
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.replay import plain_address
from edgefuse.runtime.torch_state import active_transform

_Formula = Callable[..., Sequence[Any]]


class Running(NamedTuple):
    """The statistics that a call updates."""

    mean: Tensor
    variance: Tensor
    momentum: float


def normalisation(
    total: Tensor,
    squares: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: Running | None,
    count: int,
    eps: float,
) -> Sequence[Tensor]:
    """A centre, a scale and a shift, with which the batch norm of x is (x - centre) * scale + shift.

    The centre is the mean in float32, and counts as a constant. The shift carries the mean's gradient, which spares the
    stage after it one column sum.
    """
    running = running or Running(torch.zeros_like(bias), torch.zeros_like(bias), 0.0)
    return _Normalisation.apply(total, squares, weight, bias, running, float(count), eps)


def _moments(total: Any, squares: Any, count: Any, eps: Any) -> tuple[Any, Any, Any]:
    mean = total / count
    variance = abs(squares / count - mean * mean)  # which only rounding makes negative
    return mean, variance, (variance + eps).sqrt()


def _forward(*operands: Any) -> Sequence[Any]:
    total, squares, weight, bias, old_mean, old_variance, count, eps, momentum = operands
    mean, variance, deviation = _moments(total, squares, count, eps)
    scale = weight / deviation
    centre = mean.float() if isinstance(mean, Tensor) else mean.to("float32").to("float64")
    keep = -momentum + 1
    new_mean = old_mean * keep + mean * momentum
    new_variance = old_variance * keep + variance * (momentum * count / (count - 1))
    return centre, scale, bias - (mean - centre) * scale, new_mean, new_variance


def _backward(*operands: Any) -> Sequence[Any]:
    """The gradients of the total, the squares and the weight."""
    total, squares, weight, centre, of_scale, of_shift, count, eps = operands
    mean, _, deviation = _moments(total, squares, count, eps)
    scale = weight / deviation
    of_scale = of_scale - of_shift * (mean - centre)
    of_variance = of_scale * scale / (deviation * deviation) * -0.5
    of_mean = -(of_shift * scale + mean * of_variance * 2)
    return of_mean / count, of_variance / count, of_scale / deviation


def _each_column(k: Builder, args: Arguments, formula: _Formula, inputs: int, numbers: int) -> None:
    with k.loop(0, args.width) as column:
        operands = [getattr(args, f"vector{at}")[column].to("float64") for at in range(inputs)]
        results = formula(*operands, *(getattr(args, f"number{at}") for at in range(numbers)))
        for at, result in enumerate(results, inputs):
            getattr(args, f"vector{at}")[column] = result


def _is_vector(tensor: Tensor, shape: torch.Size) -> bool:
    is_plain = plain_address(tensor) and tensor.shape == shape and tensor.is_contiguous()
    return bool(is_plain) and tensor.dtype in (torch.float32, torch.float64)


def _ran_kernel(
    formula: _Formula, inputs: list[Tensor], numbers: Sequence[float], outs: list[Tensor]
) -> bool:
    shape = outs[0].shape
    if not all(_is_vector(each, shape) for each in inputs):
        return False
    arguments: dict[str, Any] = {f"vector{at}": each for at, each in enumerate(inputs + outs)}
    arguments |= {f"number{at}": each for at, each in enumerate(numbers)}
    try:
        calls.run(_each_column, formula, len(inputs), len(numbers), width=shape[0], **arguments)
    except CompileError:
        if settings.backend() == "cpu":
            raise
        return False
    return True


@none_for_none
class _Normalisation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        total, squares, weight, bias, running, count, eps = arguments
        inputs = [total, squares, weight, bias, running.mean, running.variance]
        numbers = (count, eps, running.momentum)
        centre, scale, shift = (bias.new_empty(bias.shape) for _ in range(3))
        outs = [centre, scale, shift, running.mean, running.variance]
        if not _ran_kernel(_forward, inputs, numbers, outs):
            for out, values in zip(outs, _forward(*inputs, *numbers), strict=True):
                out.data.copy_(values)  # since torch's own kernel does not count its update as a change
        ctx.mark_non_differentiable(centre)
        ctx.save_for_backward(total, squares, weight, centre)
        ctx.numbers = (count, eps)
        return centre, scale, shift

    @staticmethod
    def backward(ctx: Any, _: Tensor, of_scale: Tensor, of_shift: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [*ctx.saved_tensors, of_scale, of_shift]
        outs = [each.new_empty(each.shape) for each in inputs[:3]]
        if (
            torch.is_grad_enabled()
            or active_transform()
            or not _ran_kernel(_backward, inputs, ctx.numbers, outs)
        ):
            outs = list(_backward(*inputs, *ctx.numbers))
        return *outs, of_shift, None, None, None
