"""PyG with the stand-in's `SparseTensor`, against stock PyG on the same graph in another format."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch_geometric.typing
from torch_geometric import EdgeIndex, loader, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn.models.dimenet import triplets
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.typing import SparseTensor as PygSparseTensor
from torch_geometric.utils import coalesce, remove_self_loops, to_edge_index

import edgefuse
from edgefuse.extensions.sparse import SparseTensor
from tests.support import outputs_and_gradients, random_edges

pytestmark = [
    pytest.mark.cpu_tensors,
    pytest.mark.skipif(torch_geometric.typing.WITH_TORCH_SPARSE, reason="PyG uses the real torch-sparse"),
]
N = 20
MULTI = random_edges(N, N, 90)
EDGES = coalesce(remove_self_loops(MULTI)[0])


def graph(edge_index=EDGES, **attributes):
    return Data(x=torch.arange(N * 5.0).view(N, 5).sin(), edge_index=edge_index, **attributes)


def dense(edge_index):
    return torch.zeros(N, N).index_put_(tuple(edge_index.flip(0)), torch.ones(()), accumulate=True)


@pytest.mark.parametrize(
    ("make", "is_fast"),
    [
        (lambda: nn.GCNConv(5, 3, cached=True), True),
        (lambda: nn.SAGEConv(5, 3), True),
        (lambda: nn.GraphConv(5, 3, "max"), True),
        (lambda: nn.TAGConv(5, 3), True),
        (lambda: nn.GATConv(5, 3), False),
    ],
)
def test_layers(make, is_fast):
    layer, x = make().double(), torch.randn(N, 5, dtype=torch.float64, requires_grad=True)
    expected = outputs_and_gradients(layer, (x, EDGES), [x])
    edgefuse.patch()
    adj_t = PygSparseTensor(row=EDGES[1], col=EDGES[0], sparse_sizes=(N, N))
    assert type(adj_t) is SparseTensor
    torch.testing.assert_close(outputs_and_gradients(layer, (x, adj_t), [x]), expected)
    assert not is_fast or all(entry.accelerated for entry in edgefuse.report().layers)


def test_unpatch_restores_the_placeholders():
    owners = (PygSparseTensor, torch_geometric.typing.torch_sparse, ToSparseTensor, loader.shadow)
    before = [dict(vars(owner)) for owner in owners]
    with edgefuse.patch():
        assert PygSparseTensor.eye(2).nnz() == 2
    assert [dict(vars(owner)) for owner in owners] == before
    assert not hasattr(torch.ops.torch_sparse, "ptr2ind")
    with pytest.raises(ImportError, match="torch-sparse"):
        PygSparseTensor.from_edge_index(EDGES)


def test_batches_conversions_and_files():
    edgefuse.patch()
    adj = EdgeIndex(EDGES, sparse_size=(N, N), sort_order="row").to_sparse_tensor()
    assert torch.equal(to_edge_index(adj)[0], EDGES)
    batch = Batch.from_data_list([Data(adj=adj, num_nodes=N), Data(adj=adj.t(), num_nodes=N)])
    assert torch.equal(batch.adj.to_dense(), torch.block_diag(dense(EDGES).t(), dense(EDGES)))
    assert batch[1].adj == adj.t()
    torch.save(adj, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == adj


def test_dimenets_triplets():
    edgefuse.patch()
    *_, first_edges, second_edges = triplets(EDGES, N)
    pairs = list(enumerate(EDGES.t().tolist()))
    expected = {(a, b) for a, (k, j) in pairs for b, (middle, i) in pairs if j == middle and k != i}
    assert sorted(zip(first_edges.tolist(), second_edges.tolist(), strict=True)) == sorted(expected)


@pytest.mark.parametrize("edge_index", [EDGES, MULTI], ids=["simple", "duplicates"])
def test_a_program_that_uses_torchs_csr_tensor_keeps_its_results(edge_index):
    layers = [nn.GCNConv(5, 3), nn.SAGEConv(5, 3), nn.GATConv(5, 3)]

    def program():
        data = ToSparseTensor()(graph(edge_index)).to("cpu").clone()
        adj_t = data.adj_t
        facts = (repr(adj_t), repr(data), hasattr(adj_t, "coo"), type(pickle.loads(pickle.dumps(adj_t))))
        products = [adj_t @ data.x, adj_t.sum(), (adj_t * 2).to_dense(), adj_t.t().double().to_dense()]
        return facts, [
            *products,
            Batch.from_data_list([data, data]).adj_t,
            *(each(data.x, adj_t) for each in layers),
        ]

    facts, results = program()
    edgefuse.patch()
    assert program()[0] == facts
    torch.testing.assert_close(program()[1], results)
    assert sum(entry.accelerated for entry in edgefuse.report().layers) >= 2


@pytest.mark.parametrize("edge_index", [EDGES, MULTI], ids=["simple", "duplicates"])
def test_a_program_that_expects_a_sparse_tensor_gets_its_methods(edge_index):
    edgefuse.patch()
    data = ToSparseTensor()(graph(edge_index)).to("cpu")
    assert data.adj_t.sum(dim=1).tolist() == dense(edge_index).sum(1).tolist()
    assert copy.deepcopy(data.adj_t).storage.value() is None
    assert data.adj_t.t().coo()[0].tolist() == sorted(edge_index[0].tolist())
    adj_t = data.adj_t.to_symmetric().set_diag()
    scale = adj_t.sum(dim=1).pow(-0.5)
    linked = (dense(edge_index) + dense(edge_index).t() + torch.eye(N) > 0).float()
    expected = linked / linked.sum(1).outer(linked.sum(1)).sqrt()
    torch.testing.assert_close((scale.view(-1, 1) * adj_t * scale.view(1, -1)).to_dense(), expected)


def test_edge_features_are_averaged_and_then_dropped_in_place():
    edgefuse.patch()
    features = torch.rand(EDGES.shape[1], 3)
    data = ToSparseTensor(attr="edge_attr")(graph(edge_attr=features))
    held = data.adj_t
    torch.testing.assert_close(held.mean(dim=1)[0], features[EDGES[1] == 0].mean(0))
    data.adj_t.set_value_(None)
    assert isinstance(data.adj_t, SparseTensor)
    assert not held.has_value()
    assert torch.equal(held.to_dense(), dense(EDGES))


def assign(storage, value):
    storage._value = value


@pytest.mark.parametrize("change", [assign, lambda storage, value: storage.set_value_(value, "coo")])
def test_values_given_to_the_storage_reach_products_and_layers(change):
    edgefuse.patch()
    data, layer = ToSparseTensor()(graph()), nn.SimpleConv()
    held, weight = data.adj_t, torch.full((EDGES.shape[1],), 2.0, requires_grad=True)
    layer(data.x, held)
    change(held.storage, weight)
    for out in (held @ data.x, layer(data.x, held), layer(data.x, data.adj_t)):
        torch.testing.assert_close(out, 2 * dense(EDGES) @ data.x)
    (gradient,) = torch.autograd.grad(out.sum(), weight)
    torch.testing.assert_close(gradient, data.x.sum(1)[held.storage.col()])
    assert torch.equal(copy.deepcopy(ToSparseTensor()(graph()).adj_t.storage).col(), held.storage.col())


def test_every_change_in_place_reaches_the_data_and_no_clone():
    edgefuse.patch()
    data = ToSparseTensor()(graph())
    held, clone = data.adj_t, data.adj_t.clone()
    held.fill_value_(2.0)
    held.fill_value_(3.0)
    assert torch.equal(data.adj_t.to_dense(), 3 * dense(EDGES))
    assert torch.equal(clone.sum(dim=1), dense(EDGES).sum(1))


SCALE, ORDER = torch.arange(1.0, N + 1).view(-1, 1), torch.arange(N).flip(0)
REFUSED_BY_TORCH = {
    "mul": (lambda a: a.mul(SCALE), lambda d: d * SCALE),
    "in place": (lambda a: a.__imul__(SCALE), lambda d: d * SCALE),
    "plus transpose": (lambda a: a + a.t(), lambda d: (d + d.t()).sign()),
    "plus identity": (lambda a: SparseTensor.eye(N) + a, lambda d: d + torch.eye(N)),
    "left factor": (lambda a: a @ a.fill_value(2.0), lambda d: 2 * d @ d),
    "right factor": (lambda a: a.fill_value(2.0) @ a, lambda d: 2 * d @ d),
    "coalesce": (lambda a: a.coalesce(), lambda d: d),
    "permute": (lambda a: a.permute(ORDER), lambda d: d[ORDER][:, ORDER]),
    "masked_select": (lambda a: a.masked_select(0, ORDER < 5), lambda d: d[ORDER < 5]),
}


@pytest.mark.parametrize("name", REFUSED_BY_TORCH)
def test_calls_that_torchs_tensor_refuses_are_a_sparse_tensors(name):
    edgefuse.patch()
    function, on_dense = REFUSED_BY_TORCH[name]
    result = function(ToSparseTensor()(graph()).adj_t)
    assert isinstance(result, SparseTensor)
    assert torch.equal(result.to_dense(), on_dense(dense(EDGES)))


@pytest.mark.parametrize("count", [lambda a: a.sum(dim=1), lambda a: a.storage.rowcount().float()])
def test_once_duplicates_are_counted_products_and_layers_count_them_too(count):
    edgefuse.patch()
    data = ToSparseTensor()(graph(MULTI))
    held = data.adj_t
    assert torch.equal(count(held), dense(MULTI).sum(1))
    for out in (held @ data.x, data.adj_t @ data.x, nn.SimpleConv()(data.x, held)):
        torch.testing.assert_close(out, dense(MULTI) @ data.x)


def test_a_program_that_imports_torch_sparse_gets_the_thing_itself():
    edgefuse.patch()
    import torch_sparse

    assert (
        ToSparseTensor()(graph(MULTI)).adj_t
        == torch_sparse.SparseTensor.from_edge_index(MULTI, None, (N, N)).t()
    )
    assert ToSparseTensor(layout=torch.sparse_csr)(graph()).adj_t.layout == torch.sparse_csr


@pytest.mark.parametrize(
    "make",
    [
        lambda data: loader.GraphSAINTNodeSampler(data, 9, num_steps=3, sample_coverage=2, log=False),
        lambda data: loader.GraphSAINTEdgeSampler(data, 5, num_steps=3),
        lambda data: loader.GraphSAINTRandomWalkSampler(data, 4, 2, num_steps=3, num_workers=1),
        lambda data: loader.ShaDowKHopSampler(data, 2, 2, torch.tensor([0, 3])),
    ],
    ids=["nodes", "edges", "walks", "shadow"],
)
def test_subgraph_loaders_give_induced_subgraphs(make):
    edgefuse.patch()
    batches = list(make(graph(MULTI, n_id=torch.arange(N), e_id=torch.arange(90))))
    assert sum(batch.num_edges for batch in batches)
    for batch in batches:
        assert torch.equal(batch.n_id[batch.edge_index], MULTI[:, batch.e_id])
        assert sorted(batch.e_id.tolist()) == torch.isin(MULTI, batch.n_id).all(0).nonzero().view(-1).tolist()


def test_the_edge_sampler_draws_as_stocks_does():
    stock = loader.GraphSAINTEdgeSampler._sample_nodes
    edgefuse.patch()
    sampler = loader.GraphSAINTEdgeSampler(graph(MULTI), 1)
    ours, theirs = (
        ends.view(-1).bincount(minlength=N)
        for ends in (sampler._sample_nodes(20_000), stock(sampler, 20_000))
    )
    assert ((ours - theirs).abs() <= 4 * (ours + theirs).sqrt()).all()


def test_neighbour_loaders_on_adj_t():
    edgefuse.patch()
    data, seeds = ToSparseTensor()(graph()), torch.tensor([0, 1])
    _, nodes, (sampled, _, _) = loader.NeighborSampler(data.adj_t, [-1]).sample(seeds)
    torch.testing.assert_close(sampled.set_value(None) @ data.x[nodes], dense(EDGES)[:2] @ data.x)
    batch = next(iter(loader.NeighborLoader(data, [-1], input_nodes=seeds, batch_size=2)))
    torch.testing.assert_close((batch.adj_t @ batch.x)[:2], dense(EDGES)[:2] @ data.x)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_edge_indexs_product_by_torch_sparse(reduce):
    module, x = sys.modules[EdgeIndex.__module__], graph().x
    edges = EdgeIndex(EDGES, sparse_size=(N, N), sort_order="row")
    with edgefuse.patch():
        found = module._torch_sparse_spmm(edges, x, reduce=reduce)
        assert not torch_geometric.typing.WITH_TORCH_SPARSE
    torch.testing.assert_close(found, edges.matmul(x, reduce=reduce))
