"""A part's gradients and loss as one vector, which `parts.total` sums, and the way back into the parameters."""

import functools
import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor


def _reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class GradientVector:
    """The layout: the gradients, the loss, a one, and a flag for each parameter that was used and buffer that changed.

    All but the flags are multiplied by the part's weight, so the ones add up to the total weight. A parameter that no
    part used keeps no gradient, since an optimiser treats zeros differently.
    """

    def __init__(self, parameters: Sequence[Tensor], buffers: int) -> None:
        self._buffers = buffers
        self._parameters = [each for each in parameters if each.requires_grad]
        reals = [_reals(each.detach()) for each in self._parameters]
        self._sizes = [each.numel() for each in reals]
        self._gradient_size = sum(self._sizes)
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in reals), torch.float32)
        device = reals[0].device if reals else "cpu"
        self._flags_start = self._gradient_size + 2
        length = self._flags_start + len(reals) + buffers
        self.like = torch.zeros((), dtype=dtype, device=device).expand(length)

    def take(self, loss: float, changed_buffers: Container[int]) -> Tensor:
        """Moves the parameters' gradients into a new vector."""
        like = self.like
        flags = [float(each.grad is not None) for each in self._parameters]
        flags += [float(at in changed_buffers) for at in range(self._buffers)]
        pieces = []
        for parameter, size in zip(self._parameters, self._sizes, strict=True):
            gradient = parameter.grad
            parameter.grad = None
            piece = like[:size] if gradient is None else _reals(gradient.to_dense()).reshape(-1)
            pieces.append(piece.to(like))
        return torch.cat([*pieces, like.new_tensor([loss, 1.0, *flags])])

    def weighted(self, vector: Tensor, weight: float) -> Tensor:
        vector[: self._flags_start].mul_(weight)
        return vector

    def changed_buffers(self, total: Tensor) -> list[int]:
        return total[len(total) - self._buffers :].nonzero().view(-1).tolist()

    def largest_gradient(self, vector: Tensor) -> float:
        if not self._gradient_size:
            return 0.0
        low, high = vector[: self._gradient_size].aminmax()
        return float(torch.maximum(-low, high))

    def put(self, total: Tensor, is_mean: bool) -> float:
        """Gives the parameters their gradients from the sum of the parts. Returns the loss."""
        loss, weight, *flags = total[self._gradient_size :].tolist()
        if not weight:
            return math.nan if is_mean else 0.0  # as torch's losses are for no items
        gradients = total[: self._gradient_size]
        if is_mean:
            gradients /= weight
        for parameter, flag, flat in zip(self._parameters, flags, gradients.split(self._sizes), strict=False):
            if flag:
                values = torch.complex(flat[::2], flat[1::2]) if parameter.is_complex() else flat
                parameter.grad = values.view(parameter.shape).to(parameter)
        return loss / weight if is_mean else loss
