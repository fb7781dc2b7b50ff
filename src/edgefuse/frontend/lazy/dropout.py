"""Dropout on lazy tensors. The mask is drawn at once, as stock would, and is applied wherever the value is computed."""

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import masks
from edgefuse.frontend.lazy.batches import leading_dims
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.operands import rounded
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, is_deferred, is_pending
from edgefuse.ir.expressions import ZERO, if_equal
from edgefuse.ir.primitives import Mask


def can_drop(x: Tensor) -> bool:
    if not (isinstance(x, Lazy) and is_deferred(x) and is_pending(x)):
        return False
    if x.cell.width <= NARROW and not x.cell.row_set.is_staged:  # an edge kernel reads such a mask as floats
        return False
    return x.dtype in (torch.float32, torch.bfloat16) and leading_dims(x, x.cell.row_set.count) > 0


def dropped(x: Tensor, mask: Tensor, factor: Tensor, inplace: bool) -> Tensor:
    """`mask` has a bit for each element of contiguous `x`. As in torch it is a product, so a dropped NaN stays."""
    assert isinstance(x, Lazy)
    row_set = x.cell.row_set
    width = x.numel() // row_set.count
    bits = Mask(masks.as_rows(mask, row_set.count, width), np.arange(width))
    factors = rounded(if_equal(bits, ZERO, ZERO, float(factor)), x.dtype)
    noise = from_expr(row_set, factors, (width,), x.dtype)
    return x.mul_(noise.view(x.shape)) if inplace else x * noise.view(x.shape)
