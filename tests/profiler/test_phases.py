"""The split of a whole run. Sleeps stand for work, so each phase has a least time that no machine can undercut."""

import json
import queue
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torch_geometric import loader as pyg_loader
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import edgefuse
from edgefuse.core.errors import CompileError
from edgefuse.jit.compiler import compiled
from edgefuse.profiler import trace
from edgefuse.profiler.recording import recorder
from edgefuse.profiler.timeline import stretches
from tests.support import python, random_edges

pytestmark = pytest.mark.usefixtures("machine")
NAP = 0.03
X = torch.ones(4, 8)


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return gradient, None


class Model(nn.Linear):
    def __init__(self, seconds=0):
        super().__init__(8, 8)
        self.seconds = seconds

    def forward(self, x):
        return Pause.apply(super().forward(x), self.seconds)


class Scorer(Model):
    pass


class SlowSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        time.sleep(NAP)


class Files(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, at):
        time.sleep(NAP)
        return X[0]


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(4):
            time.sleep(NAP)
            yield X[0]


def slow_collate(rows):
    time.sleep(NAP)
    return default_collate(rows)


def generated():
    for _ in range(4):
        time.sleep(NAP)
        yield X


def prefetched():
    batches = queue.Queue(1)
    threading.Thread(target=lambda: [batches.put(batch) for batch in generated()]).start()
    return (batches.get() for _ in range(4))


def train(model, optimiser, batches):
    for batch in batches:
        optimiser.zero_grad()
        model(batch).sum().backward()
        optimiser.step()


def trained(model):
    return model, torch.optim.SGD(model.parameters(), 0.1)


def split(profile):
    """The phases by name, after checking that they are the whole run."""
    phases = {phase.name: phase for phase in profile.phases}
    assert sum(phase.share for phase in phases.values()) == pytest.approx(1)
    tallies = profile._session.timeline.tallies.values()
    assert sum(each.seconds + each.overhead for each in tallies) == pytest.approx(profile._session.wall)
    assert profile.run_seconds == pytest.approx(sum(phase.seconds for phase in phases.values()))
    return phases


def holds(seconds, naps):
    """Sampling can move a few milliseconds at each end of a nap."""
    return seconds >= 0.6 * naps * NAP


def test_each_phase_gets_its_own_work():
    model = Model(NAP)
    optimiser = SlowSGD(model.parameters())
    with edgefuse.profile() as profile:
        time.sleep(4 * NAP)
        train(model, optimiser, DataLoader(Files()))
        with torch.no_grad():
            [model(X) for _ in range(4)]
    phases = split(profile)
    for name in ("start-up", "loading", "forward", "backward", "optimiser", "evaluation"):
        assert holds(phases[name].seconds, 4), name
        assert name in str(profile)
    assert phases["unexplained"].share < 0.05
    assert next(iter(phases["forward"].parts)) == next(iter(phases["evaluation"].parts)) == "Model"


@pytest.mark.parametrize(
    ("batches", "part", "naps"),
    [
        (lambda: DataLoader(Files()), "reading", 4),
        (lambda: DataLoader(Stream()), "reading", 4),
        (lambda: DataLoader(X, collate_fn=slow_collate), "collating", 4),
        (lambda: DataLoader(X, sampler=(0 for _ in generated())), "sampling", 4),
        (
            lambda: DataLoader(Files(), num_workers=1, multiprocessing_context="fork"),
            "waiting for workers",
            1,
        ),
        (generated, "reading", 3),  # what comes before the first backward is start-up
        (prefetched, "waiting for workers", 1),
    ],
)
def test_a_loaders_time_is_named_by_what_it_did(batches, part, naps):
    model, optimiser = trained(Model())
    with edgefuse.profile() as profile:
        train(model, optimiser, batches())
    assert holds(split(profile)["loading"].parts[part], naps)
    assert part in str(profile) and any(op.bound == "loading" for op in profile.ops)


def test_a_loop_that_is_itself_a_generator_is_no_loader():
    def steps():
        for _ in range(4):
            train(model, optimiser, [X])
            time.sleep(NAP)
            yield

    model, optimiser = trained(Model())
    with edgefuse.profile() as profile:
        list(steps())
    phases = split(profile)
    assert holds(phases["unexplained"].seconds, 4) and not phases["loading"].seconds


def test_pygs_loaders_are_split_and_keep_their_fast_paths():
    data = Data(x=torch.randn(5000, 64), edge_index=random_edges(5000, 5000, 100_000))
    graphs = [Data(x=X, edge_index=random_edges(4, 4, 6)) for _ in range(64)]
    model, optimiser = trained(GraphSAGE(64, 8, 2, dropout=0.5))
    with edgefuse.patch(), edgefuse.profile() as profile:
        list(pyg_loader.DataLoader(graphs, batch_size=16))
        for batch in pyg_loader.NeighborLoader(data, [10, 10], torch.arange(2048), batch_size=512):
            model(batch.x, batch.edge_index).sum().backward()
            optimiser.step()
    assert {op.module for op in profile.ops if op.phase == "loading"} == {"DataLoader", "NeighborLoader"}
    assert next(op for op in profile.ops if op.op == "edgefuse sampling neighbours").bytes
    entries = [entry for entry in edgefuse.report().layers if "SAGEConv" not in entry.name]
    assert len(entries) >= 3 and all(entry.accelerated and not entry.fallbacks for entry in entries)


def in_block(block):
    def validate(scorer):
        with block():
            scorer(X)

    return validate


def in_eval_mode(scorer):
    scorer.eval()
    scorer(X)
    scorer.train()


def with_forces(scorer):
    scorer.eval()
    x = X.clone().requires_grad_()
    torch.autograd.grad(scorer(x).sum(), x)
    scorer.train()


@pytest.mark.parametrize(
    "validate",
    [
        in_block(torch.no_grad),
        in_block(torch.inference_mode),
        in_block(lambda: torch.set_grad_enabled(False)),
        torch.no_grad()(lambda scorer: scorer(X)),
        torch.inference_mode()(lambda scorer: scorer(X)),
        in_eval_mode,
        with_forces,
    ],
)
def test_validation_is_evaluation_and_its_ops_are_shown(validate):
    model, optimiser = trained(Model())
    scorer = Scorer(2 * NAP)
    with edgefuse.profile() as profile:
        for _ in range(2):
            train(model, optimiser, [X] * 30)
            validate(scorer)
    assert holds(split(profile)["evaluation"].parts["Scorer"], 4)
    assert {op.phase for op in profile.ops if op.module == "Scorer"} == {"evaluation"}
    assert profile.seconds * 60 >= 4 * NAP and "Scorer" in str(profile)
    assert not torch._C._len_torch_dispatch_stack() and (X + 1).sum() == 64


def test_a_module_that_is_always_in_eval_mode_evaluates_unless_it_is_trained():
    model, optimiser = trained(Model(NAP).eval())
    scorer = Scorer(2 * NAP).eval()
    with edgefuse.profile() as profile:
        model.eval()
        for _ in range(2):
            train(model, optimiser, [X] * 2)
            scorer(X)
    phases = split(profile)
    assert holds(phases["forward"].parts["Model"], 4) and holds(phases["evaluation"].parts["Scorer"], 4)


def test_a_block_without_gradients_inside_a_module_is_forward():
    class Teacher(Model):
        def forward(self, x):
            with torch.no_grad():
                time.sleep(NAP)
            return super().forward(x)

    with edgefuse.profile() as profile:
        train(*trained(Teacher()), [X] * 4)
    phases = split(profile)
    assert holds(phases["forward"].seconds, 4) and not phases["evaluation"].seconds


def test_an_update_written_by_hand_is_the_optimiser():
    model = Model(NAP)
    with edgefuse.profile() as profile:
        for _ in range(4):
            model(X).sum().backward()
            with torch.no_grad():
                time.sleep(NAP)
                model.weight -= model.weight.grad
    phases = split(profile)
    assert all(holds(phases[name].seconds, 4) for name in ("forward", "backward", "optimiser"))
    assert not phases["evaluation"].seconds


def test_several_optimisers_and_accumulated_gradients():
    model = Model(NAP)
    optimisers = SlowSGD([model.weight]), SlowSGD([model.bias])
    with edgefuse.profile() as profile:
        for at in range(6):
            model(X).sum().backward()
            if at % 2:
                [optimiser.step() for optimiser in optimisers]
    phases = split(profile)
    assert all(holds(phases[name].seconds, 6) for name in ("forward", "backward", "optimiser"))
    assert profile.to_dict()["steps"] == 3
    assert next(op.calls for op in profile.ops if op.op == "addmm") == 2


def test_a_program_that_only_infers_is_evaluation_with_its_own_steps():
    model = Model(NAP)
    with edgefuse.profile() as profile, torch.inference_mode():
        for _ in range(4):
            model(X)
            profile.step()
    assert holds(split(profile)["evaluation"].seconds, 4)
    assert next(op.calls for op in profile.ops if op.op == "addmm") == 1


def test_other_work_is_named_by_its_line(tmp_path):
    class Large:
        def __reduce__(self):
            time.sleep(4 * NAP)
            return int, ()

    model, optimiser = trained(Model())
    with edgefuse.profile() as profile:
        train(model, optimiser, [X] * 3)
        time.sleep(4 * NAP)
        line = f"test_phases.py:{sys._getframe().f_lineno - 1}"
        torch.save(Large(), tmp_path / "model.pt")
        train(model, optimiser, [X] * 40)
    phases = split(profile)
    assert holds(phases["unexplained"].parts[line], 4) and holds(phases["saving"].seconds, 4)
    assert line in str(profile)


def test_compiling_is_start_up_whenever_it_happens():
    def slow_kernel(_):
        time.sleep(4 * NAP)
        raise RuntimeError("there is no need to finish")

    model, optimiser = trained(Model())
    with edgefuse.profile() as profile:
        train(model, optimiser, [X] * 3)
        with pytest.raises(CompileError, match="no need"):
            compiled(slow_kernel)
    assert holds(split(profile)["start-up"].parts["compiling"], 4)


def test_nothing_is_left_behind_even_after_an_error():
    def places():
        owners = (
            torch.no_grad,
            torch.inference_mode,
            DataLoader,
            nn.Module,
            torch.optim.Optimizer,
            torch.autograd,
        )
        return [dict(vars(owner)) for owner in owners], set(threading.enumerate())

    optimiser = trained(Model())[1]
    before = places()
    with pytest.raises(ZeroDivisionError), edgefuse.profile() as profile, torch.inference_mode():
        optimiser.step(lambda: 1 / 0)
    assert places() == before
    split(profile)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_blocks_without_gradients_still_compile_and_script():
    def function(x):
        with torch.no_grad():
            y = x + 1
        return x * y

    model = Model()
    with edgefuse.profile():
        scripted = torch.jit.script(function)
        traced = torch.compile(lambda x: (model.eval(), function(x))[1], backend="eager", fullgraph=True)
        assert torch.equal(scripted(X), 2 * X) and torch.equal(traced(X), 2 * X)
    torch.compiler.reset()


def slices_of(path):
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    return {
        name: [each for each in events if each["ph"] == "X" and each["tid"] == at]
        for at, name in tracks.items()
    }


def test_the_trace_nests_and_covers_the_run(tmp_path):
    model, optimiser = trained(Model(NAP))
    with edgefuse.profile() as profile:
        train(model, optimiser, DataLoader(Files()))
    profile.save_trace(tmp_path / "trace.json", 'a "title"')
    tracks = slices_of(tmp_path / "trace.json")
    for slices in tracks.values():
        ends = []
        for each in slices:
            ends = [end for end in ends if end > each["ts"]]
            assert each["ts"] + each["dur"] <= min(ends, default=float("inf"))
            ends.append(each["ts"] + each["dur"])
    phases = [each for each in tracks["Phases"] if each["cat"] == "phase"]
    assert sum(each["dur"] for each in phases) == pytest.approx(1e6 * profile._session.wall, abs=2)
    assert sum(each["name"] == "backward" for each in phases) == len(tracks["Steps"]) == 4
    product = next(each for each in tracks["Ops that were recorded"] if each["name"] == "Model: addmm")
    assert product["args"]["flops"] == 2 * 8 * 8


def test_a_full_trace_says_so_and_the_phases_stay_whole(tmp_path, monkeypatch):
    for module in (stretches, recorder, trace):
        monkeypatch.setattr(module, "MAX_KEPT", 10)
    with edgefuse.profile() as profile:
        train(*trained(Model()), [X] * 20)
    split(profile)
    profile.save_trace(tmp_path / "trace.json")
    tracks = slices_of(tmp_path / "trace.json")
    assert (
        tracks["Phases"][-1]["name"]
        == tracks["Ops that were recorded"][-1]["name"]
        == "not kept: the trace is full"
    )


@pytest.mark.slow
def test_the_command_counts_imports_and_writes_a_trace(tmp_path):
    (tmp_path / "main.py").write_text("import training\n")
    (tmp_path / "training.py").write_text(
        "import time, torch\nmodel = torch.nn.Linear(4, 4)\nfor _ in range(3):\n"
        "    model(torch.ones(4)).sum().backward()\n    time.sleep(0.1)\n"
    )
    run = python("-m", "edgefuse", "profile", "--json", "-", "--trace", "trace.json", "main.py", cwd=tmp_path)
    parts = {phase["name"]: phase["parts"] for phase in json.loads(run.stdout)["phases"]}
    assert parts["start-up"]["imports"] > 0 and parts["unexplained"]["training.py:5"] > 0.2
    assert slices_of(tmp_path / "trace.json")["Phases"][0]["name"] == "start-up"
    twice = python("-m", "edgefuse", "profile", "--json", "out", "--trace", "out", "main.py", cwd=tmp_path)
    assert "two outputs" in twice.stderr
