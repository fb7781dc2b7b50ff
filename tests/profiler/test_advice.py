"""The figures that advice compares are made up here, so each test says what kind of machine it means."""

import re
import time
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch_geometric.nn import GCN, GraphSAGE, NNConv, SAGEConv

import edgefuse
from edgefuse.core.limits import physical_cores
from edgefuse.machine import probe, workloads
from edgefuse.machine.roofs import Roofs
from edgefuse.profiler.advice import memory
from edgefuse.profiler.advice.fusable import fusable_in
from tests import machines
from tests.support import random_edges


def advised(model, *inputs, **options):
    model(*inputs).sum().backward()
    model.zero_grad()
    with edgefuse.profile(**options) as profile:
        for _ in range(3):
            model(*inputs).square().sum().backward()
            profile.step()
    saved = [item.seconds_saved for item in profile.advice if not item.bytes_saved]
    assert saved == sorted(saved, reverse=True) and all(0 < each < profile.seconds for each in saved)
    return {item.kind: item for item in profile.advice}, profile


@pytest.fixture
def graph():
    return torch.randn(3000, 64), random_edges(3000, 3000, 150_000)


def test_stock_layers_are_told_to_patch_only_where_our_kernels_are_faster(machine, graph):
    model = GCN(64, 64, 2)
    assert "patch" not in advised(model, *graph)[0]
    machine.seconds = lambda case: 1e-5
    item = advised(model, *graph)[0]["patch"]
    assert item.modules == ("GCN.convs.0", "GCN.convs.1") and "edgefuse.patch()" in item.change
    with edgefuse.patch():
        assert "patch" not in advised(model, *graph)[0]


def test_a_layer_with_a_matrix_on_each_edge_is_sized_by_those(machine):
    machine.seconds = lambda case: 1e-5
    layer = NNConv(32, 64, nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 32 * 64)))
    for edges, is_advised in ((1000, False), (8000, True)):
        inputs = torch.randn(400, 32), random_edges(400, 400, edges), torch.rand(edges, 3)
        assert ("patch" in advised(layer, *inputs)[0]) == is_advised


class Bilinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.relations = nn.Parameter(torch.randn(20, 32, 32))

    def forward(self, x, types):
        return torch.bmm(x[:, None], self.relations[types])


@pytest.mark.parametrize("rows", [1000, 8000])
def test_a_product_with_gathered_matrices_is_advised_where_the_patch_takes_it(rows, machine, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    torch.compiler.reset()  # after an earlier test's compile, no lazy tensor would be handed out
    machine.seconds = lambda case: 1e-5
    model, inputs = Bilinear(), (torch.randn(rows, 32), torch.randint(20, (rows,)))
    is_advised = "patch" in advised(model, *inputs)[0]
    with edgefuse.patch():
        model(*inputs).sum().backward()
    assert is_advised == any(layer.accelerated for layer in edgefuse.report().layers) == (rows == 8000)


def test_a_layer_that_fell_back_is_named_with_the_cause(machine, graph):
    machine.seconds, model = lambda case: 1e-5, GraphSAGE(64, 64, 2)
    model.convs[1].register_message_forward_hook(lambda *_: None)
    with edgefuse.patch():
        item = advised(model, *graph)[0]["fallback"]
    assert item.finding == "GraphSAGE.convs.1 fell back: it has message-passing hooks"
    assert item.change.startswith("Remove the hooks")


def test_a_ragged_hidden_width_gets_a_neighbour_and_the_classes_do_not(machine, graph):
    machine.seconds = lambda case: 1.0 if case.key.width % 16 or "x66" in case.key.shape else 0.1
    with edgefuse.patch():
        item = advised(GCN(64, 66, 3, 7), *graph)[0]["width"]
        assert "width" not in advised(GCN(64, 64, 2, 66), *graph)[0]
    assert (
        "from 66 to 64: the output of GCN.convs.0, GCN.convs.1 and the input of GCN.convs.1, GCN.convs.2"
        in item.change
    )


def test_bfloat16_and_threads_follow_the_machine(machine):
    model, x = nn.Linear(512, 512), torch.randn(1024, 512)
    torch.set_num_threads(physical_cores() + 1)
    assert not {"bf16", "threads"} & advised(model, x)[0].keys()
    machine.seconds = lambda case: (
        1e-6 if case.key.dtype == "bfloat16" and case.key.name == "matmul" else 1e-4
    )
    assert "torch.autocast" in advised(model, x)[0]["bf16"].change
    machine.seconds = lambda case: 0.5 if case.key.threads == physical_cores() else 1.0
    assert f"torch.set_num_threads({physical_cores()})" in advised(model, x)[0]["threads"].change


def test_a_missing_figure_is_measured_once_and_leaves_no_trace():
    profile, bench = machines.install(), probe.bench_for(torch.device("cpu"))
    cases, state = (
        (workloads.sparse_sum(bench, 64, 4, 8), workloads.dropout_case(bench, 1 << 15)),
        torch.get_rng_state(),
    )
    figures = probe.figures_for(profile, bench, *cases)
    assert all(figures) and figures == probe.figures_for(probe.profile_with(bench.device, ()), bench, *cases)
    assert torch.equal(state, torch.get_rng_state()) and not edgefuse.report().layers


def test_rematerialising_as_advised_saves_what_was_predicted(machine):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6))
    )
    x = torch.randn(4096, 64)

    def growth(profile):
        lifetimes = profile._session.typical_step()[0].lifetimes
        return memory.bytes_in_use(lifetimes).max() - lifetimes.resident

    assert "rematerialise" not in advised(model, x, memory_budget="1TB")[0]
    found, before = advised(model, x, memory_budget="1MB")
    item = found["rematerialise"]
    assert "still too much" in item.change and item.speed_up < 1
    eval(re.findall("`(.*)`", item.change)[0], {"edgefuse": edgefuse, "model": model})
    after = advised(model, x, memory_budget="1MB")[1]
    assert growth(before) - growth(after) == pytest.approx(item.bytes_saved, rel=0.1)
    assert item.bytes_saved > growth(before) / 2
    assert any(op.name == "Sequential.0.1: gelu (recomputed)" for op in after.ops)


def test_bfloat16_is_not_promised_more_than_half_nor_for_ops_without_a_rule(machine):
    machine.seconds = lambda case: 1e-6 if case.key.dtype == "bfloat16" else 1e-4
    square, long = torch.randn(400, 400), torch.randn(1 << 22)
    with edgefuse.profile() as solving:
        torch.linalg.solve(square, square)
    with edgefuse.profile() as adding:
        [long.add_(1) for _ in range(20)]
    assert "bf16" not in {item.kind for item in solving.advice}
    assert 1 < next(item for item in adding.advice if item.kind == "bf16").speed_up <= 2


def test_a_mesh_is_advised_only_when_one_machine_is_not_enough(machine):
    model, inputs = GCN(64, 64, 2), (torch.randn(20_000, 64), random_edges(20_000, 20_000, 200_000))
    _ballast = torch.ones(100_000_000)
    edgefuse.patch()
    advice, profile = advised(model, *inputs, memory_budget="1000GB")
    assert "mesh" not in advice
    advice, _ = advised(model, *inputs, memory_budget=400e6 + (profile.to_dict()["peak_bytes"] - 400e6) / 3)
    workers, parts, slices = map(
        int, re.search(r"on (\d+) machines.* (\d+)x(\d+) mesh", advice["mesh"].change).groups()
    )
    assert 4 <= workers == parts * slices and advice["mesh"].bytes_saved > 0


def test_the_patch_is_not_promised_the_time_that_a_step_spends_elsewhere(machine, graph):
    class Logging(GCN):
        def forward(self, *inputs):
            time.sleep(0.2)
            return super().forward(*inputs)

    machine.seconds = lambda case: 1e-5
    found, profile = advised(Logging(64, 64, 2), *graph)
    assert profile.seconds - found["patch"].seconds_saved > 0.1


def test_large_gathers_are_told_to_patch_and_a_language_model_is_not(machine):
    machine.seconds = lambda case: 1e-5
    table = nn.Embedding(5000, 64)
    assert advised(table, torch.randint(5000, (60_000,)))[0]["patch"].modules == ("Embedding",)
    assert "patch" not in advised(table, torch.randint(5000, (2000, 30)))[0]


def sorted_ops(step, is_sampled=False):
    """The names of the ops outside the layers that the patch would fuse, and of those that it would leave."""
    with edgefuse.profile() as profile:
        step()
    found = fusable_in(profile._session.typical_step()[0], is_sampled)
    return ({site.op for site, _ in ops} for ops in (found.staged, found.unchanged))


@pytest.mark.parametrize("is_sampled", [True, False])
def test_only_a_sampled_batch_is_expected_to_read_its_features_in_place(is_sampled, machine):
    table, n_id = torch.randn(200_000, 32), torch.randint(200_000, (20_000,))
    conv, edge_index = SAGEConv(32, 32), random_edges(20_000, 2000, 80_000)
    with torch.no_grad():
        fused, left = sorted_ops(lambda: conv(table[n_id], edge_index), is_sampled)
    assert ("index" in fused, "index" in left) == (is_sampled, not is_sampled)


@pytest.mark.parametrize("activation", ["elu", "leaky_relu", "softplus", "hardtanh"])
def test_the_gradient_of_an_activation_is_expected_to_fuse(activation, machine):
    conv, x, edge_index = SAGEConv(8, 128), torch.randn(50_000, 8), random_edges(50_000, 50_000, 100_000)
    fused, _ = sorted_ops(lambda: getattr(nn.functional, activation)(conv(x, edge_index)).sum().backward())
    assert f"{activation}_backward" in fused


def test_a_probe_on_a_busy_machine_does_not_inflate_the_cost_of_a_call():
    profile = machines.install()
    quiet = Roofs(profile).call_seconds
    (call,) = profile.named("compute", "call")
    profile.add([replace(call, median=call.median / 3, p90=call.p90 / 3, seconds=call.seconds * 3)])
    assert Roofs(profile).call_seconds == pytest.approx(quiet)
