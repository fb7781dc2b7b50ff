"""The launch parameters of a Triton kernel, which the tuner chooses. Every schedule gives the same bits."""

from dataclasses import dataclass

from edgefuse.ir.program import BITS, WORD_BITS, Task

MAX_SUMMED_FEATURES = 4096  # a sum over features must lie in one block
_MAX_PANEL_FEATURES = 256


@dataclass(frozen=True)
class Schedule:
    block: int  # rows, or edges that keep their values, in one Triton program
    panel: int  # features of them, over all heads
    warps: int
    unroll: int  # edges of each row whose loads are in flight together

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())


def power_of_two(minimum: int) -> int:
    return 1 << max(minimum - 1, 0).bit_length()


def panel_shape(task: Task, panel: int = _MAX_PANEL_FEATURES) -> tuple[int, int]:
    """The heads, and the features of each, that one Triton program holds. Each is a power of two."""
    width = power_of_two(task.width if task.program.wide or task.program.sums_features else 1)
    if task.result == BITS:  # each word has one writer
        panel = max(panel, WORD_BITS)
    features = width if task.program.sums_features else min(width, power_of_two(panel))
    return max(1, min(power_of_two(task.head_count), power_of_two(panel) // features)), features
