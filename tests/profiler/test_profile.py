import copy
import json
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import utils
from torch_geometric.nn import GAT, GCN, EdgeConv

import edgefuse
from edgefuse.machine import collectives, locality
from tests.support import csr, python, random_edges

pytestmark = pytest.mark.usefixtures("machine")


def profiled(call, **options):
    with edgefuse.profile(**options) as profile:
        call()
    return profile


def one(profile, part):
    (op,) = (op for op in profile.ops if part in op.name)
    return op


def train(model, inputs, steps):
    optimiser, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = model(*inputs).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_programs_are_called_by_what_bounds_them():
    a, long, tiny = torch.randn(768, 768), torch.randn(1 << 24), torch.ones(4)
    product = profiled(lambda: [a @ a for _ in range(8)])
    assert (product.bound, product.ops[0].op, product.ops[0].bound) == ("compute", "mm", "compute")
    assert (product.ops[0].flops, product.ops[0].bytes) == (8 * 2 * 768**3, 8 * 2 * a.nbytes)
    stream = profiled(lambda: [long.add_(1) for _ in range(8)])
    assert (stream.bound, stream.ops[0].bytes, stream.ops[0].working_set) == (
        "memory",
        16 * long.nbytes,
        long.nbytes,
    )
    calls = profiled(lambda: [tiny + 1 for _ in range(2000)])
    assert (calls.bound, calls.ops[0].bound, calls.ops[0].calls) == ("overhead", "overhead", 2000)


def test_a_tiny_product_is_overhead_however_long_it_takes():
    a = torch.ones(4, 4)
    profile = profiled(lambda: a @ a)
    (totals,) = profile._session._tail.totals_by_site.values()
    totals.seconds = 1.0  # as when its threads must first wake
    assert one(profile, "mm").bound == "overhead"


@pytest.mark.parametrize("share", [1, 0.01])
def test_wide_features_are_counted_whether_or_not_their_zeros_are_skipped(share):
    x, edges = torch.rand(2000, 600) * (torch.rand(2000, 600) <= share), random_edges(2000, 2000, 20_000)
    with edgefuse.patch():
        profile = profiled(lambda: GCN(600, 128, 1)(x, edges))
    assert "could not be counted" not in str(profile)
    assert max(op.flops for op in profile.ops if "linear" in op.op or "mm" in op.op) == pytest.approx(
        2 * 2000 * 600 * 128 * share, rel=0.2
    )


def test_time_outside_ops_is_shown():
    profile = profiled(lambda: (torch.ones(3), time.sleep(0.05)))
    found = profile.to_dict()
    assert sum(op["seconds"] for op in found["ops"]) + found["unattributed_seconds"] == pytest.approx(
        profile.seconds
    )
    assert profile.bound == "overhead" and "Unattributed" in str(profile)
    assert json.loads(json.dumps(found, allow_nan=False)) == found


def test_a_figure_above_its_roof_is_not_clamped(machine):
    record = json.loads(machine.path.read_text())
    record.pop("checksum", None)
    for figure in record["compute"]["figures"]:
        figure.update({rate: figure[rate] / 1e4 for rate in ("p90", "median", "best")})
    machine.path.write_text(json.dumps(record))
    a = torch.randn(300, 300)
    profile = profiled(lambda: a @ a)
    assert one(profile, "mm").of_roof == one(profile, "mm").least_seconds / one(profile, "mm").seconds
    assert "Above its roof" in str(profile)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 5)), (2, 7, 20)),
        (nn.Sequential(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 2, 3, 2)), (2, 4, 9, 9)),
    ],
)
def test_dense_products_count_as_in_torchs_own_counter(model, shape):
    x = torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    ops = profiled(lambda: model(x).sum().backward()).ops
    assert sum(op.flops for op in ops if "mm" in op.op or "conv" in op.op) == counter.get_total_flops()
    assert {(op.module, op.phase) for op in ops if "mm" in op.op or "conv" in op.op} == {
        (f"Sequential.{at}", phase) for at in (0, len(model) - 1) for phase in ("forward", "backward")
    }
    with torch.inference_mode():
        inferred = profiled(lambda: model(x)).ops
    assert sum(op.flops for op in inferred) >= sum(
        op.flops for op in ops if op.phase == "forward" and op.op != "sum"
    )


def test_views_broadcasts_and_masks_count_only_what_they_touch():
    x, q, index = torch.randn(1000, 100), torch.randn(1, 2, 64, 8), torch.arange(10)
    row = x[0].expand(1000, 100)

    def run():
        x.t(), x.view(-1), x * row, torch.zeros_like(x), x.index_select(0, index)
        functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    profile = profiled(run)
    assert one(profile, ": view").bytes == one(profile, ": t").bytes == 0
    assert (one(profile, "mul").bytes, one(profile, "zeros_like").bytes) == (2 * x.nbytes + 400, x.nbytes)
    assert one(profile, "index_select").bytes == 2 * 4000 + 80
    assert one(profile, "attention").flops == 2 * (64 * 65 // 2) * 4 * 8


ZERO = torch.tensor(0.0)


@pytest.mark.parametrize(
    ("op", "call", "moved"),
    [
        ("index_fill_", lambda x, ids: x.index_fill_(0, ids, 1), 2 * 4000 + 80),
        ("scatter_", lambda x, ids: x.scatter_(1, ids[:, None], 1), 2 * 40 + 80),
        ("scatter_add_", lambda x, ids: x.scatter_add_(1, ids[:, None], x + 1), 3 * 40 + 80),
        ("index_put_", lambda x, ids: x.index_put_([ids], ZERO), 2 * 4000 + 80 + 4),
        ("index_put_", lambda x, ids: torch.ops.aten.index_put_(x, [None, ids], ZERO), 2 * 40_000 + 80 + 4),
        ("index_put_", lambda x, ids: x.__setitem__(torch.arange(1000) < 10, x[0] + 1), 2 * 4000 + 1400),
        (
            "add_",
            lambda x, ids: x.add_(torch.sparse_coo_tensor(ids[None], x[:10] * 2, x.shape)),
            3 * 4000 + 80,
        ),
        ("equal", lambda x, ids: torch.equal(x, x + 0), 800_000),
        ("bernoulli", lambda x, ids: torch.bernoulli(x), 800_000),
        ("randint_like", lambda x, ids: torch.randint_like(x, 5), 400_000),
        ("mm", lambda x, ids: x.to("meta") @ x.to("meta").t(), 0),
    ],
)
def test_ops_on_parts_of_a_tensor_count_those_parts(op, call, moved):
    x, ids = torch.rand(1000, 100), torch.arange(10)
    assert [each.bytes for each in profiled(lambda: call(x, ids)).ops if each.op == op] == [moved]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_complex_results_are_unchanged_and_their_products_count_fourfold(mode):
    c = torch.randn(8, 8, dtype=torch.cfloat)

    def run():
        return torch.linalg.pinv(c), torch.linalg.vecdot(c, c), torch.fft.hfft(c), c.conj() @ c

    with mode(), edgefuse.profile() as profile:
        found = run()
    torch.testing.assert_close(found, run())
    assert [op.flops for op in profile.ops if op.op == "mm"] == [8 * 8**3]


def test_a_long_time_after_the_last_step_is_pointed_out():
    with edgefuse.profile() as profile:
        for _ in range(3):
            profile.step()
        time.sleep(0.3)
    assert "after its last step" in str(profile)


def test_sparse_products_get_their_true_counts():
    matrix, x = csr(random_edges(3000, 3000, 40_000), 3000), torch.randn(3000, 24)
    graph, coo, entries = edgefuse.Graph.from_sparse(matrix), matrix.to_sparse_coo(), matrix._nnz()
    for call in (
        lambda: matrix @ x,
        lambda: torch.sparse.mm(coo, x),
        lambda: torch.sparse.mm(matrix, x, "sum"),
    ):
        assert max(op.flops for op in profiled(call).ops) == 2 * entries * 24
    ours = one(profiled(lambda: edgefuse.spmm(graph, x)), "weighted sum")
    assert (ours.flops, ours.bytes) == (2 * entries * 24, 2 * x.nbytes + 8 * entries + 4 * 3001)


def test_the_working_set_is_that_of_the_schedule():
    graph, x = edgefuse.Graph(torch.randint(40_000, (2, 2_000_000)), 40_000), torch.randn(40_000, 32)
    sets = {}
    for tile in (0, 4096):
        with edgefuse.configure(schedule=f"panel=32 tile={tile}"):
            op = one(profiled(lambda: edgefuse.spmm(graph, x)), "edgefuse sum")
        sets[tile] = op.roof, op.working_set
    assert sets[0] == ("gather", pytest.approx(x.nbytes, rel=0.15))
    assert sets[4096] == ("gather", pytest.approx(4096 * 128, rel=0.15))


def test_a_graph_with_communities_has_a_smaller_working_set():
    random = np.random.default_rng(0)
    inside = np.repeat(np.arange(100), 10_000) * 500 + random.integers(0, 500, 1_000_000)
    assert max(rows for _, rows in locality.tables(inside)) == pytest.approx(500, rel=0.25)
    assert locality.tables(random.permutation(inside))[1] == pytest.approx((0.95, 50_000), rel=0.1)
    assert locality.tables(np.arange(100_000)) == [(1, 1)]


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("kind", [GCN, GAT, EdgeConv])
def test_training_keeps_its_bits_and_its_fast_paths(kind, patched):
    model = nn.Sequential()
    model.body = EdgeConv(nn.Linear(32, 4), "sum") if kind is EdgeConv else kind(16, 32, 2, 4, dropout=0.5)
    model.forward = lambda *inputs: model.body(*inputs)
    inputs, twin = (torch.randn(600, 16), random_edges(600, 600, 9000)), copy.deepcopy(model.body)
    if patched:
        edgefuse.patch()
    torch.manual_seed(1)
    plain = train(twin, inputs, 4)
    torch.manual_seed(1)
    with edgefuse.profile() as profile:
        assert train(model, inputs, 4) == plain
    layer = "Sequential.body" + ("" if kind is EdgeConv else ".convs.1")
    sparse = (
        ("edgefuse message", "edgefuse norm", "edgefuse attention")
        if patched
        else ("scatter_add", "index_add", "gather")
    )
    assert {op.phase for op in profile.ops if op.module.startswith(layer) and op.op.startswith(sparse)} == {
        "forward",
        "backward",
    }
    assert any(op.module == "Adam" for op in profile.ops)
    assert profile.to_dict()["steps"] == 4 and not any("compiling" in op.op for op in profile.ops)
    assert all(entry.accelerated for entry in edgefuse.report().layers)


def test_figures_are_for_one_step_and_a_long_run_is_sampled():
    a = torch.ones(10, 10)
    with edgefuse.profile() as profile:
        for _ in range(3000):
            a @ a
            profile.step()
    assert (one(profile, "mm").calls, one(profile, "mm").flops) == pytest.approx((1, 2000))
    assert len(profile._session._recorded) <= 32


def test_a_compiled_model_still_compiles_once():
    graphs = []
    model = torch.compile(
        nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend=lambda g, _: graphs.append(g) or g
    )
    assert any("mm" in op.op for op in profiled(lambda: train(model, [torch.ones(3, 4)], 50)).ops)
    assert len(graphs) == 1


def test_a_collective_is_network_bound(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", collectives.loopback())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.ones(1000)
        op = one(profiled(lambda: dist.all_reduce(x)), "allreduce")
    finally:
        dist.destroy_process_group()
    assert (op.bound, op.bytes) == ("network", 4000)


def test_misuse_is_named_and_an_error_ends_the_recording():
    with pytest.raises(KeyError), edgefuse.profile() as profile:
        with pytest.raises(RuntimeError, match="cannot be nested"), edgefuse.profile():
            pass
        with pytest.raises(RuntimeError, match="once its `with` block has ended"):
            profile.to_dict()
        raise KeyError
    assert not torch._C._len_torch_dispatch_stack()
    assert "No torch op ran" in str(profiled(lambda: None))
    with pytest.raises(ValueError, match="memory_budget must be a size"):
        edgefuse.profile(memory_budget="plenty")


def test_the_page_holds_names_as_text_and_fetches_nothing(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>$x^$", nn.Linear(300, 300))
    profiled(lambda: model(torch.ones(300, 300))).save_html(tmp_path / "page.html", "<b>")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<svg" in page
    assert not any(part in page for part in ("<script", "<b>\n", "src=", 'href="http', "<h1><b>"))


@pytest.mark.slow
def test_the_command_runs_a_script_as_it_is(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\n"
        "print(sys.argv[1:])\nos.chdir('/')\nx = torch.ones(64, 64)\nx @ x\nsys.exit(3)\n"
    )
    run = python(
        "-m", "edgefuse", "profile", "--json", "-", "--html", "page.html", script, "--json", cwd=tmp_path
    )
    found = json.loads(run.stdout)
    assert (run.returncode, found["threads"]) == (3, 1)
    assert [op["flops"] for op in found["ops"] if op["name"] == "train.py:7: mm"] == [2 * 64**3]
    assert "['--json']" in run.stderr and "Unattributed" in run.stderr
    assert "train.py:7: mm" in (tmp_path / "page.html").read_text()
    assert "would overwrite" in python("-m", "edgefuse", "profile", "--json", script, script).stderr


def test_adams_step_and_negative_sampling_are_attributed():
    weight = torch.randn(1000, 20, requires_grad=True)
    optimiser = torch.optim.Adam([weight])
    with edgefuse.patch(), edgefuse.profile() as profile:
        for _ in range(3):
            weight[utils.negative_sampling(random_edges(1000, 1000, 500), 1000)].sum().backward()
            optimiser.step()
    ops = {op.op: op for op in profile.ops}
    assert (ops["edgefuse Adam step"].module, ops["edgefuse Adam step"].bytes) == ("Adam", 7 * weight.nbytes)
    assert "edgefuse sampling negative edges" in ops


def test_autocast_still_reaches_the_parts_of_an_op_in_inference_mode():
    rows, weight = torch.randn(2, 8, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        expected = torch.inner(rows, weight)
        with edgefuse.profile():
            found = torch.inner(rows, weight)
    assert expected.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
