"""Reads a type of node once for all the large relations that start there, whichever types they lead to."""

from collections import defaultdict

from edgefuse.frontend.lazy.tensor import is_deferred
from edgefuse.pyg.blocks.projections import is_cheaper_first
from edgefuse.pyg.blocks.staged import own_copy
from edgefuse.pyg.typed.terms import Term
from edgefuse.runtime.executors import is_finite
from edgefuse.runtime.matmul import project_apart
from edgefuse.runtime.torch_state import holds_plain_values


def projected_together(terms: dict[int, Term]) -> dict[int, Term]:
    """Those of the terms that share their sources with another, now with their projections."""
    by_source: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for key, term in terms.items():
        if _projects_first(term):
            by_source[id(term.sources), term.weight.shape[0]].append(key)
    found: dict[int, Term] = {}
    for keys in by_source.values():
        if len(keys) < 2:
            continue
        x = own_copy(terms[keys[0]].sources)
        results = project_apart(x, [terms[key].weight for key in keys])
        # The two orders of a sum and a product spread a NaN or an infinity differently.
        if results and all(map(is_finite, results)):
            found |= {key: terms[key]._replace(projected=out) for key, out in zip(keys, results, strict=True)}
    return found


def _projects_first(term: Term) -> bool:
    x = term.sources
    if term.is_small or term.reduce not in ("sum", "mean") or not (is_deferred(x) or holds_plain_values(x)):
        return False
    return is_cheaper_first(term.weight, len(x), len(term.targets), term.edge_index.shape[1])
