"""`edgefuse run --supervise`: a process between torchrun and a worker.

When one worker dies, torchrun's agent ends the others on its node. The supervisor hides the death from the agent.
"""

import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from edgefuse.core.subprocesses import Child

_MAX_STOPPED_SECONDS = 10


def supervise(arguments: list[str]) -> int:
    """Returns the exit code. That of a killed worker is 0 if another worker on this node went on to finish."""
    forwarded: list[int] = []
    with Child(["-P", "-m", "edgefuse", *arguments], pipes=False) as worker:

        def forward(number: int, _: object) -> None:
            forwarded.append(number)
            worker.send_signal(number)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        agent = psutil.Process(os.getppid())
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE") or Path(tempfile.mkdtemp(), "0", "none")
        folder = Path(error_file).parents[1]  # torchrun's folder for this attempt on this node
        folder.mkdir(parents=True, exist_ok=True)
        _wait_unless_stuck(worker, folder)
    code = worker.wait()
    (folder / f"edgefuse-{os.environ.get('LOCAL_RANK', '0')}.{'ended' if code else 'finished'}").touch()
    while code < 0 and not forwarded and agent.is_running():
        outcomes = [path.suffix for path in folder.glob("edgefuse-*")]
        if ".finished" in outcomes:
            return 0
        if len(outcomes) >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
            break
        time.sleep(0.5)
    return code if code >= 0 else 128 - code


def _wait_unless_stuck(worker: Child, folder: Path) -> None:
    """A worker that stays stopped after another has finished would keep the agent waiting for ever."""
    process = psutil.Process(worker.pid)
    stopped_seconds = 0
    while stopped_seconds < _MAX_STOPPED_SECONDS and not worker.exits_within(1):
        is_stuck = process.status() == psutil.STATUS_STOPPED and any(folder.glob("edgefuse-*.finished"))
        stopped_seconds = stopped_seconds + 1 if is_stuck else 0
