"""Advice on a hidden width that straddles cache lines or vectors, where a width near it does not."""

from functools import partial

from edgefuse.machine import compute, workloads
from edgefuse.machine.figures import Case
from edgefuse.machine.workloads import proxy_graph
from edgefuse.profiler.advice.evidence import Advice, Evidence, proxy_product
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.work import Kind, Work

_FLOATS_PER_LINE = 16
_MAX_SHRINK_SHARE = 0.1
_MAX_GROWTH_SHARE = 0.25


def advise(evidence: Evidence) -> list[Advice]:
    scopes = {scope for site in evidence.step.totals_by_site for scope in site.scope.ancestry()}
    found = []
    for width in {scope.outputs for scope in scopes if type(scope.outputs) is int}:
        assert isinstance(width, int)
        producers, consumers = (_outermost(scopes, side, width) for side in ("outputs", "inputs"))
        is_hidden = consumers and len({*producers, *consumers}) > 1  # the number of classes is not a choice
        if not (is_hidden and width % _FLOATS_PER_LINE):
            continue
        below = width - width % _FLOATS_PER_LINE
        savings = {
            other: _saving(evidence, width, other)
            for other in (below, below + _FLOATS_PER_LINE)
            if -_MAX_SHRINK_SHARE <= other / width - 1 <= _MAX_GROWTH_SHARE
        }
        if savings:
            best = max(savings, key=savings.__getitem__)
            finding = f"Rows of {width} features straddle cache lines, and end in a part of a vector"
            change = f"Change the width from {width} to {best}: the output of {', '.join(producers)}"
            change += f" and the input of {', '.join(consumers)}"
            found += evidence.advice(
                "width", finding, change, savings[best], *dict.fromkeys(producers + consumers)
            )
    return found


def _outermost(scopes: set[Scope], side: str, width: int) -> list[str]:
    def has(scope: Scope) -> bool:
        return getattr(scope, side) == width

    return sorted(scope.name for scope in scopes if has(scope) and not (scope.parent and has(scope.parent)))


def _saving(evidence: Evidence, width: int, other: int) -> float:
    ops = evidence.costly(lambda _, totals: width in totals.example.widths)
    return sum(totals.seconds * (1 - _ratio(evidence, totals.example, width, other)) for _, totals in ops)


def _ratio(evidence: Evidence, work: Work, width: int, other: int) -> float:
    """The op's time at the other width over its time now."""

    def product(new: int) -> Case:
        sides = zip(work.shape, proxy_product(*work.shape), strict=True)
        rows, depth, columns = (new if side == width else near for side, near in sides)
        if work.kind is Kind.PRODUCT:
            return compute.matmul(evidence.bench, work.dtype, (rows, depth, columns))
        return workloads.projection(evidence.bench, rows, depth, columns)

    if work.kind is Kind.OUR_SPARSE and evidence.bench.has_kernels:
        sparse_sum = partial(
            workloads.sparse_sum, evidence.bench, *proxy_graph(*work.shape), dtype=work.dtype
        )
        return evidence.ratio(sparse_sum, other, width)
    is_product = work.kind in (Kind.PRODUCT, Kind.OUR_PRODUCT) and width in work.shape
    return evidence.ratio(product, other, width) if is_product else other / width
