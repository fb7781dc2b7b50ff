"""The loop parameters of a CPU kernel, which the tuner chooses. Every schedule gives the same bits."""

from dataclasses import dataclass

LARGEST_TILE = 1 << 16  # so that a column within a tile takes 16 bits


@dataclass(frozen=True)
class Schedule:
    panel: int  # features summed in one pass over the edges, held in registers
    tile: int  # sources visited in one pass, so that they stay in cache; 0 for all
    pack: int  # 1 to copy each panel of a tile into aligned scratch first
    prefetch: int  # how many edges ahead to request a source's row; 0 for none
    order: int = 0  # 1 to visit rows by community and length
    rows: int = 1  # summed side by side, to hide the latency of one narrow row's additions
    stream: int = 0  # 1 to write the result with non-temporal stores, which bypass the caches
    batch: int = 1  # edges whose scores, dot products and exps share a vector

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())
