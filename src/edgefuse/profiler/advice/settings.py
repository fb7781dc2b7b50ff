"""Changes that touch every op: the type, the number of threads, and huge pages."""

import mmap
import os

from edgefuse.core import compat
from edgefuse.core.units import count_of
from edgefuse.machine import bandwidth, compute, workloads
from edgefuse.machine.figures import Case
from edgefuse.machine.workloads import like_graph
from edgefuse.profiler.advice.item import LEAST_GAIN, Advice, Evidence, like_elements, like_product
from edgefuse.profiler.recording.steps import Site, Tally

_PRODUCTS, _SERIAL = ("product", "our product"), ("random", "our random", "setup", "view", "uncounted")
_GRAIN = 1 << 15  # elements, below which torch keeps an op on one thread
_ATTEMPT = (256, 256, 256)


def _like(evidence: Evidence, site: Site, tally: Tally, dtype: str, threads: int | None = None) -> Case:
    """A case that responds to a change as this op would."""
    work, bench = tally.example, evidence.bench
    if work.kind in _PRODUCTS:
        return compute.matmul(
            bench, dtype, like_product(*work.shape) if work.shape else (512, 512, 512), threads
        )
    if work.kind == "sparse":
        return workloads.sparse_sum(bench, *like_graph(*work.shape), min(work.shape[2], 1024), dtype, threads)
    return bandwidth.addition(bench, dtype, like_elements(tally, bench), threads)


def bfloat16(evidence: Evidence) -> list[Advice]:
    ops = list(
        evidence.costly(
            lambda s, t: s.dtype == "float32" and t.example.kind not in _SERIAL and not t.example.workers
        )
    )
    trial = evidence.ratio(
        *(compute.matmul(evidence.bench, dtype, _ATTEMPT) for dtype in ("bfloat16", "float32"))
    )
    products = sum(tally.seconds for _, tally in ops if tally.example.kind in _PRODUCTS)
    if (
        products * (trial - 1) > evidence.step.seconds / 2
    ):  # emulated, and beyond what other ops could make up
        return []
    cast = by_products = 0.0
    for site, tally in ops:
        kind = tally.example.kind
        if kind in ("check", "scatter", "torch sparse") or (kind == "other" and tally.flops > tally.read):
            continue  # their time goes to indices or to float32 arithmetic
        if tally.example.is_guess:
            continue
        ratio = evidence.ratio(*(_like(evidence, site, tally, dtype) for dtype in ("bfloat16", "float32")))
        ratio = ratio if kind in _PRODUCTS else max(ratio, 0.5)
        cast += tally.seconds * (1 - ratio)
        if kind in _PRODUCTS:  # autocast first copies the inputs
            copy = bandwidth.addition(evidence.bench, "float32", like_elements(tally, evidence.bench))
            by_products += tally.seconds * (1 - ratio) - 1.5 * tally.read / copy.work * (
                evidence.seconds(copy) or 0
            )
    caution = "; it keeps about three digits, so check the accuracy"
    if by_products > max(0.8 * cast, LEAST_GAIN * evidence.step.seconds):
        change = f'Run the forward pass under `with torch.autocast("{evidence.bench.device.type}", torch.bfloat16):`'
        return evidence.advice(
            "bf16", "Matrix products are faster here in bfloat16", change + caution, by_products
        )
    change = "Convert the model and its inputs with `.to(torch.bfloat16)`"
    return evidence.advice(
        "bf16", "bfloat16 would halve the bytes that these ops move", change + caution, cast
    )


def threads(evidence: Evidence) -> list[Advice]:
    now, cores = evidence.step.threads, evidence.bench.threads
    if not cores or int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:  # the other workers need their cores
        return []

    def is_shared(_: Site, tally: Tally) -> bool:
        work = tally.example
        large = tally.held / tally.calls >= 8 * _GRAIN or work.kind in _PRODUCTS
        return large and work.kind not in _SERIAL and not work.workers

    ops, savings = list(evidence.costly(is_shared)), {}
    for count in {cores, cores // 2 if cores > 4 else cores} - {now}:
        savings[count] = sum(
            tally.seconds
            * (1 - evidence.ratio(*(_like(evidence, site, tally, "float32", n) for n in (count, now))))
            for site, tally in ops
        )
    if not savings:
        return []
    best = max(savings, key=savings.__getitem__)
    finding = f"It runs on {count_of(now, 'thread')}, and this machine has {count_of(cores, 'core')} for it"
    change = f"Call `torch.set_num_threads({best})`, or set OMP_NUM_THREADS={best}"
    return evidence.advice("threads", finding, change, savings[best])


def huge_pages(evidence: Evidence) -> list[Advice]:
    step, profile = evidence.step, evidence.profile
    rates = [
        [f.best * 1e9 for f in profile.named("memory", name)] for name in ("fresh pages", "fresh huge pages")
    ]
    if not all(rates) or os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        return []
    if not compat.huge_pages_skip_small_tensors():
        return []
    large = [
        t
        for t in step.tallies.values()
        if t.written / t.calls >= 4 << 20 and not t.example.kind.startswith("our")
    ]
    fresh = min(step.page_faults * mmap.PAGESIZE, sum(tally.written for tally in large))
    others = sum(t.seconds for t in step.tallies.values()) - sum(
        t.seconds for t in large
    )  # freeing is in no op
    saved = min(fresh / rates[0][0], 0.95 * (step.seconds - others)) * (1 - rates[0][0] / rates[1][0])
    finding = f"Each step has the system supply {step.page_faults:,.0f} fresh pages, one fault at a time"
    change = "Set THP_MEM_ALLOC_ENABLE=1 before Python starts, as `edgefuse run` does"
    return evidence.advice("huge pages", finding, change, saved)
