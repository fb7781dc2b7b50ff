import json

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCNConv, SAGEConv
from typer.testing import CliRunner

import edgefuse
from edgefuse.cli.app import app
from edgefuse.profiler import widths
from edgefuse.profiler.widths import Sweep, Times, Width
from edgefuse.tuning import space
from tests.support import random_edges

EDGES = random_edges(2000, 2000, 64_000)


def measured(width, *rounds):
    return Width(width, Times(rounds), Times((9, 9, 9)), "", True)


def test_only_near_widths_that_are_cheaper_for_each_feature_are_recommended():
    cases = ((16, 0.1), (40, 0.99), (47, 1.2), (48, 1), (56, 1.3))
    results = [measured(width, *[seconds, seconds * 1.02] * 6) for width, seconds in cases]
    assert [(result.width, reason) for result, reason in widths.recommend(Sweep(results, 0), 47)] == [
        (48, "2% more features in 0.83x to 0.83x the time"),
        (56, "19% more features in 1.08x to 1.08x the time"),
    ]
    assert widths.recommend(Sweep(results, busy=0.5), 47) == []


def test_stalls_never_make_a_width_of_the_same_cost_look_cheaper():
    random = np.random.default_rng(0)
    looked_cheaper = 0
    for _ in range(300):
        stalls = 1 + 4 * random.random((2, 15)) * (random.random((2, 15)) < 0.5)
        times = stalls * random.lognormal(0, 0.03, (2, 15))
        results = [measured(48, *48 * times[0]), measured(64, *64 * times[1])]
        looked_cheaper += len(widths.candidates(results, 48))
        assert widths.recommend(Sweep(results, 0), 48) == []
    assert looked_cheaper > 50


def test_three_rounds_are_too_few_to_recommend():
    assert widths.recommend(Sweep([measured(47, 2, 2, 2), measured(48, 1, 1, 1)], 0), 47) == []


def test_the_command_tunes_what_layers_then_use(tmp_path, monkeypatch):
    monkeypatch.setattr(widths, "WIDTHS", (16, 64))
    # A reordered schedule may win on the timer, and three steps are too few for layers to take one up.
    monkeypatch.setattr(space, "_MAX_EDGES_TO_REORDER", 0)
    np.savetxt(path := tmp_path / "$[edges]$.csv", EDGES.t(), "%d", ",")
    run = CliRunner().invoke(
        app, ["tune", str(path), "--width", "20", "--json", "--plot", str(tmp_path / "p.svg")]
    )
    summary = json.loads(run.stdout)
    assert [(row["width"], row["tuned"]) for row in summary["widths"]] == [
        (each, True) for each in (16, 20, 24, 32, 64)
    ]
    assert summary["graph"]["edges"] == 64_000
    assert all(
        row["seconds_range"][0] <= row["seconds"] <= row["seconds_range"][1] for row in summary["widths"]
    )
    assert "$[edges]$.csv" in (tmp_path / "p.svg").read_text()
    assert (
        "$[edges]$.csv: 2,000 nodes" in CliRunner().invoke(app, ["tune", str(path), "--seconds", "0"]).stdout
    )

    with edgefuse.patch():
        for layer in [GCNConv(30, 20), SAGEConv(30, 20)] * 3:
            layer(torch.randn(2000, 30), EDGES).sum().backward()
    assert [kernel.origin for layer in edgefuse.report().layers for kernel in layer.kernels] == ["stored"] * 4


def test_a_bad_file_is_one_line_on_stderr(tmp_path):
    (tmp_path / "bad.txt").write_text("1 2\n2 3\n3\n")
    run = CliRunner().invoke(app, ["tune", str(tmp_path / "bad.txt"), "--json"])
    assert (run.exit_code, run.stdout) == (1, "")
    assert run.stderr.endswith("bad.txt: line 3 has no target in column 2: '3'\n")


@pytest.mark.parametrize(
    ("content", "flags", "counts"),
    [
        (b"userId,movieId\n1,1\n2,1\n", "--bipartite", [2, 1, 2]),
        (b"a\tis\tb\nb\tis\tc\nc\thas\ta\n", "--columns 0,2", [3, 3, 3]),
        (b"0 1 2 3\n1 2\n", "--format adjacency", [4, 4, 4]),
        (b"from,to\nZo\xeb,Bo\n", "--encoding cp1252", [2, 2, 1]),
    ],
)
def test_a_refusal_names_the_flag_that_reads_the_file(content, flags, counts, tmp_path, monkeypatch):
    monkeypatch.setattr(widths, "WIDTHS", (16,))
    (path := tmp_path / "graph.txt").write_bytes(content)
    command = ["tune", str(path), "--seconds", "0", "--json"]
    refused = CliRunner().invoke(app, command)
    assert (refused.exit_code, flags in refused.stderr) == (1, True)
    summary = json.loads(CliRunner().invoke(app, [*command, *flags.split()]).stdout)
    assert list(summary["graph"].values()) == counts
