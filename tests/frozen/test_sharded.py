"""A plan over several workers gives the bits of the whole one."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch_geometric import nn as g

import edgefuse
from edgefuse.core.trees import tensors_in
from edgefuse.frozen import file
from edgefuse.frozen.sharded import cut, latency
from edgefuse.frozen.sharded.runner import ShareRun
from edgefuse.graph.generators import communities
from edgefuse.machine.collectives import loopback
from tests.frozen.models import Composed, Gated, ready

W = 12
DATA = communities(1500, 9000, 0.9, W, 6)
EDGES = DATA.edge_index
ATTRIBUTES = torch.linspace(0.1, 1, 3 * EDGES.shape[1]).view(-1, 3)


def pooled(self, x, edges):
    h = self.conv(x, edges)
    return {
        "nodes": h - h.mean(0),
        "h": h,
        "again": h,
        "all": h.amax(0),
        "two": g.global_add_pool(h, DATA.y % 2),
    }


MODELS = {
    "gcn": lambda: g.GCN(W, 20, 3, 5),
    "weighted": lambda: Composed(lambda self, x, e: self.conv(x, e, ATTRIBUTES[:, 0]), conv=g.GCNConv(W, 4)),
    "gat": lambda: g.GAT(W, 8, 2, heads=2),
    "gine": lambda: Composed(
        lambda self, x, e: self.conv(x, e, ATTRIBUTES), conv=g.GINEConv(nn.Linear(W, 3), edge_dim=3)
    ),
    "edge conv": lambda: g.EdgeConv(nn.Sequential(nn.Linear(2 * W, 20), nn.ReLU(), nn.Linear(20, 9))),
    "own layer": Gated,
    "links": lambda: Composed(
        lambda self, x, e: (x[e[0, :99]] * self.conv(x, e)[e[1, -99:]]).sum(1), conv=g.SAGEConv(W, W)
    ),
    "pooled": lambda: Composed(pooled, conv=g.SAGEConv(W, 7, "max")),
}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(cut, "_MIN_CHUNK_ROWS", 64)


def run_in_threads(graphs, x):
    """With an exchange through memory in place of torch.distributed's."""
    meeting, offered = threading.Barrier(len(graphs), timeout=60), {}

    def work(graph):
        def exchange(transfer):
            offered[graph.worker] = transfer.packed.split(transfer.sent)
            meeting.wait()
            torch.cat([offered[other][graph.worker] for other in range(len(graphs))], out=transfer.into)
            meeting.wait()

        return runs[graph.worker].run(x[graph.input_rows], exchange, lambda _: None)

    runs = list(map(ShareRun, graphs))
    with ThreadPoolExecutor(len(graphs)) as pool:
        return list(pool.map(work, graphs))


@pytest.mark.parametrize("name", MODELS)
def test_any_number_of_workers_gives_the_same_bits(name):
    plan = edgefuse.freeze(ready(MODELS[name]()), DATA.x, EDGES)
    expected = tensors_in(plan(DATA.x))
    for workers in (1, 2, 7):
        graphs = [
            file.from_bytes(file.to_bytes(each))
            for each in map(plan.split(workers)._cut.share, range(workers))
        ]
        for graph, outs in zip(graphs, run_in_threads(graphs, DATA.x), strict=True):
            assert len(graph.input_rows) < 1.3 * len(DATA.x) / workers
            for out, whole, rows, count in zip(
                outs, expected, graph.output_rows, graph.whole_rows, strict=True
            ):
                assert torch.equal(out, whole[rows] if count > 1 else whole)
        covered = {row for graph in graphs for row in graph.output_rows[0].tolist()}
        assert covered == set(range(len(expected[0])))


@pytest.mark.parametrize(("workers", "fault"), [(2, "exit"), pytest.param(3, "stop", marks=pytest.mark.slow)])
def test_processes_without_pyg_and_then_a_lost_worker(workers, fault, tmp_path):
    for name in ("gcn", "pooled"):
        plan = edgefuse.freeze(ready(MODELS[name]()), DATA.x, EDGES)
        plan.split(workers).save(tmp_path / name / "shares")
        plan.save(tmp_path / name / "plan")
        outs = {str(at): each for at, each in enumerate(tensors_in(plan(DATA.x)))}
        safetensors.torch.save_file(outs | {"x": DATA.x}, tmp_path / name / "expected")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(workers)}
    command = [sys.executable, Path(__file__).with_name("sharded_worker.py"), tmp_path, fault]
    environment = os.environ | shared | {"GLOO_SOCKET_IFNAME": loopback()}
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(workers)
    ]
    try:
        lines = processes[0].communicate(timeout=120)[0].splitlines()
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert [line.split()[0] for line in lines[:2]] == ["gcn", "pooled"]
    assert [f"worker 0 of {workers} lost another" in line for line in lines[2:]] == [True, True]


def test_one_process_is_one_worker_and_wrong_files_are_named(tmp_path):
    plan = edgefuse.freeze(ready(MODELS["gcn"]()), DATA.x, EDGES)
    share = plan.shard()
    assert torch.equal(share.gather(share(DATA.x[share.input_rows])), plan(DATA.x))
    with pytest.raises(ValueError, match=r"pass x\[share.input_rows\]"):
        share(DATA.x[1:])
    plan.split(2).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="worker-0-of-1.* as many workers"):
        edgefuse.load_plan(tmp_path)
    with pytest.raises(ValueError, match="is one worker's share"):
        edgefuse.load_plan(tmp_path / "worker-1-of-2.safetensors")


@pytest.mark.parametrize(
    "name", ["columns 0", "ids 0", "pointers 0", "route 0 rows", "route 0 received", "output rows 0"]
)
def test_an_index_out_of_range_in_a_share_is_refused(name):
    plan = edgefuse.freeze(ready(MODELS["gcn"]()), DATA.x, EDGES)
    text, arrays = file._parts_of(plan.split(2)._cut.share(0))
    arrays[name] = arrays[name].copy()
    arrays[name].flat[1] += 100_000
    metadata = file.formats.PLAN.metadata(plan=text, sha256=file._digest(text, arrays))
    with pytest.raises(ValueError, match="is inconsistent"):
        file.from_bytes(safetensors.numpy.save(arrays, metadata))


def test_transfers_hide_behind_the_next_chunk_unless_the_link_is_slow():
    loads = torch.tensor([[[4.0, 1, 10, 10, 10, 10], [2, 0, 0, 0, 0, 0]]] * 2).numpy()
    fast, slow = (latency.simulated(loads, 1, latency.Link(0, speed), False).seconds for speed in (20, 5))
    assert (fast, slow) == (4 + 0.5 + 2, 1 + 4 * 2 + 2)
