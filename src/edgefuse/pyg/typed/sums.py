"""Runs the layers of a typed graph's relations, for a caller that adds up their results by the type of the targets.

`terms.py` computes those layers together that allow it. Any other is called as it would be without this module.
"""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.core.decisions import Caller
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.demand import Demand, demand_on, looks_sampled
from edgefuse.frontend.lazy.kernels import DeferringExecutor
from edgefuse.frontend.lazy.ownership import as_lazy, for_reading, owned_result
from edgefuse.frontend.lazy.tensor import is_deferred
from edgefuse.pyg import preconditions, replacements
from edgefuse.pyg.blocks import typed_edges
from edgefuse.pyg.callers import caller_for
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.typed import checks
from edgefuse.pyg.typed import terms as typed_terms
from edgefuse.pyg.typed.sources import projected_together
from edgefuse.pyg.typed.terms import KINDS, Parts, Term
from edgefuse.runtime.executors import using
from edgefuse.runtime.torch_state import holds_plain_values

_awaiting_gradient: weakref.WeakSet[Caller] = weakref.WeakSet()


class RelationCall(NamedTuple):
    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    total: Hashable  # names the sum that its result goes into


def width_of(layer: Any) -> int:
    width = getattr(layer, "out_channels", 0)
    return width if type(width) is int else 0


def may_join(layers: Sequence[Any]) -> bool:
    """Whether some of these layers could be computed together, and nobody could tell that they are not called."""
    joinable = [layer for layer in layers if type(layer) in KINDS]
    if not joinable:
        return False
    try:
        typed_edges.check_without_autocast()
        typed_edges.check_operands(next(joinable[0].parameters()))
        preconditions.check_call(caller_for(joinable[0]), ())
        checks.check_classes(set(map(type, joinable)))
    except Unsupported:
        return False
    # The order of the calls changes, so none may write to the features of another.
    others = (layer for layer in layers if type(layer) not in KINDS)
    return all(
        preconditions.is_untouched(layer) and replacements.is_stock_code(layer.forward) for layer in others
    )


def partial_sums(calls: Sequence[RelationCall]) -> dict[Hashable, list[Any]]:
    """For each total, tensors that add up to it. The layers must have passed `may_join`."""
    groups: dict[Hashable, dict[int, Term]] = {}
    for at, call in enumerate(calls):
        if (term := _term_of(call)) is not None:
            groups.setdefault((call.total, id(term.targets), term.weight.shape[0]), {})[at] = term
    whole = {at: term for group in groups.values() if _computes_all_rows(group) for at, term in group.items()}
    shared = projected_together(whole)
    results: dict[int, Tensor | None] = {}  # a joint result stands in the place of its first call
    large = set()
    for group in groups.values():
        group.update({at: shared[at] for at in group.keys() & shared.keys()})
        large |= {at for at, term in group.items() if not term.is_small}
        parts = typed_terms.worth_joining(list(group.values()))
        terms = parts.terms
        is_joint = len(terms) > 1 or any(term.projected is not None for term in terms)
        if is_joint and (out := _call_together(terms[0].layer, parts)) is not None:
            joined = set(map(id, terms))
            places = [at for at, term in group.items() if id(term) in joined]
            results |= dict.fromkeys(places) | {places[0]: out}
    sums: dict[Hashable, list[Any]] = {call.total: [] for call in calls}
    for at, call in enumerate(calls):
        if at not in results:
            demand = _demand_on(call.layer) if at in large else None
            sums[call.total].append(_watched(call.layer, demand, call.layer(*call.args, **call.kwargs)))
        elif results[at] is not None:
            sums[call.total].append(results[at])
    return sums


def _computes_all_rows(group: dict[int, Term]) -> bool:
    """Whether its large relations will not wait to see which rows are read."""
    terms = list(group.values())
    large = _first_large_layer(terms)
    return large is not None and not (_demand_on(large).may_defer or _is_first_sampled_call(large, terms))


def _term_of(call: RelationCall) -> Term | None:
    names = KINDS.get(type(call.layer))
    if names is None or len(call.args) > len(names) or call.kwargs.keys() - names[len(call.args) :]:
        return None
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    if any(given.get(name) is not None for name in names[2:]):
        return None
    try:
        return typed_terms.term_of(call.layer, given.get("x"), given.get("edge_index"))
    except Unsupported:
        return None


def _call_together(layer: Any, parts: Parts) -> Tensor | None:
    """The kernels are credited to `layer`, in the report and in a profile."""
    terms = parts.terms
    features = {id(x): x for term in terms for x in (term.sources, term.targets)}
    if not all(is_deferred(x) or holds_plain_values(x) for x in features.values()):
        return None
    large = _first_large_layer(terms)
    demand = None if large is None else _demand_on(large)
    if demand and not parts.bundles and _is_first_sampled_call(large, terms):
        demand.expect_sampled_batches()
    may_defer = demand is not None and not parts.bundles and demand.begin_call()  # a bundle takes all rows
    defers = may_defer and all(len(x) >= 2 and deferral.can_hand_out(x) for x in features.values())
    given = {key: as_lazy(x) if defers else for_reading(x) for key, x in features.items()}
    method = f"one sum for the {len(terms)} relations into its targets"
    if len(terms) == 1:
        method = "one product with the other relations from its sources"
    executor = using(DeferringExecutor(demand)) if demand and defers else contextlib.nullcontext()
    with decisions.calling(caller_for(layer)):
        try:
            with executor:
                box = [typed_terms.summed(parts.reading(given))]
        except Unsupported:
            return None
        for term in terms:
            caller_for(term.layer).ran(f"{method}, for the rows that are read" if defers else method)
        return _watched(large, demand, owned_result(box, demand))


def _first_large_layer(terms: Sequence[Term]) -> Any:
    """Its demand stands for all the terms. It is None if they are all small."""
    return next((term.layer for term in terms if not term.is_small), None)


def _is_first_sampled_call(layer: Any, terms: Sequence[Term]) -> bool:
    return _demand_on(layer).is_first_call and any(
        looks_sampled(term.edge_index, len(term.targets)) for term in terms if not term.is_small
    )


def _demand_on(layer: Any) -> Demand:
    """A model's last layer has results for all types, and a program often reads one. The others get no gradient."""
    caller = caller_for(layer)
    demand = demand_on(caller, (layer.training, torch.is_grad_enabled()))
    if torch.is_grad_enabled() and caller in _awaiting_gradient:
        demand.is_partial = True
    return demand


def _watched(layer: Any, demand: Demand | None, out: Tensor) -> Tensor:
    if demand is not None and not demand.is_partial and (node := out.grad_fn) is not None:
        caller = caller_for(layer)
        _awaiting_gradient.add(caller)
        node.register_prehook(lambda _: _awaiting_gradient.discard(caller))
    return out
