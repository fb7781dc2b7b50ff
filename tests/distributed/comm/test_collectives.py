"""Data goes by the view's process group, and by the links only when that cannot serve."""

import itertools
import os
import threading
import time

import pytest
import torch

from edgefuse.backends.cpu import rows
from edgefuse.distributed import shard
from edgefuse.distributed.comm import collectives, communicator
from edgefuse.distributed.comm.link import Link
from edgefuse.distributed.comm.messages import Kind
from edgefuse.distributed.comm.rendezvous import Worker
from tests.distributed.models import build, graph, loss_of, plain_losses, rank
from tests.distributed.workers import on_workers

STEPS = 4


def part(sender, receiver, scale):
    """Empty from worker 0, and on either side of the size that travels with its head."""
    return torch.arange(sender * (receiver + 1) * scale, dtype=torch.float64) + 10 * sender + receiver


def terms(sender, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(sender)) * 10**sender


def every_collective(comm):
    for scale in (0, 1, 40, 50_000):
        parts = [part(comm.rank, other, scale) for other in range(3)]
        for sender, arrived in enumerate(comm.post("other", parts, parts[0]).wait()):
            assert torch.equal(arrived, part(sender, comm.rank, scale))
    for count in (1, 1000, 100_001):
        expected = terms(0, count) + terms(1, count) + terms(2, count)
        assert torch.equal(comm.all_reduce(terms(comm.rank, count)), expected)
    for size in (0, 4096, 10_000):
        assert comm.broadcast(lambda size=size: b"ab" * size, 2) == b"ab" * size


def by_both_ways():
    communicator._MAX_BROADCAST_BYTES = 4096
    on_links = []
    send = Link.send
    Link.send = lambda link, message: (on_links.append(message.kind is Kind.DATA), send(link, message))[1]
    with shard(graph(), *build("gcn", graph()), mesh="3x1", drills=["corrupt link=0-2 step=0"]) as job:
        job.evaluate(lambda data: every_collective(data.x.sharding.comm))
        healthy = sum(on_links)
        job.step(loss_of(job._group.replica.model))
        job.evaluate(lambda data: every_collective(data.x.sharding.comm))
        return healthy, sum(on_links), job._group.view.avoided_links


def test_the_group_and_the_relay_give_the_same_bits():
    for healthy, relayed, avoided in on_workers(3, by_both_ways):
        assert healthy == 0 < relayed and avoided == [(0, 2)]


def train(in_step, **options):
    data, events = graph(), []
    model, optimiser = build("gcn", data)
    attempts = itertools.count()

    def loss(data):
        in_step(next(attempts), data.x.sharding.comm)
        return loss_of(model)(data)

    mesh = f"{os.environ['WORLD_SIZE']}x1"
    with shard(data, model, optimiser, mesh=mesh, on_event=events.append, **options) as job:
        losses = [job.step(loss) for _ in job.steps(STEPS)]
    faults = [(e["fault"], e["ranks"], e["verdict"], e["action"]) for e in events if e["kind"] == "fault"]
    threads = [each.name for each in threading.enumerate() if each.name.startswith("edgefuse link")]
    return losses, [each for each in faults if each[3] != "none"], threads


def with_a_broken_group(how):
    def in_step(attempt, comm):
        if not comm.collectives or attempt < 1 or (attempt > 1 and how != "always closed"):
            return
        comm.all_gather_object(None)  # so that the group has formed
        if rank() == 0:
            return
        if how == "silent":
            comm.collectives.send = lambda _: None
        elif how == "damaged head":
            flips = iter([1])
            comm.network.links[0].tamper = lambda sent, _: (
                sent ^ next(flips, 0) if len(sent) == 1024 else sent
            )
        else:
            comm.collectives.close()

    return train(in_step, timeout=1.5 if how == "silent" else 20)


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        ("damaged head", ("corrupt link", [0, 1], "transient", "retried")),
        pytest.param("closed", ("cut link", [], "transient", "retried"), marks=pytest.mark.slow),
        pytest.param("always closed", ("cut link", [], "permanent", "relayed"), marks=pytest.mark.slow),
        pytest.param("silent", ("cut link", [], "transient", "retried"), marks=pytest.mark.long),
    ],
)
def test_a_group_that_fails_is_replaced(how, fault):
    for losses, faults, threads in on_workers(2, with_a_broken_group, how):
        assert losses == pytest.approx(plain_losses("gcn", graph(), STEPS), abs=1e-5)
        assert (faults, threads) == ([fault], [])


def with_exceptions():
    """Each worker is at another collective when the call ends."""

    def uneven(data, failing):
        comm = data.x.sharding.comm
        for turn in range(4):
            if rank() == failing and turn == failing:
                raise KeyError("ends here")
            comm.post("other", [torch.ones(1000 * (turn + 1))] * 3, torch.ones(1))

    with shard(graph(), *build("gcn", graph()), mesh="3x1") as job:
        for failing in range(3):
            with pytest.raises(KeyError, match="ends here"):
                job.evaluate(lambda data, failing=failing: uneven(data, failing))
            assert job.evaluate(lambda data: data.x.sharding.comm.all_gather_object(rank())) == [0, 1, 2]
        return job._group.view.epoch


@pytest.mark.slow
def test_the_group_outlasts_an_exception():
    assert on_workers(3, with_exceptions) == [0, 0, 0]


def with_a_death_in_a_transfer():
    def in_step(attempt, comm):
        if attempt == 1:
            if rank() == 0:
                comm.network.links[2].tamper = dies_soon
            comm.all_gather(torch.ones(1 << 24))

    def dies_soon(sent, is_data):
        if is_data:
            threading.Timer(0.03, os._exit, [1]).start()
        return sent

    return train(in_step)


@pytest.mark.slow
def test_the_first_worker_dies_in_the_middle_of_a_transfer():
    for losses, faults, _ in on_workers(3, with_a_death_in_a_transfer, lost=[0])[1:]:
        assert losses == pytest.approx(plain_losses("gcn", graph(), STEPS), abs=1e-5)
        assert faults == [("dead worker", [0], "permanent", "quarantined")]


def with_one_killed():
    return train(lambda attempt, _: os._exit(1) if (rank(), attempt) == (5, 2) else None)


@pytest.mark.long
def test_sixteen_workers():
    results = on_workers(16, with_one_killed, lost=[5])
    assert results[0][0] == pytest.approx(plain_losses("gcn", graph(), STEPS), abs=1e-5)
    assert results[0][1] == [("dead worker", [5], "permanent", "quarantined")]
    assert results[:5] + results[6:] == [results[0]] * 15


@pytest.mark.parametrize(("device", "name"), [("cpu", "gloo"), ("cuda", "nccl"), ("mps", "gloo")])
def test_the_back_end_follows_the_device(device, name):
    assert collectives.backend_name(torch.device(device)) == name


def test_a_link_knows_how_long_it_was_silent(monkeypatch):
    link = Link(Worker(0, "a", ""), Worker(1, "b", ""), 6.0, print)
    link._arrivals.extend([90.0, 95.5, 96.0, 99.0, 99.5])
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    assert [link.longest_silence(seconds) for seconds in (0.25, 2.0, 5.0)] == [0.25, 1.0, 3.0]


def test_parts_are_joined_in_place_only_if_they_follow_each_other():
    whole = torch.arange(10)
    first, second, third = whole.split([3, 3, 4])
    assert rows.joined([whole[:0], second, torch.arange(0), third]).data_ptr() == second.data_ptr()
    for parts in (
        [second, third],
        [first, third],
        [second, first],
        [first, first],
        [first, -second],
        [whole[:0]],
    ):
        assert torch.equal(rows.joined(parts), torch.cat(parts))
