import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from edgefuse.cli.script import huge_page_setting
from tests.support import python

RUN = ("-m", "edgefuse", "run")


def script(folder, text):
    path = folder / "app" / "train.py"
    path.parent.mkdir()
    path.write_text(textwrap.dedent(text))
    return path.relative_to(folder)


PROGRAMS = {
    "surroundings": """
        import os, sys, __main__
        print(sys.argv, __name__, __file__, __spec__, __package__, sys.path, os.getcwd())
        print(__main__.__dict__ is globals())
        print("torch" in sys.modules, input())
    """,
    "exit code": "raise SystemExit(7)",
    "exit message": "raise SystemExit('no data')",
    "exception": "def fail():\n    raise ValueError('no good')\nfail()",
    "end of input": "input(); input()",
    "syntax error": "def (",
    "workers": """
        import atexit, multiprocessing, pickle
        class Kept: pass
        def double(n): return 2 * n
        if __name__ == "__main__":
            atexit.register(lambda: print(len(pickle.dumps(Kept())) > 0))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """,
}


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_a_script_cannot_tell_it_from_python(tmp_path, text):
    arguments = (script(tmp_path, text), "--json", "--help", "--", "-x", "two words")
    plain, ours = (python(*command, *arguments, cwd=tmp_path, input="typed\n") for command in ((), RUN))
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr == plain.stderr + "edgefuse: no message-passing layer or sparse product has run\n"


def test_the_script_runs_patched_and_the_report_goes_to_stderr(tmp_path):
    text = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        from torch_geometric.nn import GCNConv
        os.chdir("app")
        print(GCNConv(4, 2)(torch.ones(3, 4), torch.tensor([[0], [1]])).shape, torch.get_num_threads())
    """
    run = python(*RUN, "--static-graphs", "--json", "report.json", script(tmp_path, text), cwd=tmp_path)
    assert (run.returncode, run.stdout) == (0, "torch.Size([3, 2]) 1\n"), run.stderr
    assert "1 of 1 accelerated" in run.stderr
    assert json.loads((tmp_path / "report.json").read_text())["layers"][0]["kind"] == "GCNConv(4, 2)"


@pytest.mark.slow
def test_edge_conv_pna_and_gcn_train_on_cora_with_stocks_losses(planetoid_root, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    arguments = (Path(__file__).with_name("train_on_real_graph.py"), planetoid_root, "Cora", 8, 256)
    runs = python(*arguments), python(*RUN, *arguments)
    assert "6 of 6 accelerated" in runs[1].stderr, runs[1].stderr  # three layers, encoder, dropout and Adam
    stock, ours = (json.loads(run.stdout) for run in runs)
    for name, losses in stock.items():
        assert ours[name] == pytest.approx(losses, abs=1e-4), name
        assert losses[-1] < 0.9 * losses[0]


def test_ctrl_c_ends_it_as_it_would_python(tmp_path):
    text = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        for _ in range(600):
            time.sleep(0.1)
    """
    command = [sys.executable, *RUN, script(tmp_path, text)]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt\nedgefuse: " in errors


def test_a_missing_script(tmp_path):
    run = python(*RUN, "absent.py", cwd=tmp_path)
    assert (run.returncode, "absent.py" in run.stderr, "Traceback" in run.stderr) == (2, True, False)


@pytest.mark.parametrize("given", [None, "0"])
def test_torch_is_asked_for_huge_pages_before_it_loads(given, tmp_path, monkeypatch):
    script = tmp_path / "show.py"
    script.write_text("import os, sys; print(os.environ.get('THP_MEM_ALLOC_ENABLE'), 'torch' in sys.modules)")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    if given:
        monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", given)
    expected = given or huge_page_setting().get("THP_MEM_ALLOC_ENABLE")
    assert python("-m", "edgefuse", "run", script).stdout == f"{expected} False\n"
