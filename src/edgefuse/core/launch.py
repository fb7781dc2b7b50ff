"""What the launcher's environment variables say about this worker. It knows torchrun and Slurm's srun."""

import os
import re
import sys
import warnings
import zlib
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_THIS_MACHINE = ("localhost", LOOPBACK, "::1")
_SLURM_PORTS = range(20000, 30000)  # below those that Linux hands out at random


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    workers: int = 1
    master_address: str = LOOPBACK
    master_port: int = 0
    is_one_machine: bool = True  # False also where the variables do not say
    name: str = ""  # keeps apart the jobs, or the restarts of one, that meet at the same port


def is_launched() -> bool:
    """Whether a launcher started this process as a worker, so that a command should start none of its own."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() or _is_srun_task()


def current() -> Launch:
    """Raises ValueError if the variables are incomplete or contradict each other."""
    launch = _from_srun() if _is_srun_task() else _from_torchrun()
    if not 0 <= launch.rank < launch.workers:
        raise ValueError(f"this worker's rank is {launch.rank}, but the job has {launch.workers} workers")
    return launch


def announce(launch: Launch) -> None:
    """Prints that srun's tasks form one job, and warns of processes that were started together but train alone."""
    if _is_srun_task() and launch.rank == 0:
        sys.stderr.write(
            f"edgefuse: srun's {launch.workers} tasks form one job; set WORLD_SIZE=1 if each should train alone\n"
        )
    if launch.workers == 1 and "WORLD_SIZE" not in os.environ and _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        problem = "each process of mpirun trains alone; set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
    elif "GROUP_WORLD_SIZE" in os.environ and _srun_tasks() > _number("GROUP_WORLD_SIZE"):
        problem = (
            f"srun started {_srun_tasks()} copies of torchrun that do not form one job; "
            "give torchrun --nnodes, --node-rank and --master-addr, or leave it out"
        )
    else:
        return
    warnings.warn(f"edgefuse: {problem}", RuntimeWarning, stacklevel=3)


def _srun_tasks() -> int:
    """SLURM_NTASKS is no guide: a batch script has it too, and runs only once."""
    return _number("SLURM_STEP_NUM_TASKS", 1)


def _is_srun_task() -> bool:
    """Torchrun's variables come first, since srun often starts one torchrun on each node."""
    is_ranked = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    return _srun_tasks() > 1 and not is_ranked and os.environ.get("WORLD_SIZE") != "1"


def _from_torchrun() -> Launch:
    workers = _number("WORLD_SIZE", 1)
    if workers == 1:
        return Launch()
    address = _text("MASTER_ADDR")
    if "LOCAL_WORLD_SIZE" in os.environ:
        is_one_machine = _number("LOCAL_WORLD_SIZE") == workers
    else:
        is_one_machine = address in _THIS_MACHINE
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Launch(_number("RANK"), workers, address, _number("MASTER_PORT"), is_one_machine, restart)


def _from_srun() -> Launch:
    tasks = _srun_tasks()
    if _number("WORLD_SIZE", tasks) != tasks:
        raise ValueError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but srun started {tasks} tasks; unset WORLD_SIZE"
        )
    address = os.environ.get("MASTER_ADDR") or first_host(_text("SLURM_STEP_NODELIST"))
    nodes = _number("SLURM_STEP_NUM_NODES", 0)
    is_one_machine = nodes == 1 if nodes else address in _THIS_MACHINE
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    port = _number("MASTER_PORT", _SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)])
    return Launch(_number("SLURM_PROCID"), tasks, address, port, is_one_machine, step)


def first_host(nodes: str) -> str:
    """The first of a list in Slurm's notation: "gpu[07-09,12],login" gives "gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _text(variable: str) -> str:
    if not os.environ.get(variable):
        raise ValueError(
            f"this is one of several workers, but {variable} is not set; start them with torchrun or srun, "
            "or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )
    return os.environ[variable]


def _number(variable: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(variable):
        return default
    text = _text(variable)
    if not text.strip().isdecimal():
        raise ValueError(f"{variable} must be a whole number, but is {text!r}")
    return int(text)
