"""A hidden width that straddles cache lines or vectors, where one near it does not."""

from edgefuse.machine import compute, workloads
from edgefuse.machine.workloads import like_graph
from edgefuse.profiler.advice.item import Advice, Evidence, like_product
from edgefuse.profiler.recording.places import Place

_LINE, _MOST_LOST, _MOST_ADDED = 16, 0.1, 0.25


def advise(evidence: Evidence) -> list[Advice]:
    places = {place for site in evidence.step.tallies for place in site.place.lineage()}
    found = []
    for width in {place.outputs for place in places if type(place.outputs) is int}:
        assert isinstance(width, int)
        makers, takers = (_outermost(places, side, width) for side in ("outputs", "inputs"))
        if not (
            width % _LINE and takers and len({*makers, *takers}) > 1
        ):  # the classes are not the user's to choose
            continue
        near = (width // _LINE * _LINE, width // _LINE * _LINE + _LINE)
        savings = {
            other: _saving(evidence, width, other)
            for other in near
            if -_MOST_LOST <= other / width - 1 <= _MOST_ADDED
        }
        if savings:
            best = max(savings, key=savings.__getitem__)
            finding = f"Rows of {width} features straddle cache lines, and end in a part of a vector"
            change = f"Change the width from {width} to {best}: the output of {', '.join(makers)}"
            change += f" and the input of {', '.join(takers)}"
            found += evidence.advice("width", finding, change, savings[best], *dict.fromkeys(makers + takers))
    return found


def _outermost(places: set[Place], side: str, width: int) -> list[str]:
    def has(place: Place) -> bool:
        return getattr(place, side) == width

    return sorted(place.name for place in places if has(place) and not (place.parent and has(place.parent)))


def _saving(evidence: Evidence, width: int, other: int) -> float:
    saved, bench = 0.0, evidence.bench
    for site, tally in evidence.costly(lambda _, tally: width in tally.example.widths):
        work, ratio = tally.example, other / width
        if work.kind == "sparse" and bench.has_kernels:
            graph = like_graph(*work.shape)
            ratio = evidence.ratio(
                *(workloads.sparse_sum(bench, *graph, each, site.dtype) for each in (other, width))
            )
        elif work.kind in ("product", "our product") and width in work.shape:
            like = like_product(*work.shape)
            shapes = [
                [each if side == width else near for side, near in zip(work.shape, like, strict=True)]
                for each in (other, width)
            ]
            if work.kind == "product":
                ratio = evidence.ratio(*(compute.matmul(bench, site.dtype, (a, b, c)) for a, b, c in shapes))
            else:
                ratio = evidence.ratio(*(workloads.projection(bench, *shape) for shape in shapes))
        saved += tally.seconds * (1 - ratio)
    return saved
