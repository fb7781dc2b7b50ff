"""Starts child processes, and always ends and reaps them. No other module imports `subprocess`.

The commands, the probe, the fault drills and `regress` call it. A child talks to its parent in lines of JSON.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import psutil

from edgefuse.core.launch import LOOPBACK

Message = dict[str, Any]
_POLL_SECONDS = 0.2


def run(command: Sequence[str], env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, and captures its output. Raises OSError."""
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)


class Child(subprocess.Popen[bytes]):
    """A Python process, which is killed and reaped at the end of the `with` block. Starting it raises OSError.

    With `pipes`, the parent holds its stdin and stdout. With `own_session`, its descendants are killed with it.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        *,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pipes: bool = True,
        stderr: IO[Any] | None = None,
        own_session: bool = False,
    ) -> None:
        pipe = subprocess.PIPE if pipes else None
        super().__init__(
            [python, *arguments],
            stdin=pipe,
            stdout=pipe,
            stderr=stderr,
            env=env,
            cwd=cwd,
            start_new_session=own_session,
        )
        self._own_session = own_session
        self.output = cast(IO[bytes], self.stdout)

    def write(self, data: bytes) -> None:
        assert self.stdin
        self.stdin.write(data)
        self.stdin.flush()

    def messages(self) -> Iterator[Message]:
        """The JSON objects on its stdout. Other lines, such as an interpreter's banner, are skipped."""
        for line in self.output:
            try:
                message = json.loads(line)
            except ValueError:
                continue
            if isinstance(message, dict):
                yield message

    def listen(self, on_message: Callable[[Message], None], on_exit: Callable[[int], None]) -> None:
        """Reads its messages on a thread, which then owns the pipe and closes it."""

        def read() -> None:
            with self.output:
                for message in self.messages():
                    on_message(message)
            on_exit(self.wait())

        self.stdout = None
        threading.Thread(target=read, daemon=True).start()

    def exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    def close(self) -> None:
        """Closes its pipes and waits for it. This is the way to end a child that must not be killed."""
        for pipe in filter(None, (self.stdin, self.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        self.wait()

    def kill(self) -> None:
        if self._own_session:
            _kill_process_tree(self.pid)
        super().kill()
        self.close()

    def __exit__(self, *_: object) -> None:
        self.kill()


def _kill_process_tree(root: int) -> None:
    pids = [root]
    with contextlib.suppress(psutil.Error):
        pids += [child.pid for child in psutil.Process(root).children(recursive=True)]
    for pid in pids:  # a process group also holds the orphans, which are nobody's children
        for kill in (getattr(os, "killpg", os.kill), os.kill):
            with contextlib.suppress(OSError):
                kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


@dataclass(frozen=True)
class WorkerEvent:
    """One field beside the rank is set. A worker's first event has its `pid`, and its last has its `exit_code`."""

    rank: int
    pid: int | None = None
    epoch: int | None = None
    result: Any = None
    error: str | None = None
    exit_code: int | None = None

    @property
    def failure(self) -> str | None:
        return f"worker {self.rank} ended with code {self.exit_code}" if self.exit_code else self.error


@contextlib.contextmanager
def local_workers(
    module: str,
    job: Message,
    count: int,
    env: Mapping[str, str],
    stderr: IO[Any] | None = None,
    on_idle: Callable[[], None] = lambda: None,
) -> Iterator[Iterator[WorkerEvent]]:
    """Starts `count` workers with torchrun's variables, on loopback, and gives their events until all have exited.

    Each runs `module`, which calls `serve`. Unlike under torchrun, the others go on when one dies.
    """
    arrived: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()

    def start(rank: int) -> None:
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        worker = Child(job_arguments(module, job), env={**env, **rendezvous, **ranks}, stderr=stderr)
        cleanup.enter_context(worker)
        arrived.put(WorkerEvent(rank, pid=worker.pid))
        worker.listen(
            lambda sent: arrived.put(WorkerEvent(rank, None, *map(sent.get, ("epoch", "result", "error")))),
            lambda code: arrived.put(WorkerEvent(rank, exit_code=code)),
        )

    def events() -> Iterator[WorkerEvent]:
        running = count
        while running:
            try:
                event = arrived.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                on_idle()
                continue
            running -= event.exit_code is not None
            yield event

    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server((LOOPBACK, 0)))
        port = listener.getsockname()[1]
        rendezvous = {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        for rank in range(count):
            start(rank)
        from torch.distributed import TCPStore  # imported late, while the workers import it too

        _store = TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        yield events()


def job_arguments(module: str, job: Message) -> list[str]:
    """The interpreter's arguments for a module that calls `serve`."""
    return ["-P", "-m", module, json.dumps(job)]


def serve(work: Callable[[Message, Callable[..., None]], Any], exits_with_parent: bool = True) -> None:
    """The main function of a child. It calls `work(job, send)`, and sends the parent the result or the error."""
    to_parent = sys.stdout

    def send(**message: Any) -> None:
        to_parent.write(json.dumps(message) + "\n")
        to_parent.flush()

    def exit_when_stdin_closes() -> None:
        os.read(0, 1)
        os._exit(1)

    if exits_with_parent:
        threading.Thread(target=exit_when_stdin_closes, daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            send(result=work(json.loads(sys.argv[1]), send))
    except KeyboardInterrupt:
        pass
    except Exception as error:  # the parent shows it as one line
        send(error=f"{type(error).__name__}: {error}")
