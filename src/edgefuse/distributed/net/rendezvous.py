"""Who the workers are and where they listen. The launcher's store serves only this, since it dies with its host."""

import functools
import itertools
import json
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

PATIENCE = timedelta(hours=1)  # for the others to start, and for the first to partition the graph
_LARGEST_VALUE = 4 << 20  # a store refuses much more
_meetings = itertools.count()


@dataclass(frozen=True)
class Worker:
    """`number` and `name` last for the whole job, whoever else leaves. The name also outlasts the job."""

    number: int
    name: str
    address: str
    port: int  # of its own store, through which others link to it


@functools.cache
def _launchers_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    return dist.PrefixStore(f"edgefuse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def _own_address() -> str:
    """That of the interface which gloo was told to use, or else of the one that leads to the first node."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        found = [
            each.address for each in psutil.net_if_addrs().get(name, ()) if each.family == socket.AF_INET
        ]
        if not found:
            raise ValueError(f"GLOO_SOCKET_IFNAME is {name!r}, but no such interface has an IPv4 address")
        return found[0]
    targets = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(targets)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which only looks up the route
        return str(probe.getsockname()[0])


class Meeting:
    """The start of one job. Without a launcher it has a single worker."""

    def __init__(self) -> None:
        self.count, self.number = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
        self.listener: dist.Store | None = None
        if self.count == 1:
            self.number, self.workers = 0, [Worker(0, f"{socket.gethostname()}:0", "", 0)]
            return
        self._store = dist.PrefixStore(str(next(_meetings)), _launchers_store())
        address = _own_address()
        with socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ) as own:
            port = own.getsockname()[1]
            self.listener = dist.TCPStore(
                address, port, is_master=True, wait_for_workers=False, master_listen_fd=own.detach()
            )
        self._store.set(f"worker/{self.number}", json.dumps([socket.gethostname(), address, port]))
        places = [json.loads(self._store.get(f"worker/{number}")) for number in range(self.count)]
        self.workers = []
        for number, (host, address, port) in enumerate(places):
            if any(other[0] == host and other[1] != address for other in places):
                host = address
            earlier = sum(other[1] == address for other in places[:number])
            self.workers.append(Worker(number, f"{host}:{earlier}", address, port))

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
            for start in range(0, len(value), _LARGEST_VALUE):
                self._store.set(f"{name}/{start}", value[start : start + _LARGEST_VALUE])  # type: ignore[arg-type]
            self._store.set(name, json.dumps(len(value)))
            return value
        size = json.loads(self._store.get(name))
        if isinstance(size, str):
            raise RuntimeError(size)
        return b"".join(self._store.get(f"{name}/{start}") for start in range(0, size, _LARGEST_VALUE))

    def close(self) -> None:
        """Returns once nobody needs the launcher's store any more."""
        if self.count > 1:
            self._store.set(f"done/{self.number}", "")
            self._store.wait([f"done/{number}" for number in range(self.count)])
