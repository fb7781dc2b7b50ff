"""Runs a function on several workers, as a launcher would. They are forked from a process that has done the imports."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import time
import traceback
from pathlib import Path

import pytest

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["edgefuse", "tests.distributed.warm"])


def _start_server():
    with pytest.MonkeyPatch.context() as patch:  # the server does not inherit sys.path
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        multiprocessing.forkserver.ensure_running()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _work(environment, result, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    try:
        result.send((True, function(*arguments)))
    except BaseException:
        result.send((False, traceback.format_exc()))


def like_torchrun(rank, count, port):
    return {"RANK": str(rank), "WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def exit_code_of(function, *arguments):
    """For a process that a signal may end."""
    _start_server()
    _, result = pipe = CONTEXT.Pipe(False)
    process = CONTEXT.Process(target=_work, args=(dict(os.environ), result, function, arguments))
    process.start()
    try:
        process.join(240)
        return process.exitcode
    finally:
        process.kill()
        for end in pipe:
            end.close()


def on_workers(count, function, *arguments, seconds=240, lost=(), launcher=like_torchrun):
    """Each worker's result, which must be plain data. Those in `lost` need not finish, and give None."""
    _start_server()
    port = free_port()
    pipes, running, results = [CONTEXT.Pipe(False) for _ in range(count)], [], [None] * count
    try:
        for rank, (_, result) in enumerate(pipes):
            environment = os.environ | launcher(rank, count, port) | {"EDGEFUSE_TUNE": "0"}
            running.append(CONTEXT.Process(target=_work, args=(environment, result, function, arguments)))
            running[-1].start()
            result.close()
        waiting, deadline = (
            {pipes[rank][0]: rank for rank in range(count) if rank not in lost},
            time.time() + seconds,
        )
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.time())
            assert ready, f"workers {list(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                succeeded, results[rank] = pipe.recv()
                if not succeeded:
                    pytest.fail(f"worker {rank}:\n{results[rank]}", pytrace=False)
        return results
    finally:
        for process in running:
            process.kill()
            process.join()


def on_one_worker(function, *arguments):
    """For a reference with the workers' bits. This process may have used torch.compile, and then rounds otherwise."""
    return on_workers(1, function, *arguments)[0]
