"""Real processes, revisions and packages. The workloads bring a clock of their own, so no test depends on time."""

import contextlib
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

WORK = """
import os, random, time

now = 0.0
time.perf_counter = lambda: now

def work(size):
    global now
    {setup}
    now += size * {cost} * random.uniform(0.99, 1.01)
"""
QUICK = ("--workload", "work.py:work", "--sizes", "1,2", "--rounds", 4, "--json")


def write(cost, setup="pass"):
    Path("work.py").write_text(WORK.format(cost=cost, setup=setup))


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_one_setting_among_several(regress):
    write("(2 if os.environ.get('ZETA') else 1)", "os.environ.get('ALPHA')")
    settings = ("--after-env", "ALPHA=1", "--after-env", "OMP_NUM_THREADS=1", "--after-env", "ZETA=yes")
    done = regress("investigate", *settings, *QUICK)
    assert (done.exit_code, done.found["cause"]["status"]) == (1, "confirmed")
    assert done.found["cause"]["fix"] == "unset ZETA"
    assert done.found["change"]["ratio"] == pytest.approx(2, rel=0.05)


def test_a_noisy_trial_is_repeated(regress):
    setup = "runs = open('runs', 'a'); runs.write('x'); runs.close(); run = os.path.getsize('runs')"
    write("(2 if os.environ.get('ZETA') else 1) * (50 if 20 < run < 23 else 1)", setup)  # in the first trial
    cause = regress("investigate", "--after-env", "ZETA=1", "--after-env", "ALPHA=1", *QUICK).found["cause"]
    assert (cause["fix"], cause["status"]) == ("unset ZETA", "confirmed")
    assert Path("runs").stat().st_size == (2 + 16) + (2 + 8) + (2 + 16)


def test_a_cause_that_no_single_change_undoes_is_only_suspected(regress):
    write("(2 if os.environ.get('ONE') or os.environ.get('TWO') else 1)")
    cause = regress("investigate", "--after-env", "ONE=1", "--after-env", "TWO=1", *QUICK).found["cause"]
    assert cause["status"] == "suspected"
    assert len(cause["trials"]) == 2


@pytest.mark.parametrize(("culprit", "broken"), [(1, None), (11, 8), (6, 5)])
@pytest.mark.slow
def test_one_commit_among_sixteen_and_the_checkout_is_untouched(regress, culprit, broken):
    git("init", "-q")
    for number in range(17):
        write("1 / 0" if number == broken else 1.3 if number >= culprit else 1, f"number = {number}")
        git("add", "work.py")
        git("commit", "-qm", f"change {number}")
    write(5)  # work that is not committed
    before = contents(".")
    cause = regress("investigate", "--before-rev", "HEAD~16", *QUICK).found["cause"]
    assert contents(".") == before
    assert cause["name"].endswith(f"(change {culprit})")
    assert cause["name"].count("commit") == 1 + (broken == culprit - 1)
    assert cause["status"] == ("suspected" if broken == culprit - 1 else "confirmed")
    assert "work.py" in cause["look"][0]


def test_a_branch_that_lacks_a_gain(regress):
    git("init", "-q", "-b", "main")
    for branch, name, cost in [
        ("main", "root", 2),
        ("fast", "gain", 1),
        ("fast", "more", 1),
        ("main", "last", 2),
    ]:
        if name != "root":
            git("switch", "-q", *(["-c"] if name == "gain" else []), branch)
        write(cost, f"name = {name!r}")
        git("add", "work.py")
        git("commit", "-qm", name)
    cause = regress("investigate", "--before-rev", "fast", *QUICK).found["cause"]
    assert cause["name"].startswith("the lack of commit")
    assert (cause["name"][-6:], cause["status"]) == ("(gain)", "confirmed")


def test_a_value_that_the_user_did_not_type_is_not_shown(regress, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "opensesame")
    write("(2 if os.environ['API_TOKEN'] == 'x' else 1)")
    done = regress("investigate", "--after-env", "API_TOKEN=x", *QUICK)
    assert done.found["cause"]["fix"] == "give API_TOKEN its former value"
    assert "opensesame" not in done.output


@pytest.mark.parametrize("fork", ["--fork", "--no-fork"])
def test_workers_that_a_workload_leaves_are_ended(regress, fork):
    write(1, "print(os.fork() or time.sleep(100) or os._exit(0), file=open('pids', 'a'), flush=True)")
    assert regress("record", "out.json", fork, *QUICK).exit_code == 0
    pids = Path("pids").read_text().split()
    assert len(pids) == 9
    deadline = time.monotonic() + 10
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(int(pid))
            # A killed process runs until the system has freed its memory. One that was missed is asleep.
            while worker.status() == psutil.STATUS_RUNNING and time.monotonic() < deadline:
                time.sleep(0.01)
            assert worker.status() == psutil.STATUS_ZOMBIE


def two_interpreters(slower, tied=()):
    """Each has its own version of two packages. On a `tied` side, the slower one runs in no other interpreter."""
    for side, version in (("old", 1), ("new", 2)):
        venv.create(side, symlinks=True)
        site = Path(side, f"lib/python3.{sys.version_info.minor}/site-packages")
        for name in ("harmless", slower):
            tie = f"import sys; assert sys.prefix.endswith({side!r})" * (side in tied and name == slower)
            site.joinpath(f"{name}.py").write_text(f"COST = {version}\n{tie}")
            (info := site / f"{name}-{version}.0.dist-info").mkdir()
            info.joinpath("METADATA").write_text(f"Name: {name}\nVersion: {version}.0\n")
            info.joinpath("RECORD").write_text(f"{name}.py,,\n")
    write(f"{slower}.COST", f"import harmless, {slower}")
    return "--before-python", "old/bin/python", "--after-python", "new/bin/python"


@pytest.mark.parametrize(("tied", "trial"), [((), "undoing slower"), (["old"], "changing only slower")])
def test_one_package_between_two_interpreters(regress, tied, trial):
    pythons, before = two_interpreters("slower", tied), contents(".")
    cause = regress("investigate", *pythons, *QUICK).found["cause"]
    assert (cause["fix"], cause["status"]) == ("pin slower==1.0", "confirmed")
    assert cause["trials"][-1].startswith(trial)
    assert contents(".") == before


def test_a_likely_package_that_cannot_be_moved_leaves_the_interpreter(regress):
    cause = regress("investigate", *two_interpreters("threads", ["old", "new"]), *QUICK).found["cause"]
    assert cause["name"].startswith("the interpreter")
    assert ["does not run" in trial for trial in cause["trials"]] == [True, True, False]
    assert "harmless" not in str(cause["trials"])


def test_generated_modules_are_no_suspects(regress):
    made = "open(os.environ['TMPDIR'] + '/made.py', 'w').close()"
    write(1, f"{made}; import sys; sys.path.append(os.environ['TMPDIR']); import made")
    sources = regress("record", "a.json", *QUICK).found["sources"]
    assert sources and "made" not in sources


def test_the_same_environment_twice_has_no_cause(regress):
    write(1)
    done = regress("investigate", "--save", "kept", *QUICK)
    assert (done.exit_code, done.found["verdict"], done.found["cause"]) == (0, "no change", None)
    assert regress("compare", "kept/before.json", "kept/after.json").exit_code == 0


@pytest.mark.parametrize("fork", ["--fork", "--no-fork"])
def test_each_run_is_cold_unless_asked(regress, fork):
    write(
        "(1 if was else 9)", "was = os.path.exists(at := os.environ['TMPDIR'] + '/kept'); was or os.mkdir(at)"
    )
    for name, flags, seconds in (("cold.json", (), 9), ("warm.json", ("--warm",), 1)):
        samples = regress("record", name, fork, *flags, *QUICK).found["samples"]
        assert [round(each["wall"]["other"] / each["size"]) for each in samples] == [seconds] * 8
    assert regress("compare", "cold.json", "warm.json", "--json").found["reason"] == "cache state"


def test_secrets_stay_out_of_a_record(regress, monkeypatch):
    for name in ("TORCH_HUB_TOKEN", "DATABASE_URL", "UNREAD"):
        monkeypatch.setenv(name, "opensesame")
    write(1, "return lambda: os.environ['DATABASE_URL']")
    assert "DATABASE_URL" in regress("record", "out.json", *QUICK).found["settings"]
    assert "opensesame" not in Path("out.json").read_text()
    assert os.getcwd() not in Path("out.json").read_text()


@pytest.mark.parametrize(
    ("setup", "arguments", "said"),
    [
        ("1 / 0", (), "ZeroDivisionError"),
        ("os._exit(7)", (), "status 7"),
        ("os._exit(0)", (), "status 0"),
        ("os._exit(7)", ("--no-fork",), "status 7"),
        ("pass", ("--workload", "work.py:absent"), "absent"),
        ("pass", ("--workload", "absent.py:work"), "does not exist"),
        ("pass", ("--python", "absent"), "not a program"),
    ],
)
def test_a_failure_is_explained_and_keeps_the_old_record(regress, setup, arguments, said):
    write(1, setup)
    Path("out.json").write_text(
        old := Path(__file__).with_name("version_1").joinpath("before.json").read_text()
    )
    done = regress("record", "out.json", *QUICK, *arguments)
    assert (done.exit_code, Path("out.json").read_text()) == (2, old)
    assert said in done.stderr
