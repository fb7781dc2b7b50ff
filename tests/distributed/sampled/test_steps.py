"""A sampled job takes the steps that a plain loop takes, and the same ones on any number of workers."""

import copy
import itertools
import math
import os

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader, NeighborLoader

import edgefuse
from edgefuse.distributed import shard
from edgefuse.distributed.sampled import parts
from tests.distributed.sampled import problems
from tests.distributed.workers import on_one_worker, on_workers


def plain_losses(problem, batches, loss):
    """Stock PyG on whole batches."""
    edgefuse.unpatch()
    found = []
    for batch in batches:
        problem.optimiser.zero_grad()
        value = loss(batch)
        value.backward()
        problem.optimiser.step()
        found.append(value.item())
    return found


def test_all_neighbours_give_the_steps_of_whole_batches():
    options = {"fan_outs": (-1, -1), "dropout": 0.0, "norm": None, "shuffle": False, "batch_size": 70}
    ours = problems.nodes(**options)
    losses = ours.run(6)
    stock = problems.nodes(**options)
    assert losses == pytest.approx(plain_losses(stock, list(stock.loader) * 2, stock.loss), abs=1e-5)
    assert ours.state() == pytest.approx(stock.state(), abs=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_over_some_nodes_of_each_graph(reduction):
    """The first parts have no such node, and the others different numbers of them."""
    dataset = [each.clone() for each in problems.molecules(100)]
    for at, each in enumerate(dataset):
        each.mask = (each.x[:, 0] > 0) & (at > 40)

    def loss(problem, batch):
        out = problem.model(batch.x, batch.edge_index)[batch.mask, 0]
        return F.mse_loss(out, batch.x[batch.mask, 1], reduction=reduction)

    ours, stock = (problems.graphs(dataset, None, batch_size=64) for _ in range(2))
    ours.loss = lambda batch: (
        (loss(ours, batch), batch.mask.sum()) if reduction == "mean" else loss(ours, batch)
    )
    losses = ours.run(4, reduction=reduction)
    expected = plain_losses(stock, list(stock.loader) * 2, lambda batch: loss(stock, batch))
    assert losses == pytest.approx(expected, rel=1e-4)


def test_running_statistics_are_the_mean_of_the_parts():
    problem = problems.graphs(batch_size=50)
    before = copy.deepcopy(problem.model)
    problem.run(1, parts=3)
    edgefuse.unpatch()
    expected = torch.zeros(8)
    for start, end in [(0, 17), (17, 34), (34, 50)]:
        alone = copy.deepcopy(before)
        batch = Batch.from_data_list(problem.loader.dataset[start:end])
        alone(batch.x, batch.edge_index)
        expected += alone.norms[0].module.running_var * (end - start) / 50
    torch.testing.assert_close(problem.model.norms[0].module.running_var, expected)
    assert problem.model.norms[0].module.num_batches_tracked == 1


def test_a_parameter_that_no_part_uses_gets_no_gradient():
    problem = problems.typed()
    problem.run(2)
    unused = [name for name, each in problem.model.named_parameters() if each.grad is None]
    assert unused and all(name.startswith("second.paper__by__author") for name in unused)


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_has_each_seed_once_and_each_part_its_own_draws(drop_last):
    problem = problems.nodes(drop_last=drop_last)
    epochs, draws = [], []

    def loss(batch):
        epochs[-1].append(batch.n_id[: batch.batch_size].tolist())
        draws.append((torch.rand(()).item(), np.random.rand()))
        return problem.loss(batch)

    with problem.start() as job:
        for _ in job.epochs(2):
            epochs.append([])
            for _ in job.steps():
                job.step(loss)
    assert list(map(len, epochs[0])) == [16] * 8 + [22] * (not drop_last)
    first, second = (list(itertools.chain(*each)) for each in epochs)
    assert first != second and len(set(first)) == len(first) and set(first) <= set(range(0, 600, 4))
    assert all(len(set(each)) == len(draws) for each in zip(*draws, strict=True))


def test_a_sampler_with_a_generator_of_its_own_resumes(tmp_path):
    def make():
        generator = torch.Generator().manual_seed(1)
        sampler = WeightedRandomSampler(torch.arange(150.0), 96, generator=generator)
        return problems.graphs(batch_size=32, sampler=sampler)

    assert make().run(4, checkpoints=tmp_path) + make().run(8, checkpoints=tmp_path) == make().run(8)


def every_kind():
    torch.set_num_threads(1)
    found = {}
    for name, make in problems.KINDS.items():
        problem = make()
        found[name] = (problem.run(5, parts=7 if name == "links" else None), problem.state())
    return found


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_any_number_of_workers_gives_the_same_bits(workers):
    assert on_workers(workers, every_kind) == [on_one_worker(every_kind)] * workers


def wide_model():
    """Its gradients are large enough to be summed in slices, and one of three workers has no part."""
    torch.set_num_threads(1)
    problem = problems.nodes(problems.graph(width=4100))
    return problem.run(3, parts=2), problem.state()


@pytest.mark.slow
def test_large_gradients_and_an_idle_worker():
    assert on_workers(3, wide_model) == [on_one_worker(wide_model)] * 3


@pytest.mark.parametrize("shares", [[1], [1, 1, 1], [1, 0.05, 1], [1] * 9])
def test_each_part_has_one_worker(shares):
    for count in range(1, 17):
        ranges = parts.assigned(count, shares)
        assert list(itertools.chain(*ranges)) == list(range(count))
        assert all(
            abs(len(own) - count * s / sum(shares)) <= 1 for own, s in zip(ranges, shares, strict=True)
        )


def evaluations():
    problem = problems.nodes()
    data = problem.loader.data
    model = problem.model
    exact = NeighborLoader(data, [-1, -1], batch_size=45)
    sampled = NeighborLoader(data, [2, 2], batch_size=200, shuffle=True)

    def logits(batch):
        return model(batch.x, batch.edge_index)[: batch.batch_size]

    with problem.start() as job:
        job.step(problem.loss)
        trained = problem.state()
        noisy = torch.cat(job.evaluate(logits, sampled))
        assert problem.state() == trained  # though the model is in training mode
        model.eval()
        joined = torch.cat(job.evaluate(logits, exact))
        whole = job.evaluate(lambda data: model(data.x, data.edge_index))
    edgefuse.unpatch()
    torch.testing.assert_close([joined, whole], [model(data.x, data.edge_index)] * 2)
    return noisy.tolist()


def test_evaluation_gives_every_batch_in_order():
    torch.set_num_threads(1)
    assert on_workers(2, evaluations) == [evaluations()] * 2


def unseeded_split():
    seeds = torch.arange(100) + int(os.environ["RANK"])
    with pytest.raises(ValueError, match=r"differ in loader\.seeds"):
        problems.nodes(input_nodes=seeds).start()


def test_workers_with_different_seeds_are_refused():
    on_workers(2, unseeded_split)


def test_a_batch_with_no_labels_has_no_loss_and_no_gradients():
    problem = problems.nodes(norm=None)
    before = problem.state()
    with problem.start() as job:
        assert math.isnan(job.step(lambda batch: (problem.loss(batch) * math.nan, 0)))
    assert problem.state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": 65}, "from 1 to the batch size, 64"),
        ({"reduction": "none"}, '"mean" or "sum"'),
        ({"mesh": "1x1"}, "only a whole graph"),
        ({"cache_bytes": -1}, "a number from 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        problems.nodes().start(**options)


def test_what_is_refused():
    problem = problems.graphs()
    dataset = problem.loader.dataset
    with pytest.raises(TypeError, match="leave out the DistributedSampler"):
        shard(DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, 0)), problem.model)
    with pytest.raises(ValueError, match="has no batches"):
        shard(DataLoader(dataset, 200, drop_last=True), problem.model)
    with pytest.raises(ValueError, match="are for a loader"):
        shard(problems.graph(), problem.model, parts=4)
    with problem.start() as job:
        with pytest.raises(TypeError, match=r"evaluate\(closure, loader\)"):
            job.evaluate(problem.loss)
        with pytest.raises(TypeError, match="must travel"):
            job.evaluate(lambda batch: batch, problem.loader)
        with pytest.raises(TypeError, match="its count is -1"):
            job.step(lambda batch: (problem.loss(batch), -1))
        with pytest.raises(TypeError, match="needs one elsewhere"):
            next(job.steps())
        with pytest.raises(RuntimeError, match="must end after 3 steps, but 1 are done"):
            for _ in job.epochs(2):
                job.step(problem.loss)


def test_a_lazy_layer_that_the_first_batch_does_not_use_is_refused():
    problem = problems.nodes()
    problem.model.head = torch.nn.LazyLinear(1)
    with problem.start() as job:
        job.step(problem.loss)
        with pytest.raises(NotImplementedError, match="call it once before shard"):
            job.step(lambda batch: problem.model.head(batch.x).mean())
