"""The sum of the SAGEConv and GraphConv layers of all relations into one type of node, computed as one layer.

Their root weights are added up first, so the targets' features are multiplied once. Large relations are aggregated as
in a layer of their own, and share one dense product. Small ones share one product by type, whatever their number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import GraphConv, SAGEConv

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.relations import Mean, Relations, Sizes
from edgefuse.ir.break_even import PLAIN_SUM
from edgefuse.ops.aggregate import aggregate
from edgefuse.pyg import preconditions
from edgefuse.pyg.blocks import typed_edges
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import for_layer
from edgefuse.pyg.blocks.input_cache import cached_aggregate
from edgefuse.pyg.blocks.projections import linear, project_early
from edgefuse.pyg.preconditions import Unsupported, info_of, is_plain_linear
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.typed_matmul import relation_by_relation

KINDS = (SAGEConv, GraphConv)

_MIN_BUNDLE_BESIDE_LARGE = (
    4  # relations. Fewer are aggregated one by one, which may then leave out unread rows
)
_MAX_SOURCES_A_ROW = 4  # of a small relation, for each edge or target, since a bundle copies all sources
_FEW_SOURCES = 2048


class Term(NamedTuple):
    """lin(aggregate(sources)) + root(targets)"""

    layer: Any
    lin: Any
    root: Any
    reduce: str
    sources: Tensor
    targets: Tensor
    edge_index: Tensor
    is_small: bool

    @property
    def may_be_bundled(self) -> bool:
        rows = self.edge_index.shape[1] + self.targets.shape[0]
        is_dense = self.sources.shape[0] <= max(_MAX_SOURCES_A_ROW * rows, _FEW_SOURCES)
        return self.is_small and is_dense and self.reduce in ("sum", "mean")


def term_of(layer: Any, x: Any, edge_index: Any) -> Term:
    """For a layer whose class has passed `check_kind`. Raises Unsupported."""
    preconditions.check_edges_unwatched(layer)
    preconditions.check_instance(layer)
    if type(layer) is GraphConv:
        lin = layer.lin_rel
        root = layer.lin_root
    elif layer.project or layer.normalize:
        raise Unsupported("it is not linear")
    else:
        lin = layer.lin_l
        root = layer.lin_r if layer.root_weight else None
    if not (is_plain_linear(lin) and (root is None or (is_plain_linear(root) and root.bias is None))):
        raise Unsupported("a Linear is lazy, has hooks or was replaced")
    sources, targets = x if type(x) is tuple and len(x) == 2 else (x, x)
    if not (_fits(sources, lin) and _fits(targets, root) and typed_edges.is_index(edge_index, 2)):
        raise Unsupported("it takes two matrices of float32 features, and a plain int64 edge_index")
    if len(edge_index) != 2 or layer.flow != "source_to_target" or layer.node_dim not in (0, -2):
        raise Unsupported("its messages do not go from the sources' rows to the targets'")
    if root is not None and root.weight.shape[0] != lin.weight.shape[0]:
        raise Unsupported("its two Linears differ in width")
    is_small = PLAIN_SUM.steps(edge_index.shape[1], max(lin.weight.shape)) < PLAIN_SUM.min_steps
    return Term(layer, lin, root, preconditions.only_reduction(layer), sources, targets, edge_index, is_small)


def _fits(x: Any, lin: Any) -> bool:
    if not (isinstance(x, Tensor) and x.dim() == 2 and x.dtype == torch.float32 and x.is_cpu and x.numel()):
        return False
    return lin is None or (lin.weight.shape[1:] == x.shape[1:] and lin.weight.dtype == torch.float32)


def summed(terms: Sequence[Term]) -> Tensor:
    """Of terms with the same targets and the same width. Raises Unsupported, and has no effect before that."""
    targets = terms[0].targets
    bundles, single = _bundled(terms)
    bias = _total([term.lin.bias for term in terms if term.lin.bias is not None])
    root = _total([term.root.weight for term in terms if term.root is not None])
    products = []
    projected = []
    for term in single:
        edges = for_layer(
            term.layer, term.edge_index, None, info_of(term.sources, targets), None, weighted=False
        )
        adjacency = adjacency_of(edges, torch.float32)
        x_is_saved = term.sources is targets and root is not None and root.requires_grad
        if early := project_early(adjacency, term.sources, term.lin, [term.reduce], x_is_saved):
            projected.append((adjacency, early[0], term.reduce))
        else:
            products.append((cached_aggregate(adjacency, term.sources, term.reduce), term.lin.weight))
    out = _dense_part(products, targets, root, bias)
    for adjacency, x, reduce in projected:
        out = aggregate(adjacency, x, reduce, out)
    for bundle in bundles:
        out = _add_bundle(bundle, out)
    assert out is not None
    return out


def _bundled(terms: Sequence[Term]) -> tuple[list[list[Term]], list[Term]]:
    """The lists of small terms that share a product, and the other terms."""
    alike: dict[tuple[int, str], list[Term]] = {}
    single = []
    for term in terms:
        if term.may_be_bundled:
            alike.setdefault((term.sources.shape[1], term.reduce), []).append(term)
        else:
            single.append(term)
    least = 1 if all(term.is_small for term in terms) else _MIN_BUNDLE_BESIDE_LARGE
    bundles = []
    for bundle in alike.values():
        if len(bundle) >= least and any(term.edge_index.numel() for term in bundle):
            bundles.append(bundle)
        else:
            single += bundle
    return bundles, single


def _total(parameters: list[Tensor]) -> Tensor | None:
    if len(parameters) < 2:
        return parameters[0] if parameters else None
    # Without the factor, autograd would give the parameters gradients that share their memory.
    return (torch.stack(parameters) * 1).sum(0)


def _dense_part(
    products: list[tuple[Tensor, Tensor]], targets: Tensor, root: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """The bias, plus the products of the targets and of the aggregates with their weights."""
    apart = None
    if root is not None:
        # Features that outweigh the rest have a product to themselves, which may skip their zeros.
        if targets.shape[1] > sum(x.shape[1] for x, _ in products):
            apart = linear(targets, root, None if products else bias)
        else:
            products = [*products, (targets, root)]
        # An infinity times a sum of weights is not the sum of its products with them.
        if not all(map(is_finite, (targets, root) if apart is None else (apart,))):
            raise Unsupported(typed_edges.NOT_FINITE)
    if not products:
        return bias if apart is None else apart
    inputs, weights = zip(*products, strict=True)
    out = executor_for().project(inputs, [(weights, bias)])[0]
    return out if apart is None else out + apart


def _add_bundle(terms: list[Term], offset: Tensor | None) -> Tensor:
    features = {id(term.sources): term.sources for term in terms}
    spans = dict(zip(features, typed_edges.spans_of([x.shape[0] for x in features.values()]), strict=True))
    targets = typed_edges.Span(0, terms[0].targets.shape[0])
    x = torch.cat(list(map(for_reading, features.values())))
    weight = torch.stack([term.lin.weight for term in terms]).mT.unsqueeze(1)
    offset = None if offset is None else for_reading(offset).expand(targets.size, -1)
    typed_edges.check_operands(x, weight, offset)
    sizes = Sizes(len(x), targets.size, len(terms))
    mean = Mean.OF_PAIR if terms[0].reduce == "mean" else Mean.NONE
    relations = typed_edges.joined(
        [term.edge_index for term in terms],
        tuple((spans[id(term.sources)], targets) for term in terms),
        mean,
        lambda edges: Relations(edges, sizes, mean),
    )
    return typed_edges.product(relations, x, weight, relation_by_relation, offset=offset, snapshot=False)
