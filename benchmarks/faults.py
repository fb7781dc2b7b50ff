"""Three workers in network namespaces meet faults, and must name them and end on the fault-free losses. It needs root.

Signals, tc and nftables make the real faults. Bit flips come from the drills.
"""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch_geometric.data import Data

from benchmarks import models, namespaces, results
from edgefuse.distributed import shard
from edgefuse.distributed.faults import Fault
from edgefuse.graph.generators import communities


class Case(NamedTuple):
    fault: str  # the fault and the verdict that the job must log
    verdict: str
    drill: str | None = None  # None for a real fault
    is_link: bool = False


FAULTS = {
    "SIGKILL": Case("dead worker", "permanent"),
    "SIGSTOP": Case("unresponsive worker", "permanent"),
    "stopped 85% of the time": Case("slow worker", "permanent"),
    "link dropped by nftables": Case("cut link", "permanent", is_link=True),
    "link at 10 Mbit/s by tc": Case("slow link", "permanent", is_link=True),
    "one flip in a message": Case("corrupt link", "transient", "corrupt times=1", is_link=True),
    "flips in every message": Case("corrupt link", "permanent", "corrupt", is_link=True),
    "one flip in a kernel": Case("wrong results", "transient", "flip times=1"),
    "flips in every kernel": Case("wrong results", "permanent", "flip"),
    "one flip in the weights": Case("wrong weights", "transient", "weights"),
    "the model's own NaN": Case("NaN", "model"),
}
_WORKERS, _STEPS = 3, 50
_CONTEXT = multiprocessing.get_context("forkserver")


def _train(hosts: namespaces.Hosts, rank: int, job: dict[str, Any], pipe: Any) -> None:
    hosts.enter(rank)
    os.environ |= {
        "RANK": str(rank),
        "WORLD_SIZE": str(_WORKERS),
        "MASTER_ADDR": hosts.address(0),
        "MASTER_PORT": "29500",
    }
    os.environ |= {
        "EDGEFUSE_CACHE_DIR": job["cache"],
        "EDGEFUSE_DATA_DIR": job["cache"],
        "EDGEFUSE_TUNE": "0",
    }
    os.dup2(os.open(Path(job["cache"], "errors"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    torch.manual_seed(job["seed"])
    data = Data(**vars(communities(6000, 300_000, 0.6, 32, 16, job["seed"])))
    model = models.build(("gcn", "sage", "gat")[job["seed"] % 3], data.x, 32, 16, False)

    def loss(data: Any) -> torch.Tensor:
        return functional.cross_entropy(model(data.x, data.edge_index), data.y) + (
            math.nan if step == job["nan"] else 0
        )

    options = {"mesh": "3x1", "drills": job["drills"], "on_event": lambda event: pipe.send(("event", event))}
    with shard(data, model, torch.optim.Adam(model.parameters(), lr=0.01), **options) as sharded:
        for step in sharded.steps(job["steps"]):
            pipe.send(("loss", (step, sharded.step(loss))))
    pipe.send(("done", None))


def _ration(pid: int, done: threading.Event) -> None:
    with contextlib.suppress(ProcessLookupError):
        while not done.wait(0.002):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.012)
            os.kill(pid, signal.SIGCONT)


def run(fault: str | None, seed: int, steps: int = _STEPS) -> dict[str, Any]:
    """The losses, the events, and when the fault began."""
    draw = random.Random(f"{fault} {seed}")
    case = FAULTS[fault] if fault else Case("", "")
    victim, peer = draw.sample(range(_WORKERS), 2)
    at = draw.randrange(5, 15)
    place = f"link={victim}-{peer}" if case.is_link else f"worker={victim}"
    job = {"seed": seed, "steps": steps, "nan": at if case.fault == Fault.NAN else -1}
    job["drills"] = [f"{case.drill} {place} step={at} seed={seed}"] if case.drill else []
    found: dict[str, Any] = {"losses": {}, "events": {}, "began": None, "at": at}
    found["ranks"] = [] if job["nan"] >= 0 else sorted([victim, peer][: 1 + case.is_link])
    with (
        namespaces.hosts(_WORKERS) as hosts,
        tempfile.TemporaryDirectory() as job["cache"],
        contextlib.ExitStack() as cleanup,
    ):
        pipes, workers = [], []
        done = threading.Event()
        for rank in range(_WORKERS):
            ours, theirs = _CONTEXT.Pipe(False)
            workers.append(_CONTEXT.Process(target=_train, args=(hosts, rank, job, theirs)))
            workers[-1].start()
            cleanup.callback(workers[-1].kill)
            pipes.append(ours)
            theirs.close()
        cleanup.callback(done.set)
        strike = {
            "SIGKILL": lambda: os.kill(workers[victim].pid, signal.SIGKILL),
            "SIGSTOP": lambda: os.kill(workers[victim].pid, signal.SIGSTOP),
            "stopped 85% of the time": threading.Thread(
                target=_ration, args=(workers[victim].pid, done)
            ).start,
            "link dropped by nftables": lambda: hosts.cut(victim, peer),
            "link at 10 Mbit/s by tc": lambda: hosts.throttle(victim, peer, "10mbit"),
        }
        while pipes and not done.is_set() and (ready := multiprocessing.connection.wait(pipes, 90)):
            for pipe in ready:
                try:
                    kind, content = pipe.recv()
                except EOFError:
                    pipes.remove(pipe)
                    continue
                if kind == "done":
                    done.set()
                elif kind == "event":
                    found["events"].setdefault(content["id"], content)
                else:
                    found["losses"][content[0]] = content[1]
                    if content[0] == at - 1 and found["began"] is None:
                        strike.get(fault or "", lambda: None)()
                        found["began"] = time.time()
        if not done.is_set():
            print(Path(job["cache"], "errors").read_text()[-3000:])
    return found | {"events": list(found["events"].values())}


def judged(fault: str, found: dict[str, Any], clean: dict[int, float]) -> dict[str, Any]:
    """It is right only if the first fault that the job names is, and it blames nothing else for good."""
    name, verdict = FAULTS[fault].fault, FAULTS[fault].verdict
    faults = [each for each in found["events"] if each["kind"] == "fault"]
    faults = [each for each in faults if each["action"] != "none" or each["verdict"] == "model"]
    first = faults[0] if faults else {}
    blamed = {tuple(each["ranks"]) for each in faults if each["verdict"] == "permanent"}
    resumed = [
        each["time"]
        for each in found["events"]
        if each["kind"] == "resumed" and each["time"] >= first.get("time", 0)
    ]
    gaps = [
        abs(found["losses"].get(step, math.inf) - loss)
        for step, loss in clean.items()
        if name != "NaN" or step != found["at"]
    ]
    return {
        "detected": bool(faults),
        "classified": (first.get("fault"), first.get("verdict")) == (name, verdict),
        "located": first.get("ranks") == found["ranks"] and blamed <= {tuple(found["ranks"])},
        "seconds": resumed[0] - found["began"] if resumed else math.inf,
        "gap": max(math.inf if math.isnan(gap) else gap for gap in gaps),
        "named": [
            (each["step"], each["fault"], each["ranks"], each["verdict"], each["evidence"]) for each in faults
        ],
    }


def _spin() -> None:
    while True:
        pass


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--faults", nargs="*", default=list(FAULTS), choices=list(FAULTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--quiet-steps", type=int, default=2000, help="with no fault, beside a process that hogs a core"
    )
    options = parser.parse_args()
    cases = []
    _CONTEXT.set_forkserver_preload(
        ["benchmarks.models", "edgefuse.distributed", "edgefuse.pyg.installation"]
    )
    clean = [run(None, seed)["losses"] for seed in range(options.seeds if options.faults else 0)]
    results.print_heading(
        "Fault",
        "Right verdict",
        "Detected",
        "Classified",
        "Located",
        "Seconds to recover",
        "Largest gap in a loss",
    )
    for fault in options.faults:
        runs = [judged(fault, run(fault, seed), losses) for seed, losses in enumerate(clean)]
        cases.append({"fault": fault, "runs": runs})
        counts = (
            f"{sum(each[key] for each in runs)} of {len(runs)}"
            for key in ("detected", "classified", "located")
        )
        seconds = [each["seconds"] for each in runs]
        times = f"{statistics.median(seconds):.1f} (at most {max(seconds):.1f})"
        results.print_row(
            fault, ", ".join(FAULTS[fault][:2]), *counts, times, f"{max(each['gap'] for each in runs):.0e}"
        )
        results.save(options.json, cases)
    if options.quiet_steps:
        hog = _CONTEXT.Process(target=_spin, daemon=True)
        hog.start()
        found = run(None, 0, options.quiet_steps)
        hog.kill()
        faults = [f"{each['fault']}: {each['action']}" for each in found["events"] if each["kind"] == "fault"]
        print(f"\n{len(found['losses'])} steps beside a hog: {', '.join(faults) or 'no events'}")


if __name__ == "__main__":
    main()
