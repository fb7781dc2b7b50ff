"""Picks the code that runs each reduction. `dim` counts from the front, and an index is int64.

TorchScript skips what `is_scripting()` guards, so a scripted model holds only torch's own ops.
"""

import itertools

import torch
from torch import Tensor

from edgefuse.core import compat, internals
from edgefuse.extensions.scatter import fused, native, plain
from edgefuse.extensions.scatter.runner import KERNELS, Reduction
from edgefuse.graph.indices import plain_index
from edgefuse.runtime.torch_state import holds_plain_values

_is_exporting = compat.exporting_test()
# Making one would take a noticeable part of a small call.
_REDUCTIONS = {how: Reduction(*how) for how in itertools.product(KERNELS, ("sum", "mean", "mul"))}


def _try_kernel(src: Tensor, index: Tensor, dim: int, size: int, how: Reduction) -> native.Result | None:
    """None leaves the call to plain torch. What torch.export makes must run without our private ops."""
    if not torch.compiler.is_compiling():
        return native.reduced(src, plain_index(index), dim, size, how)
    if _is_exporting() or not holds_plain_values(src) or internals.functorch_is_active():
        return None
    if how.reduce not in ("min", "max"):
        if how.kind == "scatter":
            return None  # the compiler fuses torch's own
        return torch.ops.edgefuse.by_pointers(src, index, dim, size, how.kind, how.reduce), None
    winners = torch.ops.edgefuse.winners(
        src.detach(), index, dim, size, how.kind, how.reduce, how.is_infinite
    )
    out = plain.picked(src, winners, dim)
    if how.kind == "segment":
        out = _with_threshold(out, winners == src.size(dim), index, how.reduce)
    return out, winners


def total(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        found = _try_kernel(src, index, dim, size, _REDUCTIONS["scatter", "sum"])
        if found is not None:
            return found[0]
    return plain.total(src, index, dim, size)


def mean(src: Tensor, index: Tensor, dim: int, size: int, rounding: str) -> Tensor:
    if not torch.jit.is_scripting():
        found = _try_kernel(src, index, dim, size, _REDUCTIONS["scatter", "mean"])
        if found is not None:
            return found[0]
    totals = total(src.float() if plain.is_half(src) else src, index, dim, size)
    return plain.divided(totals, plain.group_sizes(src, index, dim, size), rounding).to(src.dtype)


def product(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        src = fused.materialised(src, "scatter_mul")
        found = _try_kernel(src, index, dim, size, _REDUCTIONS["scatter", "mul"])
        if found is not None:
            return found[0]
    return plain.product(src, index, dim, size)


def extreme(
    src: Tensor, index: Tensor, dim: int, size: int, reduce: str, has_winners: bool, is_infinite: bool = False
) -> tuple[Tensor, Tensor]:
    """The "max" or "min", and `plain.winners`. Without `has_winners`, the second result must not be used."""
    if not torch.jit.is_scripting():
        found = None
        if not torch.compiler.is_compiling():
            found = fused.extreme(src, index, dim, size, reduce, has_winners)
            src = src if found else fused.materialised(src, "scatter_" + reduce)
        found = found or _try_kernel(
            src, index, dim, size, Reduction("scatter", reduce, has_winners, is_infinite)
        )
        if found is not None:
            return found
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


def by_pointers(src: Tensor, indptr: Tensor, dim: int, size: int, kind: str, reduce: str) -> Tensor:
    """As `plain.by_pointers`."""
    if not torch.jit.is_scripting():
        found = _try_kernel(src, indptr, dim, size, _REDUCTIONS[kind, reduce])
        if found is not None:
            return found[0]
    _check_pointers(indptr, size if kind == "spread" else src.size(dim))
    return plain.by_pointers(src, indptr, dim, size, kind, reduce)


def segment_extreme(
    src: Tensor, indptr: Tensor, dim: int, size: int, reduce: str, has_winners: bool
) -> tuple[Tensor, Tensor]:
    """As `extreme`, but a segment with members and no winner gives `plain.threshold`, infinite in half precision."""
    if not torch.jit.is_scripting():
        found = _try_kernel(
            src, indptr, dim, size, Reduction("segment", reduce, has_winners, plain.is_half(src))
        )
        if found is not None:
            return found
    length = src.size(dim)
    _check_pointers(indptr, length)
    index = plain.segment_index(indptr, length)
    out, winners = extreme(src, index, dim, size + 1, reduce, True, plain.is_half(src))
    winners = winners.narrow(dim, 0, size).contiguous()
    return _with_threshold(out.narrow(dim, 0, size), winners == length, indptr, reduce), winners


def _with_threshold(out: Tensor, lacks_winner: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    has_members = plain.segment_lengths(indptr, out.dim()) > 0
    return torch.where(lacks_winner & has_members, plain.threshold(out, reduce, plain.is_half(out)), out)
