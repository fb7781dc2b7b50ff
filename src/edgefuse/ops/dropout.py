"""Dropout from a vectorised kernel, with torch's own mask and generator state. `pyg/dropout.py` calls it."""

import concurrent.futures.thread
import dis
import functools
import threading
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import masks
from edgefuse.core import call_sites, decisions, internals, settings
from edgefuse.core.errors import CompileError
from edgefuse.frontend.lazy import dropout as lazy_dropout
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks

MIN_ELEMENTS = 1 << 14

# Threads that run code of these packages draw progress bars, move messages or write logs, and no random tensors.
_NON_RANDOM_PACKAGES = (
    *("tqdm.", "rich.", "ipykernel.", "IPython.", "zmq.", "multiprocessing.queues.", "logging."),
    *("torch.utils.data._utils.pin_memory.", "torch._inductor.compile_worker.", "tensorboard.", "wandb."),
    *("edgefuse.distributed.", "edgefuse.core.subprocesses.", "edgefuse.profiler."),
)
_caller = decisions.Caller("dropout", "dropout")


def dropout(x: Tensor, p: float, inplace: bool) -> Tensor | None:
    """`torch.dropout(x, p, True)`, bit for bit; or None, with nothing drawn, if torch should do it."""
    is_lazy = lazy_dropout.can_drop(x)
    if not (is_lazy or (isinstance(x, Tensor) and x.is_cpu and x.dtype in DTYPES and holds_plain_values(x))):
        return None
    if (
        not (isinstance(p, float) and 0 < p < 1)
        or active_transform()
        or executor_for().records_ops
        or (x.numel() < MIN_ELEMENTS and not is_lazy)
    ):
        return None
    if not (is_lazy or inplace or x.is_contiguous()) and (order := _order_in_memory(x)):
        return _permuted_dropout(x, p, order)
    if reason := _fallback_reason(x, inplace):
        _caller.fell_back(reason)
        return None
    before = torch.get_rng_state()
    factor = _factor(p, x.dtype)
    try:
        mask, after = lazy_dropout.draw(x, 1 - p, before) if is_lazy else masks.draw(x.numel(), 1 - p, before)
        if not torch.equal(before, torch.get_rng_state()):
            _caller.fell_back("another thread drew random numbers meanwhile")
            return None
        torch.set_rng_state(after)
        apply: Any = lazy_dropout.dropped if is_lazy else _Masked.apply
        out = apply(x, mask, factor, inplace)
    except CompileError as error:
        torch.set_rng_state(before)
        _caller.fell_back(f"compiling failed: {error}")
        return None
    _caller.ran("torch's own mask, kept as one bit an element")
    return x if inplace else out


def _order_in_memory(x: Tensor) -> list[int] | None:
    """The dimensions of a tensor that is a contiguous one transposed, in which order torch draws its mask."""
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    is_transposed = min(x.shape) > 1 and x.detach().permute(order).is_contiguous()
    return order if is_transposed and not internals.STAGES.obstacle else None


def _permuted_dropout(x: Tensor, p: float, order: list[int]) -> Tensor | None:
    out = dropout(x.permute(order), p, inplace=False)
    return None if out is None else internals.unsafe_view(out.movedim(list(range(x.dim())), order), x.shape)


@functools.lru_cache(64)
def _factor(p: float, dtype: torch.dtype) -> float:
    """Of the elements that are kept, rounded as in torch."""
    return torch.ones(1, dtype=dtype, device="cpu").div_(1 - p).item()


def _fallback_reason(x: Tensor, inplace: bool) -> str | None:
    if not x.is_contiguous() or x.is_neg():
        return "the input is not contiguous"
    if inplace and (
        x.is_inference()
        or (x.requires_grad and (x.is_leaf or x._base is not None or not torch.is_grad_enabled()))
    ):
        return "it works in place where autograd has rules of its own"
    if saved_tensor_hooks() is not None:
        return "checkpointing or other hooks watch the saved tensors"
    if settings.backend() == "reference":
        return "EDGEFUSE_BACKEND is reference"
    return _busy_thread() or _mismatch()


def _busy_thread() -> str | None:
    """The generator's state is read, advanced and written back, which would undo another thread's draws."""
    before = call_sites.other_threads()
    if not before:
        return None
    threads = {thread.ident: thread for thread in threading.enumerate()}
    idle = {ident: site for ident, site in before.items() if _is_idle_pool_worker(threads.get(ident), site)}
    for ident, site in call_sites.other_threads().items():
        if idle.get(ident) == site:  # it did not empty its queue by taking work in the meantime
            continue
        thread = threads.get(ident)
        target = getattr(thread, "_target", None) or type(thread)
        if not f"{getattr(target, '__module__', '')}.".startswith(_NON_RANDOM_PACKAGES):
            return f"thread {getattr(thread, 'name', 'of unknown origin')!r} could be drawing random numbers"
    return None


def _is_idle_pool_worker(thread: threading.Thread | None, site: call_sites.CallSite) -> bool:
    """Whether it waits on a ThreadPoolExecutor's empty queue, as the workers that torch.compile leaves behind do.

    The executor's own count of idle workers is no proof: it is too high once work has had to wait in the queue.
    """
    if thread is None or site.module != "concurrent.futures.thread" or site.code.co_name != "_worker":
        return False
    queue = getattr(concurrent.futures.thread, "_threads_queues", {}).get(thread)
    return queue is not None and site.line in _lines_that_call_get(site.code) and queue.empty()


@functools.cache
def _lines_that_call_get(code: CodeType) -> set[int | None]:
    reads = (each for each in dis.get_instructions(code) if each.argval == "get")
    return {each.positions and each.positions.lineno for each in reads}


@functools.cache
def _mismatch() -> str | None:
    """Builds of torch differ in how they draw. This compares ours with this one, on a generator of its own."""
    generator = torch.Generator(device="cpu").manual_seed(1)
    for count, keep in ((1001, 0.7), (7 * (MIN_ELEMENTS + 1), 0.4)):
        ones = torch.ones(count, dtype=torch.float32, device="cpu")
        try:
            mask, after = masks.draw(count, keep, generator.get_state())
            ours = masks.scale(ones, mask, 1.0)
        except (CompileError, ValueError) as error:
            return f"its kernel cannot run: {error}"
        ones.view(7, -1).t().bernoulli_(keep, generator=generator)
        if not (torch.equal(ours, ones) and torch.equal(after, generator.get_state())):
            return "this build of torch draws its masks in another way"
    return None


@none_for_none
class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, factor: float, inplace: bool) -> Tensor:
        out = masks.scale(x, mask, factor, inplace)
        ctx.save_for_backward(mask)
        ctx.factor = factor
        if inplace:
            ctx.mark_dirty(x)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        factor = ctx.factor
        if holds_plain_values(gradient) and not active_transform():
            return _Masked.apply(gradient.resolve_neg().contiguous(), mask, factor, False), None, None, None
        kept = (mask.unsqueeze(1) >> torch.arange(16, device="cpu")) & 1
        noise = kept.flatten()[: gradient.numel()].view(gradient.shape).to(gradient.dtype) * factor
        return gradient * noise, None, None, None
