"""Which processes form a job, and where they listen."""

import os
import socket

import psutil
import pytest
import torch.distributed as dist

from edgefuse.core import compat, launch
from edgefuse.distributed.comm import rendezvous
from tests.distributed.scripts import Script, uninterrupted
from tests.distributed.workers import like_torchrun, on_workers

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


def launched(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    return launch.current()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (3, 4, "gpu07", False)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, (3, 4, "gpu07", True)),
        (SRUN | {"WORLD_SIZE": "4", "MASTER_ADDR": "head"}, (3, 4, "head", False)),
        (SRUN | TORCHRUN, (1, 8, "head", False)),
        (SRUN | {"WORLD_SIZE": "1"}, (0, 1, "127.0.0.1", True)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (0, 1, "127.0.0.1", True)),  # a batch script
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}, (1, 8, "head", True)),
    ],
)
def test_what_the_launcher_says(variables, expected, monkeypatch):
    found = launched(monkeypatch, variables)
    assert (found.rank, found.workers, found.master_address, found.is_one_machine) == expected


def test_each_step_of_slurm_has_a_port_of_its_own(monkeypatch):
    changes = [{}, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "42"}]
    ports = [launched(monkeypatch, SRUN | each).master_port for each in changes]
    assert ports[0] == ports[1] and len(set(ports)) == 3


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("b-1,a[2-3]", "b-1"), ("n[007,9-12],m", "n007"), ("r[1-2]c[03,5]", "r1c03")],
)
def test_slurms_lists_of_nodes(nodes, first):
    assert launch.first_host(nodes) == first


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN | {"WORLD_SIZE": "2"}, "srun started 4 tasks"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR is not set"),
        (TORCHRUN | {"RANK": "8"}, "rank is 8, but the job has 8"),
        (TORCHRUN | {"MASTER_PORT": "any"}, "MASTER_PORT must be a whole number"),
    ],
)
def test_variables_that_make_no_job(variables, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        launched(monkeypatch, variables)


@pytest.mark.parametrize(
    "variables",
    [SRUN | {"RANK": "0", "WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "1"}, {"OMPI_COMM_WORLD_SIZE": "2"}],
)
def test_copies_that_train_alone_are_warned_of(variables, monkeypatch):
    with pytest.warns(RuntimeWarning, match="do not form one job|trains alone"):
        launch.announce(launched(monkeypatch, variables))


def like_srun(rank, count, port):
    own = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(count), "MASTER_PORT": str(port)}
    return SRUN | own | {"SLURM_STEP_NUM_NODES": "1"}


def with_no_word_of_machines(rank, count, port):
    return like_torchrun(rank, count, port) | {"LOCAL_WORLD_SIZE": "1"}


def trains_and_lists_its_addresses():
    rendezvous._own_address = lambda _: "127.0.0.2"  # stands for the address that the machine's name leads to
    script = Script(None, mesh="2x1")
    script.run(3)
    with script.start():
        sockets = compat.own_tcp_connections()
        return script.weights(), {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("launcher", [like_srun, with_no_word_of_machines])
@pytest.mark.slow
def test_workers_of_one_machine_join_on_loopback(launcher):
    for weights, addresses in on_workers(2, trains_and_lists_its_addresses, launcher=launcher):
        assert addresses == {"127.0.0.1"}
        assert weights == pytest.approx(uninterrupted(3), abs=1e-5)


def has_a_process_group_too(is_first):
    if not is_first:
        Script(None).run(1)
    dist.init_process_group("gloo")
    steps = Script(None).run(1)
    dist.barrier()
    return steps


@pytest.mark.long
@pytest.mark.parametrize("is_first", [True, False])
def test_a_script_may_have_a_process_group_of_its_own(is_first, monkeypatch):
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.family == socket.AF_INET and each.address == "127.0.0.1" for each in addresses)
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    assert on_workers(2, has_a_process_group_too, is_first) == [[0], [0]]
