"""What has no recorded answer: distributions, bad input, memory, and samplers that outlive the patch."""

import contextlib
import copy
import itertools
import pickle
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch_geometric.typing as flags
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader, node_loader
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

import edgefuse
from edgefuse.backends.cpu import recycling
from edgefuse.graph import layouts, small_layouts
from edgefuse.pyg.loaders.index import index_of
from tests.pyg.loaders.cases import CITES, WRITES, graph, typed_graph
from tests.support import assert_like_stock, edges, only_entry


@pytest.fixture(autouse=True)
def _patched():
    edgefuse.patch()


def first_batch(data, fan_outs, seeds, **options):
    count = len(seeds[1] if isinstance(seeds, tuple) else seeds)
    return next(iter(NeighborLoader(data, fan_outs, seeds, batch_size=count, **options)))


def assert_true_edges(batch, data):
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert torch.equal(batch.x, data.x[batch.n_id]) and batch.e_id.dtype == torch.int64


def star(weights):
    count = len(weights)
    edge_index = torch.stack([torch.arange(1, count + 1), torch.zeros(count, dtype=torch.long)])
    return Data(edge_index=edge_index, weight=torch.tensor(weights), num_nodes=count + 1)


@pytest.mark.parametrize("replace", [False, True])
def test_weighted_draws_have_the_exact_distribution(replace):
    weights, trials = [1.0, 0.0, 2.0, 5.0, 0.5], 40_000
    seeds = torch.zeros(trials, dtype=torch.long)
    batch = first_batch(star(weights), [2], seeds, weight_attr="weight", replace=replace, disjoint=True)
    seen, total = Counter(map(tuple, batch.e_id.view(-1, 2).tolist())), sum(weights)
    for first, second in itertools.product(range(5), repeat=2):
        after = (
            weights[second] / total
            if replace
            else (first != second) * weights[second] / (total - weights[first])
        )
        expected = trials * weights[first] / total * after
        assert abs(seen[first, second] - expected) <= 4.5 * expected**0.5


def test_edges_of_weight_zero_come_last_and_threads_change_nothing():
    assert first_batch(star([0.0, 0.0, 3.0, 0.0]), [2], [0], weight_attr="weight").e_id[0] == 2
    data, runs = graph(), []
    data.weight = torch.rand(data.num_edges)
    for threads in (1, 3):
        torch.set_num_threads(threads), torch.manual_seed(0)
        runs.append(first_batch(data, [15, 10], torch.arange(500), weight_attr="weight"))
    assert_true_edges(runs[0], data)
    assert torch.equal(runs[0].e_id, runs[1].e_id) and len(runs[0].e_id.unique()) == runs[0].num_edges


def test_new_weights_count_even_at_the_address_of_the_old():
    loader = NeighborLoader(star([1.0] * 8), [1], weight_attr="weight", is_sorted=True)
    for edge in range(8):
        loader.node_sampler.edge_weight = None
        loader.node_sampler.edge_weight = torch.from_numpy(np.arange(8) == edge)
        assert loader([0]).e_id.tolist() == [edge]


def test_an_induced_subgraph_has_every_edge_between_its_nodes():
    data = graph()
    batch = first_batch(data, [3, 2], torch.arange(20), subgraph_type="induced")
    assert_true_edges(batch, data)
    assert (
        sorted(batch.e_id.tolist())
        == torch.isin(data.edge_index, batch.n_id).all(0).nonzero().view(-1).tolist()
    )
    typed = typed_graph()
    batch = first_batch(typed, [3, 2], ("paper", torch.arange(20)), subgraph_type="induced")
    for kind in (CITES, WRITES):
        sources, targets = typed[kind].edge_index
        inside = torch.isin(sources, batch[kind[0]].n_id) & torch.isin(targets, batch[kind[2]].n_id)
        assert sorted(batch[kind].e_id.tolist()) == inside.nonzero().view(-1).tolist()


def test_seeds_of_a_type_that_no_edge_points_to():
    """Pyg-lib makes room for such nodes only up to the highest seed, and misnumbers the rest."""
    data = typed_graph().edge_type_subgraph([WRITES])
    batch = LinkNeighborLoader(data, [-1], (WRITES, torch.tensor([[0, 1], [5, 6]])))([0, 1])
    sources, targets = batch[WRITES].edge_index
    found = torch.stack([batch["author"].n_id[sources], batch["paper"].n_id[targets]])
    assert torch.equal(found, data[WRITES].edge_index[:, batch[WRITES].e_id]) and found[0].max() > 1


def test_repeated_seeds_keep_their_places_and_their_edges():
    data = graph()
    batch = first_batch(data, [4, 4], torch.tensor([5, 7, 5, 5, 9]))
    assert batch.n_id[:5].tolist() == [5, 7, 5, 5, 9]
    assert batch.edge_index[1, :20].tolist() == [seed for seed in range(5) for _ in range(4)]
    assert_true_edges(batch, data)


@pytest.mark.parametrize("odd", [torch.Tensor.float, lambda seeds: seeds[:, None]])
def test_seeds_as_floats_or_as_a_column(odd):
    data, seeds = graph(), torch.tensor([5, 2999, 7])
    for options in ({}, {"time_attr": "time"}):
        batch, expected = (first_batch(data, [-1], each, **options) for each in (odd(seeds), seeds))
        torch.testing.assert_close((batch.n_id, batch.e_id), (expected.n_id, expected.e_id))
    links = LinkNeighborLoader(data, [2], data.edge_index[:, :3].float())([0, 1, 2])
    assert torch.equal(links.n_id[links.edge_label_index], data.edge_index[:, :3])


def test_a_seed_that_is_older_than_all_its_edges_gets_none_with_replacement():
    data = Data(edge_index=edges("1>0 2>0 0>1"), edge_time=torch.tensor([5, 6, 1]), num_nodes=3)
    options = {"time_attr": "edge_time", "input_time": torch.tensor([4, 4]), "replace": True}
    assert first_batch(data, [2], torch.tensor([0, 1]), **options).e_id.tolist() == [2, 2]


@pytest.mark.parametrize("wrap", [np.asanyarray, torch.from_numpy])
def test_features_in_a_memory_mapped_file(wrap, tmp_path):
    data = graph()
    np.save(tmp_path / "x.npy", data.x.numpy())
    mapped = Data(x=wrap(np.load(tmp_path / "x.npy", mmap_mode="c")), edge_index=data.edge_index)
    assert_true_edges(first_batch(mapped, [15, 10], torch.arange(500)), data)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(3000, 37),
        torch.randn(3000, 3, 70).bfloat16(),
        torch.randn(3000, 301).half(),
        torch.randn(64, 3000).t(),
        torch.randn(3000, 64, requires_grad=True),
    ],
)
def test_features_of_any_type_and_layout(x):
    data = Data(x=x, edge_index=graph().edge_index)
    batch = first_batch(data, [15, 10], torch.arange(500))
    assert_true_edges(batch, data)
    assert batch.x.requires_grad == x.requires_grad


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_more_edges_than_their_type_can_count(dtype):
    data = graph(nodes=200)
    batch = first_batch(Data(x=data.x, edge_index=data.edge_index.to(dtype)), [3, 3], torch.arange(9))
    assert torch.equal(batch.n_id[batch.edge_index].long(), data.edge_index[:, batch.e_id])


def test_weights_in_a_numpy_array():
    data = star([0.0, 0.0, 3.0, 0.0])
    data.weight = data.weight.numpy()
    assert first_batch(data, [1], [0], weight_attr="weight").e_id.tolist() == [2]


def test_a_batchs_memory_is_used_again_only_when_nothing_can_reach_it():
    data = Data(x=torch.randn(3000, 500), edge_index=graph().edge_index)
    loader, kept, addresses = NeighborLoader(data, [15, 10], torch.arange(2000), batch_size=200), [], []
    for number, batch in enumerate(loader):
        addresses.append(batch.x.data_ptr())
        if number < 3:
            hold = (lambda x: x[5:], torch.Tensor.numpy, torch.Tensor.detach)[number]
            kept.append((hold(batch.x), hold(data.x[batch.n_id])))
    assert len(set(addresses)) == 5
    for held, expected in kept:
        torch.testing.assert_close(held, expected, rtol=0, atol=0)
    assert batch.x.untyped_storage().nbytes() == batch.x.nbytes
    del kept, held, batch
    assert recycling._pool() is None


def with_edge(source, target, count):
    data = graph(edges=count)
    data.edge_index[:, 7] = torch.tensor([source, target])
    return data


def typed_with_bad_edge():
    data = typed_graph()
    data[WRITES].edge_index[0, 7] = 400
    return data


def unsorted_times():
    return Data(edge_index=edges("0>0 1>2 0>2 3>2"), edge_time=torch.tensor([9, 1, 5, 2]), num_nodes=4)


@pytest.mark.parametrize(
    ("make", "seeds", "options", "message"),
    [
        (graph, [3000], {}, "seed node 3000 is out of range: the graph has 3000 nodes"),
        (graph, [2, -1], {"disjoint": True}, "seed node -1 is out of range"),
        (graph, torch.tensor([1.5]), {}, "must hold integers, but starts with 1.5"),
        (graph, torch.ones(3, 2).long(), {}, "must have one dimension"),
        (graph, [10**12], {"time_attr": "time"}, "seed node 1000000000000 is out of range"),
        (typed_graph, ("author", torch.tensor([400])), {}, "400 nodes of type 'author'"),
        *((lambda n=n: with_edge(3000, 1, n), [1], {}, "edge 7 has source node 3000") for n in (100, 60_000)),
        *((lambda n=n: with_edge(1, -2, n), [1], {}, "edge 7 has target node -2") for n in (100, 60_000)),
        (
            typed_with_bad_edge,
            ("paper", torch.arange(2)),
            {},
            "'writes', 'paper'., edge 7 has source node 400",
        ),
        (lambda: Data(edge_index=torch.ones(5, 2).long(), num_nodes=2), [1], {}, "shape .2, edges."),
        (graph, [1], {"is_sorted": True}, "is_sorted is True, but edge"),
        (
            unsorted_times,
            [2],
            {"is_sorted": True, "time_attr": "edge_time"},
            "into node 2 are not sorted by time",
        ),
        (graph, [1], {"time_attr": "edge_time"}, "pass input_time"),
        (graph, [1], {"time_attr": "x"}, "must hold integers"),
        (graph, [1], {"time_attr": "time", "temporal_strategy": "first"}, "'uniform' or 'last'"),
        (graph, [1], {"subgraph_type": "induced", "disjoint": True}, "'disjoint' sampling not supported"),
        (graph, [1], {"weight_attr": "edge_attr"}, "must be a vector of 60000 values"),
        (lambda: star([1.0, -1.0]), [0], {"weight_attr": "weight"}, "one is -1.0"),
        (lambda: star([0.0, 0.0]), [0], {"weight_attr": "weight", "replace": True}, "have weight zero"),
    ],
)
def test_bad_input_is_named(make, seeds, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first_batch(make(), [3], seeds, **options)


def test_the_index_takes_eight_bytes_an_edge_and_gives_pyg_its_tensors_when_asked():
    data = graph()
    sampler = NeighborSampler(data, [3])
    (in_edges,) = index_of(sampler).edges.values()
    tensors = [
        each for owner in (sampler, in_edges) for each in vars(owner).values() if torch.is_tensor(each)
    ]
    assert sum(each.nbytes for each in tensors) == 8 * data.num_edges + 4 * (data.num_nodes + 1)
    order = data.edge_index[1].argsort(stable=True)
    torch.testing.assert_close((sampler.row, sampler.perm), (data.edge_index[0, order], order))
    sampler.row.fill_(17)
    assert sampler.sample_from_nodes(NodeSamplerInput(None, torch.tensor([0]))).node.tolist() == [0, 17]


def test_a_batch_allocates_by_its_own_size():
    peaks = []
    for nodes in (3000, 3_000_000):
        loader = NeighborLoader(Data(edge_index=graph().edge_index, num_nodes=nodes), [5, 5])
        loader(range(10))
        tracemalloc.start()
        loader(range(10))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_loaders_made_before_the_patch_copied_or_kept_after_it():
    def edge_ids(loader):
        torch.manual_seed(0)
        return loader(range(50)).e_id

    data = graph()
    patched = NeighborLoader(data, [5, 5])
    copies = [copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))]
    expected = edge_ids(patched)
    edgefuse.unpatch()
    with pytest.warns(match="pyg-lib") if sys.platform == "linux" else contextlib.nullcontext():
        earlier = NeighborLoader(data, [5, 5])
    for loader in (patched, *copies):
        for name in ("row", "colptr", "perm"):
            torch.testing.assert_close(vars(loader.node_sampler)[name], vars(earlier.node_sampler)[name])
    edgefuse.patch()
    assert all(torch.equal(edge_ids(loader), expected) for loader in (earlier, patched, *copies))


@pytest.mark.filterwarnings("ignore:.*without a 'pyg-lib'")
def test_copying_a_loader_after_unpatching_patches_nothing():
    edgefuse.unpatch()
    stock, earlier = NeighborSampler._sample, NeighborLoader(graph(), [5])
    with edgefuse.patch():
        loaders = [earlier, NeighborLoader(graph(), [5]), NeighborLoader(graph(), [5])]
        assert len(loaders[2].node_sampler.row) == 60_000
        for loader in loaders:
            loader([0])
    for loader in loaders:
        assert vars(copy.deepcopy(loader).node_sampler).keys() == vars(NeighborSampler(graph(), [5])).keys()
    assert NeighborSampler._sample is stock


def test_another_samplers_permutation_off_the_cpu_is_left_to_pyg():
    data, ids = Data(edge_index=edges("1>0 0>1"), num_nodes=2), torch.arange(2)
    perm = torch.empty(2, dtype=torch.int32, device="meta")
    assert node_loader.filter_data(data, ids, ids, ids, ids, perm).edge_index.tolist() == [[0, 1], [0, 1]]


def test_threads_share_a_loader():
    data = graph()
    loader = NeighborLoader(data, [15, 10])
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(lambda start: loader(range(start, start + 100)), range(0, 3000, 100)):
            assert_true_edges(batch, data)
            assert len(batch.n_id.unique()) == batch.num_nodes


def test_a_layer_sorts_no_batch_in_forward(monkeypatch):
    batch = first_batch(graph(), [15, 10], torch.arange(500))
    edgefuse.unpatch()
    monkeypatch.delattr(layouts, "sorted_rows")
    monkeypatch.setattr(small_layouts, "is_small", lambda *_: False)
    assert_like_stock(SAGEConv(100, 8), (batch.x / 100, batch.edge_index), rtol=1e-4, atol=1e-2)


def test_an_installed_torch_sparse_keeps_its_own_batches(monkeypatch):
    monkeypatch.setattr(flags, "WITH_TORCH_SPARSE", True)
    ids = torch.zeros(1, dtype=torch.long)
    monkeypatch.setattr(torch.ops.torch_sparse, "neighbor_sample", lambda *_: (ids,) * 4, raising=False)
    assert first_batch(graph(), [5], [3]).n_id.tolist() == [0]
    assert list(only_entry().fallbacks) == ["torch-sparse is installed, and draws other batches"]
    assert first_batch(graph(), [5], [3], disjoint=True).num_edges == 5
