"""Workers on this machine, over loopback. Unlike torchrun, it lets the rest go on when one dies."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from typing import IO, Any

from edgefuse.cli.launching import huge_page_setting
from edgefuse.core import limits

Event = dict[str, Any]


def events_of(
    module: str, job: dict[str, Any], count: int, threads: int | None = None
) -> Generator[tuple[int, Event], None, None]:
    """Runs `python -m module JOB` so many times, and yields each worker's events. Its last is {"exit": code}.

    Closing the iterator ends the workers.
    """
    arrived: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = listener.getsockname()[1]
        environment = {"OMP_NUM_THREADS": str(max(1, limits.logical_cores() // count))} | dict(os.environ)
        environment |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        environment |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": ""}
        environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        environment = huge_page_setting() | environment
        for rank in range(count):
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(job)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                text=True,
            )
            cleanup.callback(_end, worker)
            arrived.put((rank, {"pid": worker.pid}))
            threading.Thread(target=_listen, args=(rank, worker, arrived), daemon=True).start()
        from torch.distributed import TCPStore

        _store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        while count:
            rank, event = arrived.get()
            count -= "exit" in event
            yield rank, event


def _listen(
    rank: int, worker: "subprocess.Popen[str]", arrived: "queue.SimpleQueue[tuple[int, Event]]"
) -> None:
    assert worker.stdout is not None
    with worker.stdout as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                arrived.put((rank, json.loads(line)))
    arrived.put((rank, {"exit": worker.wait()}))


def _end(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    worker.wait()
    assert worker.stdin is not None
    worker.stdin.close()


def serve(work: Callable[[dict[str, Any], Callable[..., None]], Any], watches_parent: bool = True) -> None:
    """A worker's `main`: it calls `work(job, send)`, and sends the result or the error."""
    events: IO[str] = sys.stdout

    def send(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    if watches_parent:
        threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            send(result=work(json.loads(sys.argv[1]), send))
    except KeyboardInterrupt:
        pass
    except Exception as error:  # the parent shows it as one line
        send(error=f"{type(error).__name__}: {error}")
