"""Advice on settings that touch every op: the dtype, the number of threads, and huge pages."""

import mmap
import os
from functools import partial

from edgefuse.core import compat
from edgefuse.core.units import count_of
from edgefuse.machine import bandwidth, compute, workloads
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case
from edgefuse.machine.workloads import proxy_graph
from edgefuse.profiler.advice import loaders
from edgefuse.profiler.advice.evidence import MIN_GAIN_SHARE, Advice, Evidence, proxy_elements, proxy_product
from edgefuse.profiler.recording.steps import Site, Totals
from edgefuse.profiler.recording.work import Kind

_PRODUCTS = (Kind.PRODUCT, Kind.OUR_PRODUCT)
_SERIAL = (Kind.RANDOM, Kind.OUR_RANDOM, Kind.SETUP, Kind.VIEW, Kind.UNCOUNTED)
_INDEX_BOUND = (Kind.BOOKKEEPING, Kind.SCATTER, Kind.TORCH_SPARSE)
_GRAIN_ELEMENTS = 1 << 15  # below this, torch keeps an op on one thread
_TRIAL_SHAPE = (256, 256, 256)


def _proxy_case(bench: Bench, totals: Totals, dtype: str, threads: int | None = None) -> Case:
    """A case that responds to a change as this op would."""
    work = totals.example
    if work.kind in _PRODUCTS:
        shape = proxy_product(*work.shape) if work.shape else (512, 512, 512)
        return compute.matmul(bench, dtype, shape, threads)
    if work.kind is Kind.OUR_SPARSE:
        return workloads.sparse_sum(
            bench, *proxy_graph(*work.shape), min(work.shape[2], 1024), dtype, threads
        )
    return bandwidth.addition(bench, dtype, proxy_elements(totals, bench), threads)


def bfloat16(evidence: Evidence) -> list[Advice]:
    def would_change(site: Site, totals: Totals) -> bool:
        return site.dtype == "float32" and totals.example.kind not in (*_SERIAL, Kind.COLLECTIVE)

    is_patched = any(totals.example.is_ours for totals in evidence.step.totals_by_site.values())
    if is_patched and any(loader.fan_outs for loader in evidence.run.loaders):
        return []  # only in float32 do layers leave out the rows of a sampled batch that nothing reads
    ops = list(evidence.costly(would_change))
    trial = evidence.ratio(partial(compute.matmul, evidence.bench, shape=_TRIAL_SHAPE), "bfloat16", "float32")
    products = sum(totals.seconds for _, totals in ops if totals.example.kind in _PRODUCTS)
    if products * (trial - 1) > evidence.step.seconds / 2:
        return []  # bfloat16 products are emulated here, and cost more than other ops could save
    saved_by_cast = saved_by_autocast = 0.0
    for _, totals in ops:
        kind = totals.example.kind
        if kind in _INDEX_BOUND or (kind is Kind.OTHER and totals.flops > totals.read):
            continue  # their time goes to indices or to float32 arithmetic
        if totals.example.is_guess:
            continue
        ratio = evidence.ratio(partial(_proxy_case, evidence.bench, totals), "bfloat16", "float32")
        ratio = ratio if kind in _PRODUCTS else max(ratio, 0.5)
        saved_by_cast += totals.seconds * (1 - ratio)
        if kind in _PRODUCTS:  # autocast first copies the inputs
            copy = bandwidth.addition(evidence.bench, "float32", proxy_elements(totals, evidence.bench))
            copy_seconds = 1.5 * totals.read / copy.work * (evidence.seconds(copy) or 0)
            saved_by_autocast += totals.seconds * (1 - ratio) - copy_seconds
    caution = "; it keeps about three digits, so check the accuracy"
    if saved_by_autocast > max(0.8 * saved_by_cast, MIN_GAIN_SHARE * evidence.step.seconds):
        change = f'Run the forward pass under `with torch.autocast("{evidence.bench.device.type}", torch.bfloat16):`'
        return evidence.advice(
            "bf16", "Matrix products are faster here in bfloat16", change + caution, saved_by_autocast
        )
    change = "Convert the model and its inputs with `.to(torch.bfloat16)`"
    return evidence.advice(
        "bf16", "bfloat16 would halve the bytes that these ops move", change + caution, saved_by_cast
    )


def threads(evidence: Evidence) -> list[Advice]:
    now = evidence.step.threads
    cores = evidence.bench.threads
    if not cores or int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:  # the other workers need their cores
        return []
    if any(round(loaders.cores_of_workers(each)) for each in evidence.run.loaders):  # and so do a loader's
        return []

    def is_parallel(_: Site, totals: Totals) -> bool:
        work = totals.example
        large = totals.working_set / totals.calls >= 8 * _GRAIN_ELEMENTS or work.kind in _PRODUCTS
        return large and work.kind not in _SERIAL and not work.workers

    def saving(totals: Totals, count: int) -> float:
        case_for = partial(_proxy_case, evidence.bench, totals, "float32")
        return totals.seconds * (1 - evidence.ratio(case_for, count, now))

    counts = {cores, cores // 2 if cores > 4 else cores} - {now}
    savings = {n: sum(saving(totals, n) for _, totals in evidence.costly(is_parallel)) for n in counts}
    if not savings:
        return []
    best = max(savings, key=savings.__getitem__)
    finding = f"It runs on {count_of(now, 'thread')}, and this machine has {count_of(cores, 'core')} for it"
    change = f"Call `torch.set_num_threads({best})`, or set OMP_NUM_THREADS={best}"
    return evidence.advice("threads", finding, change, savings[best])


def huge_pages(evidence: Evidence) -> list[Advice]:
    step = evidence.step
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" or not compat.huge_pages_skip_small_tensors():
        return []
    large = [
        totals
        for totals in step.totals_by_site.values()
        if totals.written / totals.calls >= 4 << 20
        and totals.example.kind not in (Kind.OUR_PRODUCT, Kind.OUR_RANDOM)
    ]
    fresh_bytes = min(step.page_faults * mmap.PAGESIZE, sum(totals.written for totals in large))
    now, on_huge_pages = (evidence.roofs.page_fault_seconds(fresh_bytes, huge) for huge in (False, True))
    if not (now and on_huge_pages):
        return []
    # Freeing is in no op, so the faults may take all but the time of the small ops.
    small_ops = step.op_seconds - sum(each.seconds for each in large)
    saved = min(now, 0.95 * (step.seconds - small_ops)) * (1 - on_huge_pages / now)
    finding = f"Each step has the system supply {step.page_faults:,.0f} fresh pages, one fault at a time"
    change = "Set THP_MEM_ALLOC_ENABLE=1 before Python starts, as `edgefuse run` does"
    return evidence.advice("huge pages", finding, change, saved)
