import collections
import itertools
import tracemalloc

import pytest
import torch
from scipy.stats import chisquare
from torch_geometric.data import HeteroData
from torch_geometric.loader import HGTLoader
from torch_geometric.sampler import HGTSampler, NodeSamplerInput, hgt_sampler

import edgefuse
from edgefuse.core.errors import GraphError
from tests.support import edges, only_entry

pytestmark = pytest.mark.cpu_tensors
WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")


@pytest.fixture(autouse=True)
def _patched(monkeypatch):
    monkeypatch.setattr(hgt_sampler, "WITH_TORCH_SPARSE", False)
    with edgefuse.patch():
        yield


def graph(papers, authors, cites, writes):
    data = HeteroData()
    data["paper"].num_nodes, data["author"].num_nodes, data["venue"].num_nodes = papers, authors, 2
    data[CITES].edge_index, data[WRITES].edge_index = cites, writes
    return data


def random_graph(papers=300):
    cites = torch.randint(papers, (2, 10 * papers))
    cites[1, :200] = 7
    return graph(papers, 100, cites, torch.randint(100, (2, 500)))


def draw(sampler, *seeds):
    return sampler.sample_from_nodes(NodeSamplerInput(None, torch.tensor(seeds), input_type="paper"))


def test_a_batch_holds_its_seeds_and_the_edges_between_its_nodes():
    data, counts = random_graph(), {"paper": [20, 60], "author": [3, 0], "venue": [5, 5]}
    (batch,) = HGTLoader(data, counts, ("paper", torch.tensor([7, 3, 9, 4])), batch_size=4)
    papers, authors = batch["paper"].n_id, batch["author"].n_id
    assert papers[:4].tolist() == [7, 3, 9, 4]
    assert (len(papers.unique()), len(papers), len(authors), len(batch["venue"].n_id)) == (84, 84, 3, 0)
    for kind, sources in ((CITES, papers), (WRITES, authors)):
        whole, (rows, columns), ids = data[kind].edge_index, batch[kind].edge_index, batch[kind].e_id
        assert torch.equal(torch.stack([sources[rows], papers[columns]]), whole[:, ids])
        induced = (torch.isin(whole[0], sources) & torch.isin(whole[1], papers) & (whole[1] != 7)).nonzero()
        assert ids[papers[columns] != 7].sort().values.tolist() == induced.flatten().tolist()
    assert 0 < (batch[CITES].edge_index[1] == 0).sum() <= 50
    assert only_entry().accelerated


def test_nodes_are_drawn_by_the_squares_of_their_budgets():
    data = graph(5, 1, edges("2>0 3>0 3>1 4>1 1>1 3>1"), edges())
    weights = {2: (1 / 2) ** 2, 3: (1 / 2 + 2 / 4) ** 2, 4: (1 / 4) ** 2}
    total, sampler = sum(weights.values()), HGTSampler(data, [2])
    seen = collections.Counter(tuple(draw(sampler, 0, 1).node["paper"][2:].tolist()) for _ in range(1000))
    pairs = list(itertools.permutations(weights, 2))
    expected = [
        1000 * weights[first] / total * weights[second] / (total - weights[first]) for first, second in pairs
    ]
    assert chisquare([seen[pair] for pair in pairs], expected).pvalue > 0.001


def test_a_budget_lasts_into_later_hops():
    sampler = HGTSampler(graph(4, 1, edges("1>0 2>0 3>2"), edges()), [0, 9, 9])
    assert draw(sampler, 0).node["paper"].tolist() == [0, 1, 2, 3]


def test_a_hub_shows_fifty_neighbours_and_each_as_often():
    star = torch.stack([torch.arange(1, 101), torch.zeros(100, dtype=torch.long)])
    sampler = HGTSampler(graph(101, 1, star, edges()), [100])
    drawn = torch.stack([draw(sampler, 0).node["paper"][1:] for _ in range(200)])
    assert drawn.shape == (200, 50)
    assert (
        chisquare(drawn.flatten().bincount(minlength=101)[1:]).pvalue > 0.5
    )  # draws without replacement vary less


def node_lists(seed, **options):
    torch.manual_seed(0)
    loader = HGTLoader(random_graph(), [8, 8], ("paper", torch.tensor([7] * 4)), batch_size=1, **options)
    torch.manual_seed(seed)
    return [tuple(batch["paper"].n_id.tolist()) for batch in loader]


def test_a_seed_decides_the_batches():
    assert node_lists(1) == node_lists(1) != node_lists(2)


@pytest.mark.slow
def test_forked_and_spawned_workers_draw_alike_and_apart():
    forked, spawned = (
        node_lists(1, num_workers=count, multiprocessing_context=how)
        for count, how in ((2, "fork"), (1, "spawn"))
    )
    assert forked[::2] == spawned[:2]
    assert len(set(forked)) == 4


def test_memory_follows_the_batch_and_not_the_graph():
    sampler = HGTSampler(graph(2_000_000, 1, torch.randint(2_000_000, (2, 1000)), edges()), [8, 8])
    draw(sampler, 0)
    tracemalloc.start()
    draw(sampler, 5, 1_999_999)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_a_subclass_samples_and_a_loader_outlives_the_patch():
    class Own(HGTSampler):
        pass

    data = graph(2, 1, edges("1>0"), edges())
    assert draw(Own(data, [1]), 0).node["paper"].tolist() == [0, 1]
    loader = HGTLoader(data, [1], "paper")
    edgefuse.unpatch()
    assert [batch["paper"].n_id.tolist() for batch in loader] == [[0, 1], [1]]
    with pytest.raises(ImportError, match="torch-sparse"):
        HGTLoader(data, [1], "paper")


def test_bad_input_is_named():
    data = graph(3, 1, edges("0>2 1>0"), edges())
    for seed in (-1, 3):
        with pytest.raises(
            GraphError, match=f"input_nodes holds node {seed}, but there are 3 nodes of type 'paper'"
        ):
            next(iter(HGTLoader(data, [1], ("paper", torch.tensor([seed])))))
    with pytest.raises(GraphError, match="not sorted by target"):
        HGTLoader(data, [1], "paper", is_sorted=True)
    with pytest.raises(ValueError, match="has None for 'author'"):
        HGTLoader(data, {"paper": [1]}, "paper")
    with pytest.raises(ValueError, match="must not be negative"):
        HGTLoader(data, [-1], "paper")
    with pytest.raises(GraphError, match="holds node 1, but there are 1 nodes of type 'author'"):
        HGTLoader(graph(3, 1, edges(), edges("1>0")), [1], "paper")


def test_seeds_may_be_the_column_that_nonzero_gives():
    seeds = (torch.arange(300) % 100 == 7).nonzero()
    batch = HGTLoader(random_graph(), [4], ("paper", seeds))([0, 1, 2])
    assert batch["paper"].n_id[:3].tolist() == [7, 107, 207]
