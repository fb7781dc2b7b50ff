"""A job resumes from its own checkpoints, and from no others."""

import math
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from edgefuse.distributed import partition, shard
from edgefuse.distributed.data.digests import sum_of_rows
from tests.distributed.scripts import Script, names_in, small_graph, uninterrupted

VERSION_1 = Path(__file__).parents[1] / "version_1"


def changed(**attributes):
    return small_graph().update(attributes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": changed(train_mask=small_graph().train_mask.roll(1))}, r"data\.train_mask differs"),
        ({"data": changed(x=small_graph().x.flip(1))}, r"data\.x differs"),
        ({"data": changed(edge_index=small_graph().edge_index.flip(0))}, r"data\.edge_index differs"),
        ({"data": changed(fold=2)}, r"data\.fold is new"),
        ({"hidden": 5}, r"its convs\.0\.bias is \[4\], and the model's \[5\]"),
        ({"kind": torch.optim.AdamW}, "the optimiser was Adam, and is now AdamW"),
        ({"lr": 0.01}, r"lr was 0\.05, and is now 0\.01"),
        ({"gamma": 0.9}, r"also\[0\]\.gamma was 0\.5, and is now 0\.9"),
        ({"gamma": None}, r"`also` was \[StepLR\], and is now \[\]"),
        ({"seed": 7}, "seed was 0, and is now 7"),
    ],
)
def test_another_job_is_refused_and_nothing_is_lost(options, cause, tmp_path):
    Script(tmp_path).run(2)
    with pytest.raises(ValueError, match=f"checkpoint of step 2: {cause}.*pass another folder"):
        Script(tmp_path, **options).start()
    assert Script(tmp_path).run(3) == [2]


@pytest.mark.parametrize("split", [torch.tensor, np.array, list, lambda ids: {"train": torch.tensor(ids)}])
def test_a_split_of_any_form_counts(split, tmp_path):
    Script(tmp_path, changed(split=split([1, 2, 3]))).run(1)
    assert Script(tmp_path, changed(split=split([1, 2, 3]))).run(2) == [1]
    with pytest.raises(ValueError, match=r"data\.split differs"):
        Script(tmp_path, changed(split=split([1, 2, 4]))).start()


def test_a_split_of_a_typed_graph_counts(tmp_path):
    def run(fold):
        data, model = HeteroData(), torch.nn.Linear(2, 1)
        data["paper"].x, data["paper"].train_mask = torch.ones(6, 2), torch.arange(6) % 2 == fold
        data["paper", "cites", "paper"].edge_index = torch.tensor([[0], [1]])
        with shard(data, model, torch.optim.SGD(model.parameters()), checkpoints=tmp_path) as job:
            job.step(lambda data: model(data["paper"].x).sum())

    run(0)
    with pytest.raises(ValueError, match=r"data\['paper'\]\.train_mask differs"):
        run(1)


def fold_outside_data(folder, fold, steps):
    script, is_test = Script(folder), torch.arange(40) % 5 == fold

    def loss(data, rows):
        return (script.model(data.x, data.edge_index) - data.y)[rows].square().mean()

    with script.start() as job:
        for _ in job.steps(steps):
            job.step(lambda data: loss(data, (~is_test).nonzero().flatten()))
        return job.evaluate(lambda data: loss(data, is_test).item())


@pytest.mark.filterwarnings("ignore:edgefuse. the checkpoint has no steps left")
def test_a_split_from_outside_the_data_counts(tmp_path):
    score = fold_outside_data(tmp_path, 0, 3)
    for steps in (3, 5):
        with pytest.raises(ValueError, match="another mask or index from outside"):
            fold_outside_data(tmp_path, 1, steps)
    with pytest.warns(RuntimeWarning, match="no steps left"):
        assert fold_outside_data(tmp_path, 0, 3) == score
    assert fold_outside_data(tmp_path, 0, 5) == fold_outside_data(None, 0, 5)


def test_a_later_loop_may_have_another_mask(tmp_path):
    fold_outside_data(tmp_path, 0, 3)
    script = Script(tmp_path)
    with script.start() as job, pytest.warns(RuntimeWarning, match="no steps left"):
        for _ in (*job.steps(3), *job.steps(4)):
            job.step(lambda data: script.model(data.x, data.edge_index)[torch.tensor([1, 2])].sum())
    assert job.steps_done == 4


def test_a_mask_that_is_drawn_for_each_step_is_no_split(tmp_path):
    for steps in (1, 4, 6):
        script = Script(tmp_path)
        with script.start() as job:
            for _ in job.steps(steps):
                rows = torch.rand(40) < 0.5
                job.step(
                    lambda data, rows=rows, model=script.model: model(data.x, data.edge_index)[rows].sum()
                )
        assert job.steps_done == steps


def test_a_partition_is_the_same_data_and_resuming_is_announced(tmp_path, capsys):
    partition(small_graph(), tmp_path / "pieces", 3)
    Script(tmp_path / "saved").run(3)
    assert "resuming" not in capsys.readouterr().err
    script = Script(tmp_path / "saved", tmp_path / "pieces")
    assert script.run(5) == [3, 4] and script.weights() == pytest.approx(uninterrupted(5), abs=1e-5)
    assert f"resuming at step 3 from the checkpoint {tmp_path}/saved/step-00000003" in capsys.readouterr().err


def test_the_digest_that_checkpoints_store_stays_the_same():
    def mixed(value):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    rows, ids = [[5, 6], [7, 8]], [3, 0]
    hashes = [
        mixed((row[0] * (mixed(1) | 1) + row[1] * (mixed(2) | 1) + mixed(at + 1)) % 2**64)
        for row, at in zip(rows, ids, strict=True)
    ]
    assert sum_of_rows(torch.tensor(rows, dtype=torch.int32), torch.tensor(ids)) == sum(hashes) % 2**64


def test_only_the_same_optimiser_may_come_with_the_last_settings(tmp_path):
    script = Script(tmp_path, gamma=None)
    script.run(2, lambda *_: script.optimiser.param_groups[0].update(lr=0.005))
    assert script.run(3) == [2]
    with pytest.raises(ValueError, match=r"lr was 0\.05, and is now 0\.005"):
        Script(tmp_path, gamma=None, lr=0.005).start()
    assert Script(tmp_path, gamma=None).run(4) == [3]


@pytest.mark.parametrize("source", ["old", "old/step-00000002.safetensors"])
def test_a_warm_start_takes_only_the_weights(source, tmp_path):
    Script(tmp_path / "old").run(2)
    options = {"data": changed(fold=1), "lr": 0.3, "warm_start": tmp_path / source}
    script = Script(tmp_path / "new", **options)
    with script.start() as job:
        assert (job.steps_done, script.optimiser.param_groups[0]["lr"]) == (0, 0.3)
        assert script.weights() == uninterrupted(2) and not script.optimiser.state
    assert script.run(1) == [0] and Script(tmp_path / "new", **options).run(2) == [1]
    with pytest.raises(FileNotFoundError, match="warm_start must be"):
        Script(None, warm_start=tmp_path / "nothing").start()


def test_a_job_without_an_optimiser_only_reads(tmp_path):
    reader = Script(None)
    Script(tmp_path).run(2)
    with (
        Script(tmp_path).start(),
        pytest.warns(RuntimeWarning, match=r"trained on other data: data\.fold"),
        shard(changed(fold=1), reader.model, checkpoints=tmp_path) as job,
        pytest.raises(RuntimeError, match="only reads"),
    ):
        job.save()
    assert reader.weights() == uninterrupted(2)


@pytest.mark.parametrize("spoilt", ["weights", "moments"])
def test_a_run_that_diverges_keeps_its_finite_checkpoints(spoilt, tmp_path):
    script = Script(tmp_path, checkpoint_every=1)

    def diverge(place, step):
        bias = script.model.convs[0].bias
        if (place, step) == ("end", 3):
            (bias.data if spoilt == "weights" else script.optimiser.state[bias]["exp_avg_sq"]).fill_(math.inf)

    with pytest.warns(RuntimeWarning, match="training has diverged"):
        script.run(8, diverge)
    assert names_in(tmp_path) == [
        *(f"nonfinite-step-0000000{step}" for step in (6, 7, 8)),
        *(f"step-0000000{step}" for step in (1, 2, 3)),
    ]
    again = Script(tmp_path)
    with pytest.warns(RuntimeWarning, match="passing over .*nonfinite-step-00000008"):
        assert again.run(5) == [3, 4] and again.weights() == uninterrupted(5)


def test_a_buffer_that_begins_infinite_is_no_divergence(tmp_path):
    script = Script(tmp_path)
    script.model.register_buffer("lowest", torch.tensor(math.inf))
    script.run(1)
    assert names_in(tmp_path) == ["step-00000001"]


def test_version_1_resumes_from_before_it_diverged(tmp_path, capsys):
    shutil.copytree(VERSION_1 / "diverged", tmp_path, dirs_exist_ok=True)  # steps 4 and 6 hold NaN
    script = Script(tmp_path)
    with pytest.warns(RuntimeWarning, match="passing over .*step-00000006") as warned:
        assert script.run(7) == [2, 3, 4, 5, 6]
    assert len(warned) == 1 and "It has version 1" in capsys.readouterr().err
    assert script.weights() == pytest.approx(uninterrupted(7), abs=1e-5)
    assert "step-00000002" in names_in(tmp_path)
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match="lr was"):
        Script(tmp_path, lr=0.01).start()


def test_version_1_is_checked_as_far_as_it_can_be(tmp_path):
    shutil.copy(VERSION_1 / "diverged/step-00000002.safetensors", tmp_path)
    with pytest.raises(ValueError, match="its optimiser was not SGD"):
        Script(tmp_path, kind=torch.optim.SGD).start()
    with pytest.warns(RuntimeWarning, match=r"initial_lr was 0\.05, and is now 0\.01"):
        Script(tmp_path, lr=0.01).start().close()
