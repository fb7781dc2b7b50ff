"""What the check and the processes that run the script tell each other. It imports no torch."""

from __future__ import annotations

import enum
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


class Side(enum.StrEnum):
    STOCK = "stock"  # which stores its tensors, for the other two to compare theirs with
    PATCHED = "patched"
    NUDGED = "nudged"  # stock, with each weight moved in its last digits: it shows what rounding can do


class Kind(enum.StrEnum):
    LOSS = "loss"
    GRADIENT = "gradient"
    UPDATE = "update"  # what an optimiser adds to a parameter
    OUTPUT = "output"  # of a model
    VALUE = "value"  # of a variable or a layer
    VALUE_GRADIENT = "value's gradient"


@dataclass(frozen=True)
class Job:
    script: str
    arguments: list[str]
    folder: str  # in which each run has a folder, by its name
    steps: int
    static_graphs: bool = False
    name: str = Side.STOCK
    side: str = Side.STOCK
    stock_name: str = Side.STOCK  # of the run to compare with
    lends_extensions: bool = False  # whether stock gets our stand-ins for what is not installed
    traced_step: int = 0  # in which every layer and line is compared
    traces_gradients: bool = False

    @property
    def own_folder(self) -> Path:
        return Path(self.folder, self.name)

    @property
    def stock_folder(self) -> Path:
        return Path(self.folder, self.stock_name)


@dataclass
class Observation:
    """One tensor of a run. A step ends with its backward pass, so an update belongs to the next."""

    kind: str
    name: str
    step: int
    occurrence: int = 0
    layer: str | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    layout: str = ""  # what must match exactly: the dtype, the shape, and where it is not finite
    number: float | None = None  # if it has one element
    error: float | None = None  # its distance from stock's, relative to the norm of that

    @property
    def key(self) -> str:
        return f"{self.step} {self.kind} {self.name} {self.occurrence}"


@dataclass
class Run:
    observations: list[Observation] = field(default_factory=list)
    steps: int = 0  # backward passes
    calls: int = 0  # of models
    seconds: list[float] = field(default_factory=list)  # of each step, or else of each call
    first_calls: int = 0  # so many of those calls come first, and are each the first of its model
    peak_memory_bytes: int = 0  # above what was resident at the first call of a model
    process_memory_bytes: int = 0
    has_low_precision: bool = False
    imported_pyg: bool = False
    was_stopped: bool = False  # by the check, before the script's end
    kept_files: int = 0  # that a data set wrote
    failure: str = ""
    last_output: list[str] = field(default_factory=list)
    report: dict[str, Any] | None = None
    report_text: str = ""

    def save(self, folder: Path) -> None:
        (folder / "run.json").write_text(json.dumps(asdict(self)), "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Run:
        fields = json.loads((folder / "run.json").read_text("utf-8"))
        return cls(**fields | {"observations": [Observation(**each) for each in fields["observations"]]})
