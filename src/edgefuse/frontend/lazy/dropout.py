"""Dropout on lazy tensors. The generator moves on at once, and the mask is applied wherever the value is computed."""

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import masks
from edgefuse.frontend.lazy.batches import leading_dims
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.operands import rounded
from edgefuse.frontend.lazy.rows import waiting_kernels
from edgefuse.frontend.lazy.tensor import Lazy, awaits_stage, from_expr
from edgefuse.ir.expressions import ZERO, if_equal
from edgefuse.ir.primitives import Mask
from edgefuse.runtime.torch_state import unwatched

_MIN_ELEMENTS_TO_SKIP = 1 << 23  # fewer are drawn in about the time of the jump past them


def can_drop(x: Tensor) -> bool:
    if not awaits_stage(x):
        return False
    if x.cell.width <= NARROW and not x.cell.row_set.is_staged:  # an edge kernel reads such a mask as floats
        return False
    return x.dtype in (torch.float32, torch.bfloat16) and leading_dims(x, x.cell.row_set.count) > 0


def draw(x: Tensor, keep: float, state: Tensor) -> tuple[Mask, Tensor]:
    """The mask that torch would draw for contiguous `x` from a generator's `state`, and its next state."""
    assert isinstance(x, Lazy)
    rows = x.cell.row_set.count
    width = x.numel() // rows
    if x.numel() >= _MIN_ELEMENTS_TO_SKIP and waiting_kernels(x.cell.current()):
        return PendingMask(rows, width, keep, state), masks.skip(x.numel(), state)
    bits, after = masks.draw(x.numel(), keep, state)
    return Mask(masks.as_rows(bits, rows, width), np.arange(width)), after


def dropped(x: Tensor, mask: Mask, factor: float, inplace: bool) -> Tensor:
    """As in torch it is a product, so a dropped NaN stays."""
    assert isinstance(x, Lazy)
    factors = rounded(if_equal(mask, ZERO, ZERO, factor), x.dtype)
    noise = from_expr(x.cell.row_set, factors, (mask.width,), x.dtype)
    return x.mul_(noise.view(x.shape)) if inplace else x * noise.view(x.shape)


class PendingMask(Mask):
    """Drawn only as far as its rows are read. The generator has jumped past all of them."""

    def __init__(self, rows: int, width: int, keep: float, state: Tensor) -> None:
        self.positions = np.arange(width)
        self._rows = rows
        self._keep = keep
        self._state = state
        self._drawn = torch.empty(0, device="cpu")
        self.__post_init__()

    @property
    def words(self) -> Tensor:  # type: ignore[override]
        return self.up_to(self._rows)

    def up_to(self, rows: int) -> Tensor:
        if len(drawn := self._drawn) < rows:
            with unwatched():
                bits, _ = masks.draw(rows * self.width, self._keep, self._state)
                drawn = self._drawn = masks.as_rows(bits, rows, self.width)
        return drawn
