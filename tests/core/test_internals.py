"""A release of torch or PyG may drop any private name."""

import ast
import importlib
import json
import sys
from pathlib import Path

import pytest

import edgefuse
from edgefuse.core import internals
from tests.support import python

SOURCE = Path(edgefuse.__file__).parent
# Private names of Python's own, which its documentation or long custom keeps.
PYTHONS = {
    "_getframe",
    "_current_frames",
    "_exit",
    "_replace",
    "_asdict",
    "_fields",
    "_target",
    "_find_and_load",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_every_name_exists_in_this_stack():
    assert [name.path for name in internals.NAMES if not name.exists] == []


def test_the_source_uses_no_private_name_that_is_not_declared():
    trees = {path: ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
    known = (
        PYTHONS
        | {"_rematerialised"}
        | {name.path.replace(":", ".").rpartition(".")[2] for name in internals.NAMES}
    )
    used = set()
    for path, tree in trees.items():
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                    known.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    known.add(name)
                case ast.Attribute(attr=name):
                    used.add((name, path.name))
                case ast.ImportFrom(str(module), aliases) if not module.startswith("edgefuse"):
                    used |= {(name, path.name) for name in (*module.split("."), *(a.name for a in aliases))}
                case ast.Import(aliases):
                    used |= {(name, path.name) for alias in aliases for name in alias.name.split(".")}
    assert sorted((name, file) for name, file in used if is_private(name) and name not in known) == []


@pytest.mark.skipif(sys.platform != "linux", reason="each name is hidden in a forked child")
@pytest.mark.parametrize("options", [[], pytest.param(["--cold"], marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_missing_name_turns_its_feature_off_and_says_so_once(options):
    run = python(Path(__file__).with_name("hidden_names.py"), *options, timeout=1200)
    importlib.import_module("torch_geometric")  # whose version the messages name
    outcomes = {}
    for line in run.stdout.splitlines():
        outcomes |= json.loads(line)
    assert list(outcomes) == [name.path for name in internals.NAMES], run.stderr
    assert not (crashes := {path: said["crash"] for path, said in outcomes.items() if "crash" in said}), (
        crashes
    )
    for name in internals.NAMES:
        warned, refused = outcomes[name.path]["warnings"], outcomes[name.path]["refusals"]
        assert len(warned) <= 1, warned
        assert all(name.absence() in message for message in warned + refused)
        if {internals.KERNELS, internals.PATCH, internals.LAZY, internals.DROPOUT} & set(name.features):
            assert warned, name.path
        elif options and name.features != (internals.RECYCLING,):
            assert warned or refused, name.path
