"""Stands between torchrun and a worker, so that the agent does not end the node's other workers when this one dies."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_STOPPED_SECONDS = 10


def supervise(arguments: list[str]) -> int:
    """The exit code. That of a killed worker is 0 if another one on this node went on to finish."""
    worker, stops = subprocess.Popen([sys.executable, "-P", "-m", "edgefuse", *arguments]), list[int]()

    def pass_on(number: int, _: object) -> None:
        stops.append(number)
        worker.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    agent = psutil.Process(os.getppid())
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE") or Path(tempfile.mkdtemp(), "0", "none")).parents[
        1
    ]
    folder.mkdir(parents=True, exist_ok=True)  # torchrun's own, for this attempt on this node
    code, others = _wait(worker, folder), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    (folder / f"edgefuse-{os.environ.get('LOCAL_RANK', '0')}.{'ended' if code else 'finished'}").touch()
    while code < 0 and not stops and agent.is_running():
        ends = [path.suffix for path in folder.glob("edgefuse-*")]
        if ".finished" in ends or len(ends) >= others:
            return 0 if ".finished" in ends else 128 - code
        time.sleep(0.5)
    return code if code >= 0 else 128 - code


def _wait(worker: "subprocess.Popen[bytes]", folder: Path) -> int:
    """A worker that stays stopped after another has finished would keep the agent waiting for ever."""
    stopped, process = 0, psutil.Process(worker.pid)
    while stopped < _STOPPED_SECONDS:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return worker.wait(1)
        is_stuck = process.status() == psutil.STATUS_STOPPED and any(folder.glob("edgefuse-*.finished"))
        stopped = stopped + 1 if is_stuck else 0
    worker.kill()
    return worker.wait()
