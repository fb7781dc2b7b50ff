"""What `Job.predict` returns, and the bandwidth that it takes."""

import re
from dataclasses import dataclass

from edgefuse.core.units import as_bytes, as_time, count_of


@dataclass(frozen=True)
class Candidate:
    mesh: str  # graph parts x feature slices
    seconds: float  # of a step
    network_seconds: float  # of those
    memory_bytes: float  # of the fullest worker
    sent_bytes: float  # by all workers together, in each step

    @property
    def slices(self) -> int:
        return int(self.mesh.partition("x")[2])


@dataclass(frozen=True)
class Prediction:
    """Worked out from a model, and not measured. The fastest candidate comes first."""

    workers: int
    bandwidth: float  # bytes a second, out of one worker
    latency: float
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        subject = count_of(self.workers, "worker")
        if self.workers > 1:
            subject += f" on links of {self.bandwidth * 8 / 1e9:.3g} Gbit/s and {as_time(self.latency)}"
        rows = [["mesh", "step", "of it network", "memory a worker", "sent in all"]]
        for each in self.candidates:
            times = map(as_time, (each.seconds, each.network_seconds))
            rows.append([each.mesh, *times, as_bytes(each.memory_bytes), as_bytes(round(each.sent_bytes))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n  ".join([f"Predicted for {subject}, not measured:", *table])


def parse_bandwidth(bandwidth: object) -> float:
    """Bytes a second, from text such as "25Gbit/s" or "1.2GB/s". A bare number could mean either."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kKMGT]?)(bit/s|b/s|bps|bit|B/s)\s*", str(bandwidth))
    if not match or not float(match[1]):
        raise ValueError(f'bandwidth must be text such as "25Gbit/s" or "500MB/s", but is {bandwidth!r}')
    return float(match[1]) * 1000 ** " KMGT".index(match[2].upper() or " ") / (1 if match[3] == "B/s" else 8)
