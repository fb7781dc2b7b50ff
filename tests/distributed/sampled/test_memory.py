"""Workers on one machine share their data, and machines fetch a partition's features from each other."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.loader import NeighborLoader

from edgefuse.distributed import load_partition, partition
from edgefuse.distributed.data.stored_rows import StoredColumn
from edgefuse.distributed.sampled import shared_memory
from edgefuse.pyg.loaders.index import index_of
from edgefuse.pyg.loaders.neighbours import fallback_reason
from tests.distributed.sampled import problems
from tests.distributed.workers import on_one_worker, on_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, _, *name = line.split()
        if tensor.data_ptr() in range(*(int(end, 16) for end in span.split("-"))):
            return "".join(name)


def sources_of(sampler):
    """PyG's own, where an installed torch-sparse samples."""
    return sampler.row if fallback_reason(sampler) else index_of(sampler).edges[None].sources


def shares(mapped_file):
    data = problems.graph(20_000)
    data.twin = data.x.clone()
    data.columns = data.x[:, 2:4]
    data.mapped = torch.from_file(str(mapped_file), size=40_000).view(20_000, 2)
    problem = problems.links(data)
    later = NeighborLoader(data, [2], torch.arange(10), batch_size=5)
    molecules = problems.graphs(problems.molecules(900))
    with problem.start() as job:
        job.evaluate(lambda batch: None, later)
        job.evaluate(lambda batch: None, molecules.loader)
        losses = [job.step(problem.loss) for _ in job.steps(2)]
        samplers = (problem.loader.link_sampler, later.node_sampler)
        tensors = [data.x, data.edge_index, data.y, data.columns, molecules.loader.dataset.x]
        tensors += [each for sampler in samplers for each in (sampler.perm, sources_of(sampler))]
        files = list(map(file_behind, tensors))
        assert file_behind(data.mapped) == str(mapped_file)
        data.x += int(os.environ.get("RANK", 0))
        job.evaluate(lambda data: None)
    assert torch.equal(data.twin, problems.graph(20_000).x) and torch.equal(data.columns, data.x[:, 2:4])
    assert torch.equal(data.x, data.twin + int(os.environ.get("RANK", 0)))
    return losses, files


@pytest.mark.slow
def test_two_workers_map_one_copy_and_a_write_stays_private(tmp_path):
    torch.set_num_threads(1)
    (tmp_path / "mapped").write_bytes(bytes(160_000))
    one, other = on_workers(2, shares, tmp_path / "mapped")
    assert one == other and ["memfd:edgefuse" in name for name in one[1]] == [True] * 9
    assert one[0] == shares(tmp_path / "mapped")[0]


def as_if_on_its_own_machine():
    def refuse(path, name):
        raise PermissionError(path)

    shared_memory._open = refuse


def from_partition(kind, folder, apart, options):
    """`apart` are the ranks that cannot reach the first one's memory."""
    if int(os.environ["RANK"]) in apart:
        as_if_on_its_own_machine()
    problem = problems.KINDS[kind](load_partition(folder))
    losses, fetched = [], 0
    with problem.start(**options) as job:
        for _ in job.steps(6):
            losses.append(job.step(problem.loss))
            fetched += job.traffic.get("features", 0)
            if "drills" not in options:
                StoredColumn.read = None  # so no later row comes from the folder
        return losses, fetched, job.evaluate(lambda batch: problem.loss(batch).item(), problem.loader)


def in_memory(kind):
    torch.set_num_threads(1)
    problem = problems.KINDS[kind]()
    with problem.start() as job:
        losses = [job.step(problem.loss) for _ in job.steps(6)]
        return losses, job.evaluate(lambda batch: problem.loss(batch).item(), problem.loader)


@pytest.mark.slow
def test_features_come_from_their_owners_and_the_hottest_from_the_cache(tmp_path):
    partition(problems.graph(), tmp_path / "pieces", 6)
    expected = on_one_worker(in_memory, "nodes")
    fetched = []
    for apart, cached_rows in [([1], 0), ([1], 60), ([1], 600), ([], 0)]:
        options = {"cache_bytes": cached_rows * 32}
        one, other = on_workers(2, from_partition, "nodes", tmp_path / "pieces", apart, options)
        assert one == other and one[::2] == expected
        fetched.append(one[1])
    assert 0 < fetched[1] < 0.7 * fetched[0]  # with a fifth of the other's rows
    assert fetched[2:] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "make"), [("typed", problems.typed_graph), ("links", problems.graph)])
def test_the_others_take_over_the_features_of_a_lost_owner(kind, make, tmp_path):
    partition(make(), tmp_path / "pieces", 5)
    options = {"drills": ["kill worker=1 step=2"], "cache_bytes": 0}
    one, _, other = on_workers(3, from_partition, kind, tmp_path / "pieces", [2], options, lost=[1])
    assert one == other and one[1] > 0 and one[::2] == on_one_worker(in_memory, kind)


def test_a_partition_loads_as_the_graph_that_it_was_cut_from(tmp_path):
    data = problems.graph()
    data.edge_attr = torch.randn(data.num_edges, 2)
    partition(data, tmp_path / "pieces", 4)
    loaded = load_partition(tmp_path / "pieces")
    assert loaded.num_features == 8 and "x=[600, 8]" in repr(loaded)
    assert all(
        torch.equal(loaded[name], data[name]) for name in ("edge_index", "edge_attr", "y", "train_mask")
    )
    for index in (torch.tensor([[5, 599], [5, -2]]), data.train_mask, torch.arange(0)):
        assert torch.equal(loaded.x[index], data.x[index])
    batch = next(iter(problems.nodes(loaded).loader))
    assert torch.equal(batch.x, data.x[batch.n_id])
    with pytest.raises(TypeError, match="stay in a partition's folder"):
        loaded.x.mean(0)
    with pytest.raises(ValueError, match="features names 'z'"):
        load_partition(tmp_path / "pieces", ["z"])
    assert torch.equal(load_partition(tmp_path / "pieces", []).x, data.x)


def test_a_checkpoint_resumes_on_the_partition_of_its_graph(tmp_path):
    partition(problems.graph(), tmp_path / "pieces", 4)
    losses = problems.nodes().run(2, checkpoints=tmp_path)
    losses += problems.nodes(load_partition(tmp_path / "pieces")).run(4, checkpoints=tmp_path)
    assert losses == problems.nodes().run(4)


def test_a_partition_of_version_1_can_be_sampled():
    folder = Path(__file__).parents[1] / "version_1/pieces"
    whole = load_partition(folder, [])
    problems.begin()
    batch = next(iter(NeighborLoader(load_partition(folder), [2], batch_size=8)))
    assert whole.validate() and torch.equal(batch.x, whole.x[batch.n_id])
