"""The sum of the SAGEConv and GraphConv layers of all relations into one type of node, computed as one layer.

Their root weights are added up first, so the targets' features are multiplied once. Large relations are aggregated as
in a layer of their own, and share one dense product. Small ones share one product by type, whatever their number.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import GraphConv, SAGEConv

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.relations import Mean, Relations, Sizes
from edgefuse.ir.break_even import PLAIN_SUM
from edgefuse.ops.aggregate import aggregate
from edgefuse.pyg.blocks import typed_edges
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import for_layer
from edgefuse.pyg.blocks.input_cache import cached_aggregate
from edgefuse.pyg.blocks.projections import linear, project_early
from edgefuse.pyg.preconditions import Unsupported, info_of
from edgefuse.pyg.typed import checks, sizes
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.typed_matmul import relation_by_relation

# The layers, with the arguments of their `forward`.
KINDS = {SAGEConv: ("x", "edge_index", "size"), GraphConv: ("x", "edge_index", "edge_weight", "size")}

_MIN_BUNDLE_BESIDE_LARGE = 4  # fewer relations are aggregated one by one, which may leave out unread rows
_MAX_SOURCES_A_ROW = 4  # of a small relation, for each edge or target, since a bundle copies all sources
_FEW_SOURCES = 2048


class Term(NamedTuple):
    """lin(aggregate(sources)) + root(targets)"""

    layer: Any
    lin: Any
    weight: Tensor  # of `lin`
    bias: Tensor | None
    root: Tensor | None  # its weight
    reduce: str
    sources: Tensor
    targets: Tensor
    edge_index: Tensor
    is_small: bool
    projected: Tensor | None = None  # the sources times `weight`, if `sources.py` has computed that

    @property
    def may_be_bundled(self) -> bool:
        rows = self.edge_index.shape[1] + self.targets.shape[0]
        is_dense = self.sources.shape[0] <= max(_MAX_SOURCES_A_ROW * rows, _FEW_SOURCES)
        return self.is_small and is_dense and self.reduce in ("sum", "mean")


class Parts(NamedTuple):
    """Terms with the same targets and the same width."""

    bundles: list[list[Term]]  # each of which shares a product by type
    singles: list[Term]

    @property
    def terms(self) -> list[Term]:
        return list(itertools.chain(self.singles, *self.bundles))

    def reading(self, features: dict[int, Tensor]) -> "Parts":
        """The same with other features, which are found by the ids of the present ones."""

        def changed(term: Term) -> Term:
            return term._replace(sources=features[id(term.sources)], targets=features[id(term.targets)])

        return Parts(
            [list(map(changed, bundle)) for bundle in self.bundles], list(map(changed, self.singles))
        )


def term_of(layer: Any, x: Any, edge_index: Any) -> Term:
    """For a layer whose class has passed `checks.check_classes`. Raises Unsupported."""
    reduce = checks.reduction_of(layer)
    if type(layer) is SAGEConv and (layer.project or layer.normalize):
        raise Unsupported("it is not linear")
    lin = layer._modules.get("lin_l" if type(layer) is SAGEConv else "lin_rel")
    weight = checks.weight_of(lin)
    root = None
    if type(layer) is GraphConv or layer.root_weight:
        root_lin = layer._modules.get("lin_r" if type(layer) is SAGEConv else "lin_root")
        root = checks.weight_of(root_lin)
        if root_lin.bias is not None:
            raise Unsupported("its root has a bias")
    sources, targets = x if type(x) is tuple and len(x) == 2 else (x, x)
    if not (_fits(sources, weight) and _fits(targets, root) and typed_edges.is_index(edge_index, 2)):
        raise Unsupported("it takes two matrices of float32 features, and a plain int64 edge_index")
    if edge_index.shape[0] != 2 or layer.flow != "source_to_target" or layer.node_dim not in (0, -2):
        raise Unsupported("its messages do not go from the sources' rows to the targets'")
    bias = lin.bias
    width = weight.shape[0]
    if (root is not None and root.shape[0] != width) or (bias is not None and bias.shape != (width,)):
        raise Unsupported("its parameters differ in width")
    is_small = PLAIN_SUM.steps(edge_index.shape[1], max(weight.shape)) < PLAIN_SUM.min_steps
    return Term(layer, lin, weight, bias, root, reduce, sources, targets, edge_index, is_small)


def _fits(x: Any, weight: Tensor | None) -> bool:
    if not (isinstance(x, Tensor) and x.dtype == torch.float32 and x.is_cpu):
        return False
    shape = x.shape
    if len(shape) != 2 or 0 in shape:
        return False
    return weight is None or weight.shape[1:] == shape[1:]


def worth_joining(terms: Sequence[Term]) -> Parts:
    """It leaves out the small terms for which a call of their own is faster."""
    alike: dict[tuple[int, str], list[Term]] = {}
    others = []
    for term in terms:
        if term.may_be_bundled:
            alike.setdefault((term.weight.shape[1], term.reduce), []).append(term)
        else:
            others.append(term)
    least = 2 if all(term.is_small for term in terms) else _MIN_BUNDLE_BESIDE_LARGE
    targets, depth = terms[0].targets.shape
    width = terms[0].weight.shape[0]
    bundles = []
    for (source_depth, _), bundle in alike.items():
        edges = [term.edge_index.shape[1] for term in bundle]
        saving = sum(sizes.bundle_saving(count, targets, source_depth, width) for count in edges)
        if len(bundle) >= least and any(edges) and sizes.bundle_pays(saving):
            bundles.append(bundle)
        else:
            others += bundle
    small_ones_pay = sizes.single_pays(sizes.root_saving(targets, depth, width))
    return Parts(bundles, [term for term in others if small_ones_pay or not term.is_small])


def summed(parts: Parts) -> Tensor:
    """Raises Unsupported, and has no effect before that."""
    terms = parts.terms
    targets = terms[0].targets
    bias = _total([term.bias for term in terms if term.bias is not None])
    root = _total([term.root for term in terms if term.root is not None])
    products = []
    projected = []
    for term in parts.singles:
        edges = for_layer(
            term.layer, term.edge_index, None, info_of(term.sources, targets), None, weighted=False
        )
        adjacency = adjacency_of(edges, torch.float32)
        x_is_saved = term.sources is targets and root is not None and root.requires_grad
        if term.projected is not None:
            projected.append((adjacency, term.projected, term.reduce))
        elif early := project_early(adjacency, term.sources, term.lin, [term.reduce], x_is_saved):
            projected.append((adjacency, early[0], term.reduce))
        else:
            products.append((cached_aggregate(adjacency, term.sources, term.reduce), term.weight))
    out = _dense_part(products, targets, root, bias)
    for adjacency, x, reduce in projected:
        out = aggregate(adjacency, x, reduce, out)
    for bundle in parts.bundles:
        out = _add_bundle(bundle, out)
    assert out is not None
    return out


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
    weight = torch.stack([term.weight for term in terms]).mT.unsqueeze(1)
    offset = None if offset is None else for_reading(offset).expand(targets.size, -1)
    typed_edges.check_operands(x, weight, offset)
    counts = Sizes(len(x), targets.size, len(terms))
    mean = Mean.OF_PAIR if terms[0].reduce == "mean" else Mean.NONE
    relations = typed_edges.joined(
        [term.edge_index for term in terms],
        tuple((spans[id(term.sources)], targets) for term in terms),
        mean,
        lambda edges: Relations(edges, counts, mean),
    )
    return typed_edges.product(relations, x, weight, relation_by_relation, offset=offset, snapshot=False)
