"""`edgefuse run --check` on whole scripts."""

import json
import os
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the runs are forked")]

LINKS = Path(__file__).with_name("links.py")
SETUP = """
import os, random, sys, time
import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

x = torch.randn(800, 16)
edge_index = torch.randint(800, (2, 8000))
model = GraphSAGE(16, 16, 2, 1)


def loss():
    return (model(x, edge_index)[:, 0] - x[:, 0]).square().mean()


def train(steps=1000):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
"""
# For each: the script's last lines, the verdict, and what the text must say.
SCRIPTS = {
    "unseeded": (
        "x += random.random() + np.random.rand() + np.random.default_rng().random() + hash('a') % 3; train()",
        "same",
        "over 4 steps",
    ),
    "seeded by the clock": (
        "torch.manual_seed(time.time_ns()); x.normal_(); train()",
        "does not repeat",
        "Cannot",
    ),
    "short": ("train(2)", "same", "over 2 steps"),
    "no optimiser": (
        """
        while True:
            model.zero_grad()
            loss().backward()
            for each in model.parameters():
                each.data -= 0.1 * each.grad.sign()
        """,
        "same",
        "gradients within",
    ),
    "no backward": ("for _ in range(3): model(x, edge_index)", "same", "outputs within"),
    "no model": (
        "from torch_geometric.utils import spmm, to_torch_csr_tensor\n"
        "out = spmm(to_torch_csr_tensor(edge_index), x)",
        "same",
        "final variables",
    ),
    "a closure": (
        """
        optimiser = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            optimiser.zero_grad()
            (value := loss()).backward()
            return value

        while True:
            optimiser.step(closure)
        """,
        "same",
        "over 4 steps",
    ),
    "autograd.grad": (
        """
        optimiser = torch.optim.Adam(model.parameters())
        while True:
            for each, gradient in zip(model.parameters(), torch.autograd.grad(loss(), model.parameters())):
                each.grad = gradient
            optimiser.step()
        """,
        "same",
        "over 4 steps",
    ),
    "autocast": ("with torch.autocast('cpu', cache_enabled=False): train()", "same", "over 4 steps"),
    "sampled": (
        """
        from torch_geometric.loader import NeighborLoader

        for batch in NeighborLoader(Data(x, edge_index), [5, 5], batch_size=64, shuffle=True):
            model(batch.x, batch.edge_index)[:64].square().mean().backward()
        """,
        "same",
        "over 4 steps",
    ),
    "crashes": ("train(2); 1 / 0", "fails without the patch", "ZeroDivisionError"),
    "exits": ("print('no data'); sys.exit(4)", "fails without the patch", "no data"),
    "is killed": ("os.kill(os.getpid(), 9)", "fails without the patch", "status -9"),
}
# For each fault: the step, the layer that is named, and the start of the line.
FAULTS = {
    "forward": (1, "Net.second", "x = self.second"),
    "one row": (1, "Net.second", "x = self.second"),
    "NaN": (1, "Net.second", "x = self.second"),
    "third step": (3, "Net.second", "x = self.second"),
    "evaluation": (2, "Net.second", "x = self.second"),
    "backward": (1, "Net.second", "x = self.second"),
    "weights' gradients": (1, "Net.second", "x = self.second"),
    "random draws": (1, None, "x = functional.dropout"),
    "stage": (1, None, "scores = "),
    "Adam": (2, "Adam", "optimiser.step()"),
}


def checked(commands, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFUSE_BACKEND", "cpu")
        run = python(
            Path(__file__).with_name("forking.py"),
            *map(shlex.join, commands.values()),
            cwd=folder,
            timeout=600,
        )
    assert run.returncode == 0, run.stderr
    return dict(zip(commands, map(json.loads, run.stdout.splitlines()), strict=True))


def written(folder, name, text):
    (path := folder / f"{name}.py").write_text(SETUP + textwrap.dedent(text))
    return str(path)


@pytest.fixture(scope="module")
def of_scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    return checked({name: [written(folder, name, text)] for name, (text, *_) in SCRIPTS.items()}, folder)


@pytest.fixture(scope="module")
def of_faults(tmp_path_factory):
    commands = {fault: [str(LINKS), fault] for fault in ("none", "crash", *FAULTS)}
    return checked(commands, tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_kind_of_script_gets_its_verdict(of_scripts, name):
    found = of_scripts[name]
    _, verdict, said = SCRIPTS[name]
    assert (found["verdict"], said in found["text"]) == (verdict, True), found["text"]
    if verdict == "same":
        assert any(layer["accelerated"] for layer in found["report"]["layers"])


def test_rounding_is_no_difference_and_the_check_turns_no_fast_path_off(of_faults):
    found = of_faults["none"]
    assert found["verdict"] == "same", found["text"]
    assert found["compared"]["gradients"]["largest_error"] > 0
    layers = found["report"]["layers"]
    assert [layer["fallbacks"] for layer in layers] == [{}] * 6
    assert all("aggregates" in layer["method"] for layer in layers if layer["name"].startswith("Net."))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_traced_to_its_layer_and_line(of_faults, fault):
    found = of_faults[fault]
    assert found["verdict"] == "different", found["text"]
    place = found["origin"] or found["difference"]
    step, layer, source = FAULTS[fault]
    assert (place["step"], place["layer"], place["file"]) == (step, layer, str(LINKS)), found["text"]
    assert LINKS.read_text().splitlines()[place["line"] - 1].strip().startswith(source), found["text"]
    assert f"{LINKS}:{place['line']}" in found["text"]


def test_a_crash_under_the_patch_alone_is_a_difference(of_faults):
    found = of_faults["crash"]
    assert found["verdict"] == "different"
    assert "x = self.second" in found["text"] and "no_such_method" in found["text"]


def test_the_command_on_a_script_that_patches_itself_and_writes_files(tmp_path):
    text = f"""
        import edgefuse
        import sibling

        with edgefuse.patch():
            loss()
        edgefuse.patch()
        with os.fdopen(os.dup(1), "w") as output:
            print("hidden", file=output)
        assert sys.argv[1:] == ["--steps", "7"]
        os.makedirs("runs/first")
        open("runs/first/log.txt", "x").close()
        torch.save(model.state_dict(), "best.pt")
        if not edgefuse.report().layers:
            os.system("echo stock >> {tmp_path}/sides")
        train()
    """
    script = written(tmp_path, "train", text)
    (tmp_path / "sibling.py").touch()
    (tmp_path / "best.pt").write_text("a week of training")
    arguments = ("run", "--check", "--steps", "3", "--json", "check.json", script, "--steps", "7")
    run = python("-m", "edgefuse", *arguments, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(said in run.stdout for said in ("the same over 3 steps", "A later step", "Peak memory"))
    assert "hidden" not in run.stdout + run.stderr
    assert (tmp_path / "sides").read_text() == "stock\n"
    assert (tmp_path / "best.pt").read_text() == "a week of training"
    assert not os.path.exists(tmp_path / "runs")
    found = json.loads((tmp_path / "check.json").read_text())
    assert found["layers"][0]["accelerated"]
    assert found["check"]["patched"]["losses"] == pytest.approx(found["check"]["stock"]["losses"], rel=1e-5)


@pytest.mark.parametrize(("text", "code"), [("print(1)", 3), ("def (", 2)])
def test_a_script_that_trains_nothing_does_not_pass(tmp_path, text, code):
    (tmp_path / "train.py").write_text(text)
    run = python("-m", "edgefuse", "run", "--check", "--json", "-", "train.py", cwd=tmp_path)
    assert (run.returncode, json.loads(run.stdout)["check"]["patched"]) == (code, None)


def test_a_difference_exits_with_1():
    run = python("-m", "edgefuse", "run", "--check", "--steps", "1", LINKS, "forward")
    assert (run.returncode, "The first to differ is the output of Net.second" in run.stdout) == (1, True)
