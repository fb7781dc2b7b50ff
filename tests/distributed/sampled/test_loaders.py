"""The options of PyG's loaders give the same batches on two workers as on one."""

import warnings

import pytest
import torch
from torch_geometric.loader import DataLoader, ImbalancedSampler, LinkNeighborLoader, NeighborLoader

import edgefuse
from edgefuse.distributed import shard
from tests.distributed.sampled import problems
from tests.distributed.workers import on_workers


def with_noise(batch):
    batch.x = batch.x + torch.rand(())
    return batch


def loaders():
    edgefuse.unpatch()
    data = problems.graph(3000)
    data.time = torch.arange(3000) % 50
    data.weight = torch.arange(data.num_edges) % 5 + 1.0
    arrays = data.clone()
    arrays.x = data.x.numpy()
    cites = ("paper", "cites", "paper")
    size = {"batch_size": 64}
    with warnings.catch_warnings(action="ignore"):
        yield NeighborLoader(data, [3, 2], **size)  # made before the patch
    edgefuse.patch()
    yield NeighborLoader(data, [3, 2], time_attr="time", num_workers=2, transform=with_noise, **size)
    yield NeighborLoader(arrays, [3], weight_attr="weight", sampler=ImbalancedSampler(data.y), **size)
    yield LinkNeighborLoader(problems.typed_graph(), [2], cites, neg_sampling="triplet", shuffle=True, **size)
    molecules = problems.molecules()
    molecules.transform = with_noise
    yield DataLoader(torch.utils.data.Subset(molecules, range(20, 120)), shuffle=True, **size)
    yield DataLoader(list(problems.molecules()), batch_sampler=[list(range(40)), list(range(40, 47))])


def losses():
    torch.set_num_threads(1)
    found = []
    for loader in loaders():
        model = torch.nn.PReLU()

        def loss(batch, model=model):
            return model(batch.node_stores[0].x).mean() + batch.num_edges

        with shard(loader, model, torch.optim.SGD(model.parameters(), 0.1), seed=1, parts=2) as job:
            found.append([job.step(loss) for _ in job.steps(3)])
    return found


@pytest.mark.slow
def test_two_workers_get_one_workers_batches():
    assert on_workers(2, losses) == [losses()] * 2


def test_a_closure_that_writes_to_the_features_is_refused():
    problem = problems.nodes()
    with problem.start() as job, pytest.raises(NotImplementedError, match=r"changes data\.x in place"):
        job.step(lambda batch: problem.loader.data.x.add_(1).sum() * problem.loss(batch))


def test_a_batch_that_is_kept_has_the_features_of_its_time():
    data = problems.graph(4000, 512)
    before = data.x.clone()
    problem = problems.nodes(data, (8, 8), norm=None, batch_size=128)
    kept = []
    with problem.start(parts=1) as job:
        job.step(lambda batch: (kept.append((batch, type(batch.x))), problem.loss(batch))[1])
        data.x.zero_()
        ((batch, kind),) = kept
        assert kind is not torch.Tensor and torch.equal(batch.x, before[batch.n_id])
