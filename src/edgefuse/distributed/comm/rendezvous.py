"""How workers find each other at the start of `shard` or of a health check.

The launcher's store serves only this, since it dies with its host.
"""

import contextlib
import functools
import ipaddress
import itertools
import json
import os
import socket
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from edgefuse.core import compat
from edgefuse.core.launch import LOOPBACK, Launch
from edgefuse.distributed import errors
from edgefuse.machine.collectives import listening_store

_START_TIMEOUT = timedelta(hours=1)  # for the others to start, and for the first to partition the graph
_MAX_VALUE_BYTES = 4 << 20  # a store refuses much more
_rendezvous_numbers = itertools.count()


@dataclass(frozen=True)
class Worker:
    """`number` is its rank at launch. It and `name` stay whoever else leaves. The name also outlasts the job."""

    number: int
    name: str
    address: str
    link_port: int = 0
    store_port: int = 0  # of its own store, through which a process group forms when it is the first member
    greeting: bytes = b""  # with which it opens a link, and which no worker of another job has


def _script_has_opened(port: int) -> bool:
    """As `init_process_group` does."""
    own = compat.own_tcp_connections()
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in own)


def _launchers_store(launch: Launch) -> dist.Store:
    address = launch.master_address
    port = launch.master_port
    is_open = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or _script_has_opened(port)
    if launch.is_one_machine and not is_open:
        address = LOOPBACK
    if is_open or launch.rank > 0:
        return dist.TCPStore(address, port, timeout=_START_TIMEOUT, wait_for_workers=False)
    try:
        if launch.is_one_machine:
            return listening_store(LOOPBACK, port, _START_TIMEOUT)
        return dist.TCPStore(
            address, port, is_master=True, timeout=_START_TIMEOUT, wait_for_workers=False, multi_tenant=True
        )
    except (OSError, dist.DistNetworkError) as error:
        raise OSError(
            f"the workers cannot meet at port {port}: {error}; set MASTER_PORT to a free one"
        ) from None


def _exchange(store: dist.Store, launch: Launch, topic: str, own: Any) -> list[Any]:
    """Every worker's value, by rank."""
    store.set(f"{topic}/{launch.rank}", json.dumps(own))
    return [json.loads(store.get(f"{topic}/{rank}")) for rank in range(launch.workers)]


@functools.cache
def _contact(launch: Launch) -> tuple[dist.Store, str]:
    """The store for every rendezvous of this process, and the address on which it takes links."""
    store: dist.Store = dist.PrefixStore(f"edgefuse/{launch.name}", _launchers_store(launch))
    if launch.is_one_machine:
        return store, LOOPBACK
    address = _own_address(launch.master_address)
    machines = _exchange(store, launch, "machine", [socket.gethostname(), address])
    if all(each == machines[0] for each in machines):
        return _moved_to_loopback(store, launch), LOOPBACK
    remote = [other for _, other in machines if not ipaddress.ip_address(other).is_loopback]
    if remote and address not in remote:  # Debian resolves a machine's own name to a loopback address
        address = _own_address(remote[0])
    return store, address


def _moved_to_loopback(store: dist.Store, launch: Launch) -> dist.Store:
    """For workers that turn out to share a machine. The old store closes once the first worker drops it."""
    own = listening_store(LOOPBACK, 0, _START_TIMEOUT) if launch.rank == 0 else None
    port = _exchange(store, launch, "port", own.port if own else None)[0]
    moved = own or dist.TCPStore(LOOPBACK, port, timeout=_START_TIMEOUT, wait_for_workers=False)
    _exchange(moved, launch, "moved", None)
    return moved


def _own_address(peer: str) -> str:
    """That of the interface which gloo was told to use, or else of the one that leads to `peer`."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        addresses = psutil.net_if_addrs().get(name, ())
        found = [each.address for each in addresses if each.family == socket.AF_INET]
        if not found:
            raise ValueError(f"GLOO_SOCKET_IFNAME is {name!r}, but no such interface has an IPv4 address")
        return found[0]
    family, kind, _, _, target = min(socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which only looks up the route
        return str(probe.getsockname()[0])


class Rendezvous:
    """The start of one job. Without a launcher it has a single worker."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.count = launch.workers
        self.number = launch.rank
        self.job_id = uuid.uuid4().hex  # the same on all workers of this job, and on no other
        if self.count == 1:
            self.workers = [Worker(0, f"{socket.gethostname()}:0", "")]
            return
        store, address = _contact(launch)
        self._store = dist.PrefixStore(str(next(_rendezvous_numbers)), store)
        self._own_store = listening_store(address, 0, _START_TIMEOUT)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        weakref.finalize(self, self.listener.close).atexit = False
        own = [socket.gethostname(), address, self.listener.getsockname()[1], self._own_store.port]
        places = _exchange(self._store, launch, "worker", own)
        self.job_id = _exchange(self._store, launch, "job id", self.job_id)[0]
        self.workers = []
        for number, (host, address, link_port, store_port) in enumerate(places):
            if any(other[0] == host and other[1] != address for other in places):
                host = address
            earlier = sum(other[1] == address for other in places[:number])
            greeting = f"{self.job_id} {number:08}".encode()
            self.workers.append(Worker(number, f"{host}:{earlier}", address, link_port, store_port, greeting))

    def on_all(self, action: Callable[[], object]) -> None:
        """If `action` fails on any worker, all raise its error. A rendezvous allows one such call."""
        if self.count == 1:
            action()
            return
        failure = None
        try:
            action()
        except Exception as error:
            failure = errors.described(error)
        failures = _exchange(self._store, self._launch, "failure", failure)
        for worker, each in zip(self.workers, failures, strict=True):
            if each:
                with contextlib.suppress(dist.DistError):  # the store's host may be the first to exit
                    self.close()
                raise errors.rebuilt(each[0], f"on {worker.name}: {each[1]}")

    def from_first(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What the first worker makes, however long that takes."""
        if self.count == 1:
            return make()
        if self.number == 0:
            try:
                value = make()
            except Exception as error:
                self._store.set(name, json.dumps(f"{self.workers[0].name} failed: {error}"))
                raise
            for start in range(0, len(value), _MAX_VALUE_BYTES):
                self._store.set(f"{name}/{start}", value[start : start + _MAX_VALUE_BYTES])  # type: ignore[arg-type]
            self._store.set(name, json.dumps(len(value)))
            return value
        size = json.loads(self._store.get(name))
        if isinstance(size, str):
            raise RuntimeError(size)
        return b"".join(self._store.get(f"{name}/{start}") for start in range(0, size, _MAX_VALUE_BYTES))

    def close(self) -> None:
        """Returns once nobody needs the launcher's store any more."""
        if self.count > 1:
            self._store.set(f"done/{self.number}", "")
            self._store.wait([f"done/{number}" for number in range(self.count)])
