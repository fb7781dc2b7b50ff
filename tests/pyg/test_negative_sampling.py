"""The oracle is stock PyG from the same seed. The generator must end in the same state too."""

import functools
import random
import sys
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import EdgeIndex, utils
from torch_geometric.nn import GAE
from torch_geometric.utils import negative_sampling

import edgefuse
from edgefuse.graph.sampling import negatives
from edgefuse.pyg import negative_sampling as ours
from tests.support import only_entry, random_edges

pytestmark = pytest.mark.cpu_tensors

HOME = sys.modules[negative_sampling.__module__]
EDGES = random_edges(300, 300, 2000)


def outcome(call, words_used):
    random.seed(words_used)
    torch.manual_seed(0)
    random.gauss()  # which keeps a second number in the state
    for _ in range(words_used):
        random.getrandbits(32)
    try:
        result = call()
    except Exception as error:
        return repr(error), random.getstate()
    tensors = result if isinstance(result, tuple) else [result]
    described = [(type(each), each.dtype, each.shape, each.stride(), each.tolist()) for each in tensors]
    return described, random.getstate(), torch.rand(1)


def like_stock(call, words_used=0):
    """Returns the entry in the report."""
    expected = outcome(call, words_used)
    edgefuse.report(reset=True)
    with edgefuse.patch():
        assert outcome(call, words_used) == expected
    return only_entry()


@settings(max_examples=80)
@given(
    nodes=strategies.integers(8, 60),
    density=strategies.floats(0.01, 0.4),
    wanted=strategies.none() | strategies.integers(2, 1500),
    kind=strategies.sampled_from(["directed", "undirected", "bipartite"]),
    method=strategies.sampled_from(["sparse", "dense"]),
    words_used=strategies.integers(0, 1300),
)
def test_small_graphs_where_pairs_run_short(nodes, density, wanted, kind, method, words_used):
    size = (nodes, nodes + 3) if kind == "bipartite" else nodes
    edges = random_edges(nodes, nodes, 2 + int(density * nodes * nodes), words_used)
    entry = like_stock(lambda: negative_sampling(edges, size, wanted, method, kind != "directed"), words_used)
    assert entry.accelerated


@pytest.mark.parametrize("min_native_draws", [0, 1000])
def test_further_tries_skip_the_pairs_of_earlier_ones(min_native_draws, monkeypatch):
    monkeypatch.setattr(ours, "_MIN_NATIVE_DRAWS", min_native_draws)
    edges = torch.ones(12, 12).nonzero().t()[:, :100]
    monkeypatch.setattr(negatives, "_sample", sample := mock.Mock(wraps=negatives._sample))
    tries = set()
    for seed in range(12):
        sample.reset_mock()
        assert like_stock(lambda: negative_sampling(edges, 12, 9), seed).accelerated
        tries.add(sample.call_count)
    assert tries >= {1, 2}


@pytest.mark.parametrize("words_used", [0, 619, 620])  # a draw of two words may span two states
@pytest.mark.parametrize(
    ("nodes", "undirected"),
    [(2000, False), (65_537, False), (100_000, True), ((1 << 16, 1 << 16), False), ((1 << 31) - 1, False)],
)
def test_large_graphs(nodes, undirected, words_used):
    edges = random_edges(2000, 2000, 20_000)
    assert like_stock(
        lambda: negative_sampling(edges, nodes, force_undirected=undirected), words_used
    ).accelerated


@pytest.mark.parametrize("kind", ["directed", "undirected", "bipartite"])
def test_the_first_and_last_pair_of_each_source_on_a_huge_graph(kind):
    """Where a float's quotient or root is one off. The oracle counts in Python's integers."""
    nodes = negatives.MAX_NODES - 1
    pairs = {}
    for source in (1, 2, 3, 12_345, nodes // 3, nodes // 2, nodes - 70_000_001, nodes - 3):
        length = {"directed": nodes - 1, "undirected": nodes - 1 - source, "bipartite": nodes}[kind]
        start = source * nodes - source * (source + 1) // 2 if kind == "undirected" else source * length
        pairs[start] = [source, source + 1 if kind == "undirected" else 0]
        pairs[start + length - 1] = [source, nodes - 1]
    twister = mock.Mock(fill=lambda out, _: out.__setitem__(slice(None), list(pairs)))
    request = negatives.Request(torch.tensor([[0], [1]]), negatives.Pairs(kind, nodes, nodes), 16, 16)
    out = negatives.draw(request, twister)
    assert out[:, :16].t().tolist() == list(pairs.values())


@pytest.mark.parametrize(
    "edges",
    [
        EDGES,
        EDGES.t().contiguous().t(),
        EDGES[:, 5:1500],
        EDGES[:, ::2],
        EDGES[:, 7:8],
        EdgeIndex(EDGES, sparse_size=(400, 400)),
    ],
    ids=["plain", "transposed", "slice", "strided", "one edge", "EdgeIndex"],
)
def test_kinds_of_edge_index_without_num_nodes(edges):
    assert like_stock(lambda: negative_sampling(edge_index=edges)).accelerated


def test_a_share_of_the_edges_where_pyg_takes_one():
    entry = like_stock(lambda: negative_sampling(EDGES, 300, 0.5))
    assert entry.accelerated == ("ratio" in negative_sampling.__doc__)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((EDGES.int(), 300), "int64"),
        ((EDGES.tolist(), 300), "int64"),
        ((EDGES[:, :0], 300, 5), "empty"),
        ((EDGES[0], 300), "two rows"),
        ((EDGES, 200), "out of range"),
        ((EDGES, 200, None, "dense"), "out of range"),
        ((EDGES - 1, 300), "out of range"),
        ((EDGES - 1,), "out of range"),
        ((EDGES, (300, 100)), "out of range"),
        ((EDGES, torch.tensor(300)), "num_nodes"),
        ((EDGES, 300, 0), "no pair"),
        ((EDGES, 300, -4), "no pair"),
        ((EDGES, 300, 5, "other"), "option"),
        ((EDGES % 3, 3), "as many edges"),
        ((), "int64"),
    ],
)
def test_odd_input_gets_stocks_result_or_error(arguments, reason):
    (found,) = like_stock(lambda: negative_sampling(*arguments)).fallbacks
    assert reason in found


def test_a_model_that_imported_it_and_unpatch():
    stock = negative_sampling
    z = torch.randn(300, 4)
    assert like_stock(lambda: GAE(torch.nn.Identity()).recon_loss(z, EDGES[:, :50])).accelerated
    assert negative_sampling is stock is utils.negative_sampling is HOME.negative_sampling


def test_each_graph_of_a_batch():
    edges = torch.cat([random_edges(20, 20, 50, graph) + 20 * graph for graph in range(4)], 1)
    entry = like_stock(lambda: utils.batched_negative_sampling(edges, torch.arange(80) // 20))
    assert (entry.calls, entry.fallbacks) == (4, {})


@pytest.mark.parametrize("with_loops", [True, False])
@pytest.mark.parametrize("edges", [EDGES, random_edges(400, 400, 20_000)])
def test_structured(edges, with_loops):
    assert like_stock(lambda: utils.structured_negative_sampling(edges, 400, with_loops)).accelerated


@pytest.mark.parametrize("owner", [random, HOME], ids=["Python's", "PyG's"])
def test_a_replaced_sample_is_called(owner, monkeypatch):
    make = list if owner is random else torch.tensor
    monkeypatch.setattr(owner, "sample", lambda _, count, *rest, **more: make(range(count)))
    assert "replaced" in str(like_stock(lambda: negative_sampling(EDGES)).fallbacks)


def test_a_dispatch_mode_sees_stocks_ops():
    class Passive(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    with Passive():
        assert "Passive" in str(like_stock(lambda: negative_sampling(EDGES)).fallbacks)


def test_another_way_to_draw_is_noticed(monkeypatch):
    monkeypatch.setattr(ours, "_mismatch", functools.cache(ours._mismatch.__wrapped__))
    monkeypatch.setattr(random.Random, "_randbelow", lambda self, bound: int(self.random() * bound))
    assert "in another way" in str(like_stock(lambda: negative_sampling(EDGES)).fallbacks)


def test_another_threads_draw_is_not_undone(monkeypatch):
    def draw_in_thread():
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()

    expected = outcome(lambda: draw_in_thread() or negative_sampling(EDGES), 0)
    with edgefuse.patch():
        negative_sampling(EDGES)
        draw = negatives.draw
        monkeypatch.setattr(negatives, "draw", lambda *given: draw_in_thread() or draw(*given))
        assert outcome(lambda: negative_sampling(EDGES), 0) == expected
