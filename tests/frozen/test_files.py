import copy
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import edgefuse
from edgefuse.frozen import file
from edgefuse.jit import launch

SAMPLE = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def sample():
    """A plan of `models.mixed`, an input, and the result when it was saved."""
    arrays = np.load(SAMPLE / "run.npz")
    return edgefuse.load_plan(SAMPLE / "plan.safetensors"), *(
        torch.from_numpy(arrays[name]) for name in ("x", "out")
    )


def rewritten(change):
    """The sample, changed, with a digest that is right again."""
    with safetensors.safe_open(SAMPLE / "plan.safetensors", "np") as opened:
        arrays, metadata = {name: opened.get_tensor(name) for name in opened.keys()}, opened.metadata()  # noqa: SIM118
    body = json.loads(metadata["plan"])
    change(body, arrays)
    text = json.dumps(body)
    return safetensors.numpy.save(arrays, metadata | {"plan": text, "sha256": file._digest(text, arrays)})


def test_a_plan_of_version_1_gives_its_bits_on_this_cpu_and_through_every_copy(sample, tmp_path):
    plan, x, out = sample
    plan.save(tmp_path / "again")
    for each in (
        plan,
        edgefuse.load_plan(tmp_path / "again"),
        copy.deepcopy(plan),
        pickle.loads(pickle.dumps(plan)),
    ):
        assert torch.equal(each(x), out)


def test_the_bits_do_not_depend_on_the_vector_width(sample):
    from tests.support import python

    script = (
        "import dataclasses, hashlib, numpy, torch\nfrom edgefuse.jit import target\n"
        "narrow = dataclasses.replace(target.host(), features=target.host().features)\n"
        "vars(narrow)['vector_bytes'] = 16 if narrow.vector_bytes > 16 else 32\ntarget.host = lambda: narrow\n"
        "import edgefuse\nx = torch.from_numpy(numpy.load('run.npz')['x'])\n"
        "print(edgefuse.load_plan('plan.safetensors')(x).numpy().tobytes().hex())\n"
    )
    run = python("-c", script, cwd=SAMPLE)
    assert run.stdout.strip() == sample[2].numpy().tobytes().hex(), run.stderr


def test_a_failed_save_leaves_the_old_file(sample, tmp_path, monkeypatch):
    (folder := tmp_path / "plans").mkdir()
    (path := folder / "plan").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="plans/plan"):
        sample[0].save(path)
    assert [each.read_text() for each in folder.iterdir()] == ["old"]


def test_any_damage_is_refused_before_a_kernel_runs(tmp_path, monkeypatch):
    data, draw = (SAMPLE / "plan.safetensors").read_bytes(), random.Random(0)
    monkeypatch.setattr(launch.Kernel, "launch", lambda *_: pytest.fail("a kernel ran"))
    damaged = [
        b"",
        data[:5],
        data[:200],
        data[:-1],
        data + b"x",
        pickle.dumps(print),
        safetensors.numpy.save({}),
    ]
    for at in draw.sample(range(len(data)), 300):
        damaged.append(data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :])
    for each in damaged:
        (tmp_path / "plan").write_bytes(each)
        with pytest.raises(ValueError, match="plan (is|has) "):
            edgefuse.load_plan(tmp_path / "plan")
    with pytest.raises(ValueError, match="has version '3'"):
        file.from_bytes(data.replace(b'"version":"1"', b'"version":"3"'))


def sparse(body):
    return next(step for step in body["steps"] if step["kind"] == "sparse")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body, arrays: arrays["edges 0"].__setitem__((0, 3), 70), "edge 3 has source node 70"),
        (lambda body, arrays: arrays["edges 0"].__setitem__((1, 0), -1), "target node -1"),
        (lambda body, arrays: arrays.pop("edges 1"), "it lacks 'edges 1'"),
        (
            lambda body, arrays: arrays.update({"constant 1": arrays["constant 1"][1:]}),
            "constant 1 has the wrong shape",
        ),
        (lambda body, arrays: body["graphs"][0].__setitem__(0, 71), "wrong number of rows"),
        (lambda body, arrays: body["graphs"][0].__setitem__(1, 1 << 45), "more memory"),
        (lambda body, arrays: body["steps"].reverse(), "which nothing has written"),
        (lambda body, arrays: body["steps"][0]["inputs"][0].__setitem__(1, 1), "reads past a row"),
        (lambda body, arrays: sparse(body).update(heads=4), "wrong width"),
        (
            lambda body, arrays: sparse(body)["program"].update(message=["system", ["const", "0x0"]]),
            "not an expression",
        ),
        (lambda body, arrays: body.update(output_shape=[70, 8]), "is not its shape"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_cause(change, message):
    with pytest.raises(ValueError, match=f"is inconsistent: .*{message}"):
        file.from_bytes(rewritten(change))


def test_no_size_can_change_without_notice():
    def sizes(tree, path=()):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
        return (
            [path]
            if type(tree) is int
            else [found for key, part in items for found in sizes(part, (*path, key))]
        )

    original = {}
    rewritten(lambda body, _: original.update(body))

    def enlarge(body, _):
        *parents, last = path
        for key in parents:
            body = body[key]
        body[last] += 1000

    for path in sizes(original):
        step = path[0] == "steps" and path[-1] in ("heads", "width")
        try:
            file.from_bytes(rewritten(enlarge))
        except ValueError:
            continue
        assert step and original["steps"][path[1]]["kind"] in ("product", "join"), path  # which use neither
