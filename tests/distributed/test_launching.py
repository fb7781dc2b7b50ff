"""Whole programs, started as the docs say."""

# ruff: noqa: E501
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import namespaces
from tests.distributed.workers import free_port
from tests.support import python

SCRIPT = """
import json, os, sys, time, edgefuse
from tests.distributed.models import build, graph, loss_of, shard
model, optimiser = build("gat", graph(), 0.5)
job = shard(graph(), model, optimiser)
for step in job.steps(30):
    print(json.dumps({"step": step, "loss": job.step(loss_of(model)), "time": time.time(), "pid": os.getpid()}) + "\\n", end="", flush=True)
    time.sleep(0.05)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "train.py").write_text(SCRIPT)
    return str(tmp_path / "train.py")


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            each.kill()
    process.wait()


def assert_as_alone(script, lines):
    alone = [json.loads(line)["loss"] for line in python(script).stdout.splitlines()]
    assert [line["loss"] for line in lines] == pytest.approx(alone, abs=1e-4) and len(alone) == 30


@pytest.mark.slow
def test_two_workers_under_torchrun_train_as_one_does(script):
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run = python(*TORCHRUN[1:], *options, script)
    assert run.returncode == 0, run.stderr
    lines = [json.loads(line) for line in run.stdout.splitlines()]
    first, _second = {line["pid"] for line in lines}
    assert_as_alone(script, [line for line in lines if line["pid"] == first])


@pytest.mark.long
@pytest.mark.skipif(
    not (shutil.which("ip") and os.geteuid() == 0), reason="network namespaces need root and ip"
)
@pytest.mark.parametrize(("nodes", "lost"), [(2, None), (2, 0), (3, 0), (3, 2)])
def test_across_namespaces_a_whole_node_is_lost(nodes, lost, script):
    with namespaces.hosts(nodes) as hosts, contextlib.ExitStack() as cleanup:
        agents, lines = [], []
        for node in range(nodes):
            options = [
                "--nnodes",
                str(nodes),
                "--node-rank",
                str(node),
                "--master-addr",
                hosts.address(0),
                "--master-port",
                "29500",
            ]
            agents.append(
                subprocess.Popen(
                    [*hosts.prefix(node), *TORCHRUN, *options, script], stdout=subprocess.PIPE, text=True
                )
            )
            cleanup.callback(end, agents[-1])
        while len(lines) < 30:
            lines.append(json.loads(agents[1].stdout.readline()))
            if len(lines) == 10 and lost is not None:
                hosts.unplug(lost)  # so that not even a reset gets out
                end(agents[lost])
    print("longest pause", max(b["time"] - a["time"] for a, b in itertools.pairwise(lines[9:])))
    assert_as_alone(script, lines)


@pytest.mark.long
def test_a_supervised_worker_dies_alone(script):
    options = ["--nproc-per-node", "3", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    agent, steps = (
        subprocess.Popen(
            [*TORCHRUN, *options, "-m", "edgefuse", "run", "--supervise", script], stdout=subprocess.PIPE
        ),
        {},
    )
    try:
        for line in map(json.loads, agent.stdout):
            if line["step"] == 10 and 10 not in steps:
                os.kill(line["pid"], signal.SIGKILL)
            steps[line["step"]] = line
        assert agent.wait() == 0
    finally:
        end(agent)
    assert_as_alone(script, steps.values())


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_the_demo_outlives_a_killed_worker(victim, tmp_path):
    command, log = (
        [sys.executable, "-m", "edgefuse", "demo", "--json", "--epochs", "25", "--workers"],
        tmp_path / "log",
    )
    demo = subprocess.Popen([*command, "3", "--log", log], stdout=subprocess.PIPE)
    try:
        while not log.exists() and demo.poll() is None:
            time.sleep(0.1)
        time.sleep(3)
        sorted(psutil.Process(demo.pid).children(), key=lambda each: each.pid)[victim].kill()
        result = json.loads(demo.communicate(timeout=200)[0])
    finally:
        end(demo)
    print([each["evidence"] for each in result["events"]])
    assert [
        (each["fault"], each["ranks"]) for each in result["events"] if each.get("action") == "quarantined"
    ] == [("dead worker", [victim])]
    assert result["losses"] == pytest.approx(json.loads(python(*command[1:], 1).stdout)["losses"], abs=1e-4)


@pytest.mark.long
def test_the_health_commands(tmp_path):
    def health(*arguments):
        return python("-m", "edgefuse", "health", *arguments, "--store", tmp_path)

    assert health("check").returncode == 3
    assert "Stored as the baseline" in health("baseline").stdout
    run = health("check", "--json")
    assert run.returncode == json.loads(run.stdout)["code"] == int(bool(json.loads(run.stdout)["findings"]))
    assert len(json.loads(run.stdout)["drift"]) == 2
