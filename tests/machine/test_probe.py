import csv
import json
import socket

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from edgefuse.cli.app import app
from edgefuse.jit.compiler import assembly
from edgefuse.jit.target import Target
from edgefuse.machine import collectives, loops, probe, stored, sweep
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Figure, Key
from edgefuse.machine.roofs import Roofs
from tests import machines
from tests.support import python

CPU = torch.device("cpu")
SMALL = ("--sizes", "16KiB,64KiB", "--widths", "16", "--shapes", "32x16x8", "--seconds", "0")


def command(*arguments):
    return CliRunner().invoke(app, ["probe", *map(str, arguments)])


@pytest.mark.slow
def test_every_family_is_printed_stored_and_written_as_csv(tmp_path):
    run = python("-m", "edgefuse", "probe", *SMALL, "--workers", 3, "--json", "--csv", tmp_path / "out.csv")
    record = json.loads(run.stdout)
    figures = [(family, figure) for family in sweep.FAMILIES for figure in record[family]["figures"]]
    assert {family for family, _ in figures} == set(sweep.FAMILIES)
    for _, figure in figures:
        assert 0 < figure["p90"] <= figure["median"] <= figure["best"]
        assert figure["unit"] and figure["spread"] >= 0 and figure["samples"] >= 3
    factors = {
        (f["name"], round(f["bus_bandwidth"] / f["algorithm_bandwidth"], 3))
        for f in record["collectives"]["figures"]
    }
    thirds = {(name, 0.667) for name in ("all_gather", "reduce_scatter", "all_to_all")}
    assert factors == {("all_reduce", 1.333), ("point_to_point", 1), *thirds}
    assert ("too noisy" in run.stderr) == record["noisy"]
    with open(tmp_path / "out.csv") as file:
        assert [(row["family"], float(row["median"])) for row in csv.DictReader(file)] == [
            (family, figure["median"]) for family, figure in figures
        ]
    profile = stored.load(record["machine"])
    assert len(profile.figures) == len(figures)
    assert not profile.measured  # a sweep is no base for roofs


@pytest.mark.slow
def test_under_torchrun_the_collectives_run_on_its_workers():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    )
    run = python(
        *launcher, "-m", "edgefuse", "probe", "--family", "collectives", "--workers", 5, *SMALL, "--json"
    )
    assert {figure["workers"] for figure in json.loads(run.stdout)["collectives"]["figures"]} == {2}


def test_a_collective_that_gives_a_wrong_result_is_an_error(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", collectives.loopback())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(dist, "all_to_all_single", lambda out, x: out.copy_(x.roll(1)))
        with pytest.raises(RuntimeError, match="all_to_all of 1024 bytes gave a wrong result"):
            collectives.measure([1024], 0, CPU)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sweep_from_a_file_under_flags(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("EDGEFUSE_BACKEND", backend)
    path = tmp_path / "sweep.toml"
    path.write_text(
        'families = ["gather", "memory"]\r\nsizes = "4KiB..16KiB"\r\nwidths = [8]\r\nseconds = 0', "utf-8-sig"
    )
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    record = json.loads(command("--sweep", path, "--widths", "5,20", "--json").stdout)
    assert {(f["bytes"], f["width"]) for f in record["gather"]["figures"]} == {
        (size, width) for size in (4096, 8192, 16384) for width in (5, 20)
    }
    assert "compute" not in record
    assert record["machine"]["loops"] == ("ours" if backend == "cpu" else "torch")
    assert "16 KiB" in command("--sweep", path).stdout
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--family", "disk"), "there is no family 'disk'"),
        (("--sizes", "lots"), "must be a size such as"),
        (("--sizes", "8MiB..1MiB"), "sizes must rise"),
        (("--sizes", "900TB"), "over half of"),
        (("--shapes", "4x4"), "rows, depth and width"),
        (("--widths", "0"), "from 1 to 1024"),
        (("--workers", "1"), "from 2 to 256"),
        (("--seconds", "nan"), "seconds must be"),
        (("--device", "abacus"), "'abacus' cannot be used"),
        (("--device", "meta"), "'meta' cannot be used"),
        (("--sweep", __file__), "neither TOML nor"),
    ],
)
def test_bad_requests_name_the_cause(arguments, message):
    run = command(*arguments)
    assert run.exit_code == 1 and message in run.stderr and not run.stdout


def test_the_loops_do_the_work_that_is_counted():
    bench, x = Bench(CPU, 1 << 20), torch.arange(1024, dtype=torch.int32)
    bench.launch((loops.stream, "copy", False), 2, x=x.data_ptr(), count=256, repeats=1)
    assert x.view(4, 256)[:, -1].tolist() == [255, 255, 767, 767]

    start, result = (end.zero_().view(torch.float32) for end in bench._accumulators.values())
    table, rows = torch.rand(50, 20), torch.randint(50, (64 + 8,), dtype=torch.int32)
    bench.launch((loops.gather, 20, 8), 1, table=table.data_ptr(), rows=rows.data_ptr(), count=64)
    assert result.sum().item() == pytest.approx(table[rows[:64]].sum().item())

    start[loops.CHAINS : loops.CHAINS + 2] = 1
    bench.launch((loops.fma, "float32"), 1, repeats=5)
    assert result[0] == 5 * loops.CHAINS * loops.UNROLLED
    text = assembly(
        Target("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx", "avx2", "fma"})), loops.fma, "float32"
    )
    assert text.count("vfmadd") == loops.CHAINS * loops.UNROLLED


def test_a_figure_holds_median_p90_and_spread_and_a_wide_spread_is_noise():
    figure = Figure.of(Key("memory", "read", bytes=1), "GB/s", 60e9, range(1, 12))
    assert (figure.median, figure.p90, figure.best, figure.spread) == (10, 6, 60, 5 / 6)
    profile = stored.MachineProfile({}, {figure.key: figure})
    assert profile.to_dict()["noisy"]
    profile.add([Figure.of(figure.key, "GB/s", 1, [1, 1.01, 1.02])])
    assert not profile.to_dict()["noisy"]


def test_probing_a_family_afresh_drops_what_was_measured_on_demand():
    def profile_of(*keys, whole=()):
        profile = stored.MachineProfile({"name": "made up"})
        profile.add([Figure.of(key, "GB/s", 1, [1]) for key in keys], whole)
        return profile

    step, call, read = Key("compute", "plan step"), Key("compute", "call"), Key("memory", "read")
    probe.store(profile_of(step, read))
    assert set(probe.store(profile_of(call), afresh=True).figures) == {step, read, call}
    assert set(probe.store(profile_of(call, whole=["compute"]), afresh=True).figures) == {read, call}


def test_a_profile_of_version_1_opens_whole(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(machines.SAMPLE.parents[1]))
    record = json.loads(machines.SAMPLE.read_text())
    profile = stored.load(record["machine"])
    record["memory"]["levels"] = profile.levels  # which follow from the figures and this system's caches
    assert profile.to_dict() == record
    best = max(f["best"] for f in record["compute"]["figures"] if f.get("dtype") == "float32")
    assert Roofs(profile).flops("float32") == best * 1e9


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:500],
        lambda text: text.replace('"best":', '"best": 0, "was":'),
        lambda text: text.replace('"figures": [', '"figures": [7,'),
        lambda text: text.replace('"name": "update"', '"name": "other"'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the machine profile .* is damaged")
def test_a_damaged_profile_is_measured_anew(damage):
    profile = machines.install()
    profile.path.write_text(damage(profile.path.read_text()))
    assert "memory" not in stored.load(profile.identity).measured


def test_a_partial_probe_keeps_the_other_figures():
    before = machines.install()
    after = probe.store(probe.probe(sweep.Sweep(("gather",), (4096,), (7,), seconds=0), CPU))
    assert before.figures.items() < after.figures.items()
    assert stored.load(before.identity) == after
