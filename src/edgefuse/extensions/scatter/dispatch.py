"""Picks the code that runs each reduction. `dim` counts from the front, and an index is int64.

TorchScript skips what `is_scripting()` guards, so a scripted model holds only torch's own ops.
"""

import torch
from torch import Tensor

from edgefuse.core import compat, internals
from edgefuse.extensions.scatter import fused, native, plain
from edgefuse.extensions.scatter.runner import Reduction
from edgefuse.graph.indices import plain_index
from edgefuse.runtime.torch_state import holds_plain_values

_is_exporting = compat.exporting_test()
_SUM, _MEAN, _PRODUCT = Reduction("sum"), Reduction("mean"), Reduction("mul")


def _compiles_to_our_ops(src: Tensor) -> bool:
    """Whether tracing may emit our private ops. What torch.export makes must run without edgefuse."""
    return not _is_exporting() and holds_plain_values(src) and not internals.functorch_is_active()


def _try_kernel(src: Tensor, index: Tensor, dim: int, size: int, how: Reduction) -> native.Result | None:
    return None if torch.compiler.is_compiling() else native.scatter(src, plain_index(index), dim, size, how)


def total(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        found = _try_kernel(src, index, dim, size, _SUM)
        if found is not None:
            return found[0]
    return plain.total(src, index, dim, size)


def mean(src: Tensor, index: Tensor, dim: int, size: int, rounding: str) -> Tensor:
    if not torch.jit.is_scripting():
        found = _try_kernel(src, index, dim, size, _MEAN)
        if found is not None:
            return found[0]
    totals = total(src.float() if plain.is_half(src) else src, index, dim, size)
    return plain.divided(totals, plain.group_sizes(src, index, dim, size), rounding).to(src.dtype)


def product(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        src = fused.materialised(src, "scatter_mul")
        found = _try_kernel(src, index, dim, size, _PRODUCT)
        if found is not None:
            return found[0]
    return plain.product(src, index, dim, size)


def extreme(
    src: Tensor, index: Tensor, dim: int, size: int, reduce: str, has_winners: bool, is_infinite: bool = False
) -> tuple[Tensor, Tensor]:
    """The "max" or "min", and `plain.winners`. Without `has_winners`, the second result must not be used."""
    if not torch.jit.is_scripting():
        if not torch.compiler.is_compiling():
            found = fused.extreme(src, index, dim, size, reduce, has_winners)
            if found is None:
                src = fused.materialised(src, "scatter_" + reduce)
                found = _try_kernel(src, index, dim, size, Reduction(reduce, has_winners, is_infinite))
            if found is not None:
                return found
        elif _compiles_to_our_ops(src):
            winners = torch.ops.edgefuse.scatter_winners(src.detach(), index, dim, size, reduce, is_infinite)
            return plain.picked(src, winners, dim), winners
    winners = plain.winners(src, index, dim, size, reduce, is_infinite)
    return plain.picked(src, winners, dim), winners


def gather(values: Tensor, index: Tensor, dim: int, like: Tensor) -> Tensor:
    """Each element's value in a result that was reduced from `like`."""
    if not torch.jit.is_scripting():
        found = None if torch.compiler.is_compiling() else fused.gather(values, index, dim, like)
        if found is not None:
            return found
    return plain.gathered(values, index, dim, like.size(dim))


def _check_pointers(indptr: Tensor, length: int) -> None:
    if not torch.jit.is_scripting():
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or not holds_plain_values(plain_index(indptr)):
            return
    plain.check_pointers(indptr, length)


def segment_total(src: Tensor, indptr: Tensor, dim: int, reduce: str) -> Tensor:
    """The "sum" or the "mean"."""
    if not torch.jit.is_scripting():
        if not torch.compiler.is_compiling():
            found = native.segment(src, plain_index(indptr), dim, _SUM if reduce == "sum" else _MEAN)
            if found is not None:
                return found[0]
        elif _compiles_to_our_ops(src):
            return torch.ops.edgefuse.segment_total(src, indptr, dim, reduce)
    _check_pointers(indptr, src.size(dim))
    return plain.segment_total(src, indptr, dim, reduce)


def segment_extreme(
    src: Tensor, indptr: Tensor, dim: int, reduce: str, has_winners: bool
) -> tuple[Tensor, Tensor]:
    """As `extreme`, but a segment with members and no winner gives `plain.threshold`, infinite in half precision."""
    if not torch.jit.is_scripting():
        if not torch.compiler.is_compiling():
            how = Reduction(reduce, has_winners, plain.is_half(src))
            found = native.segment(src, plain_index(indptr), dim, how)
            if found is not None:
                return found
        elif _compiles_to_our_ops(src):
            winners = torch.ops.edgefuse.segment_winners(src.detach(), indptr, dim, reduce)
            out = plain.picked(src, winners, dim)
            return _with_threshold(out, winners == src.size(dim), indptr, reduce), winners
    length = src.size(dim)
    rows = max(indptr.size(-1) - 1, 0)
    _check_pointers(indptr, length)
    index = plain.segment_index(indptr, length)
    out, winners = extreme(src, index, dim, rows + 1, reduce, True, plain.is_half(src))
    winners = winners.narrow(dim, 0, rows).contiguous()
    return _with_threshold(out.narrow(dim, 0, rows), winners == length, indptr, reduce), winners


def _with_threshold(out: Tensor, lacks_winner: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    has_members = plain.segment_lengths(indptr, out.dim()) > 0
    return torch.where(lacks_winner & has_members, plain.threshold(out, reduce, plain.is_half(out)), out)


def spread(src: Tensor, indptr: Tensor, dim: int, length: int, reduce: str) -> Tensor:
    """The transpose of `segment_total`."""
    if not torch.jit.is_scripting():
        if not torch.compiler.is_compiling():
            found = native.spread(src, plain_index(indptr), dim, length, Reduction(reduce))
            if found is not None:
                return found[0]
        elif _compiles_to_our_ops(src):
            return torch.ops.edgefuse.spread(src, indptr, dim, length, reduce)
    _check_pointers(indptr, length)
    return plain.spread(src, indptr, dim, length, reduce)
