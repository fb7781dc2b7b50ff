"""Simulated hosts in network namespaces, each with an address and a veth link to every other. It needs root."""

import contextlib
import ctypes
import itertools
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

_NETWORK_NAMESPACE = 0x40000000


def _run(command: str, text: str | None = None) -> None:
    subprocess.run(command.split(), check=True, input=text, text=True, capture_output=True)


@dataclass(frozen=True)
class Hosts:
    names: list[str]

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def prefix(self, host: int) -> list[str]:
        return ["ip", "netns", "exec", self.names[host]]

    def enter(self, host: int) -> None:
        with open(f"/run/netns/{self.names[host]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NETWORK_NAMESPACE):
                raise OSError(ctypes.get_errno(), "setns")

    def cut(self, host: int, peer: int) -> None:
        """Silently drops the packets that `host` gets from `peer`."""
        rule = f"table inet cut{peer} {{ chain in {{ type filter hook input priority 0; iifname to{peer} drop; }}; }}"
        _run(f"ip netns exec {self.names[host]} nft -f -", rule)

    def throttle(self, host: int, peer: int, rate: str) -> None:
        _run(
            f"tc -n {self.names[host]} qdisc replace dev to{peer} root tbf rate {rate} burst 32kb latency 400ms"
        )

    def unplug(self, host: int) -> None:
        for peer in set(range(len(self.names))) - {host}:
            _run(f"tc -n {self.names[host]} qdisc replace dev to{peer} root pfifo limit 0")


@contextlib.contextmanager
def hosts(count: int) -> Iterator[Hosts]:
    made = Hosts([f"edgefuse-{os.getpid()}-{host}" for host in range(count)])
    with contextlib.ExitStack() as cleanup:
        for host, name in enumerate(made.names):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} address add {made.address(host)}/32 dev lo")
        for one, other in itertools.combinations(range(count), 2):
            _run(
                f"ip -n {made.names[one]} link add to{other} type veth peer name to{one} netns {made.names[other]}"
            )
        for host, peer in itertools.permutations(range(count), 2):
            _run(f"ip -n {made.names[host]} link set to{peer} up")
            _run(
                f"ip -n {made.names[host]} route add {made.address(peer)} dev to{peer} src {made.address(host)}"
            )
        yield made
