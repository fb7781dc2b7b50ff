"""Turns the ids in a text file into the numbers of nodes."""

import array
import re
from dataclasses import dataclass, field

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.fields import whole_number
from edgefuse.graph.files.source import Contents

_MIN_ROWS_WITH_TEXT_IDS = 3  # with fewer among whole numbers, they are probably mistakes
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]+")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Edges:
    ends: np.ndarray  # [2, edges]: the file's own ids, or places in `names`
    weights: np.ndarray | None = None
    names: np.ndarray | None = None  # the ids in order, if they are text

    def numbered(self, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids in order, and the place of each of `ends` among them."""
        if ends.size and 0 <= ends.min() <= ends.max() < 4 * ends.size:
            present = np.zeros(ends.max() + 1, bool)
            present[ends] = True
            ids = np.flatnonzero(present)
            numbers = (np.cumsum(present) - 1)[ends]
        else:
            ids, numbers = np.unique(ends, return_inverse=True)
        return ids if self.names is None else self.names[ids], numbers.reshape(ends.shape)

    def contents(self, bipartite: bool, kept: np.ndarray | slice = slice(None)) -> Contents:
        """An edge that is not `kept` only makes its source a node."""
        if not bipartite:
            ids, numbers = self.numbered(self.ends)
            return Contents(numbers[0, kept], numbers[1, kept], (len(ids), len(ids)), self.weights, ids)
        (source_ids, sources), (target_ids, targets) = map(self.numbered, (self.ends[0], self.ends[1, kept]))
        sizes = (len(source_ids), len(target_ids))
        return Contents(sources[kept], targets, sizes, self.weights, (source_ids, target_ids))


@dataclass
class Collector:
    """Gathers edges whose ids are still text, with the line of each."""

    seen: dict[str, int] = field(default_factory=dict)
    ends: array.array = field(default_factory=lambda: array.array("q"))
    lines: array.array = field(default_factory=lambda: array.array("q"))

    def add(self, line: int, source: str, target: str) -> None:
        self.ends.append(self.seen.setdefault(source, len(self.seen)))
        self.ends.append(self.seen.setdefault(target, len(self.seen)))
        self.lines.append(line)

    def _line_of(self, pairs: np.ndarray, name: int) -> int:
        return self.lines[np.argmax((pairs == name).any(0))]

    def edges(self, text_ids: bool) -> Edges:
        """The ids are whole numbers if all of them can be, unless `text_ids`."""
        pairs = np.frombuffer(self.ends, np.int64).reshape(-1, 2).T
        names = list(self.seen)
        for at, name in enumerate(names):
            if "\n" in name or _UNDECODED.search(name):
                raise GraphError(f"line {self._line_of(pairs, at)}: {_fault_of(name)}")
        numbers = list(map(whole_number, names))
        is_text = np.array([number is None for number in numbers])
        text_rows = np.flatnonzero(is_text[pairs].any(0))
        if 0 < len(text_rows) < min(_MIN_ROWS_WITH_TEXT_IDS, len(self.lines) / 2) and not text_ids:
            text_id = next(names[at] for at in pairs[:, text_rows[0]] if is_text[at])
            raise GraphError(
                f"line {self.lines[text_rows[0]]} has the id {text_id!r} among whole numbers; "
                "remove it, or pass text_ids=True"
            )
        rounded = next((at for at, n in enumerate(names) if is_text[at] and _ROUNDED.fullmatch(n)), None)
        if rounded is not None and not text_ids:
            raise GraphError(
                f"line {self._line_of(pairs, rounded)} has the id {names[rounded]!r}, which a spreadsheet may have "
                "rounded; save the ids with all their digits, or pass text_ids=True"
            )
        if not (len(text_rows) or text_ids):
            return Edges(np.array(numbers, np.int64)[pairs])
        order = sorted(range(len(names)), key=names.__getitem__)
        return Edges(np.argsort(order)[pairs], names=np.array([names[at] for at in order], object))


def _fault_of(name: str) -> str:
    if "\n" in name:
        return "a quote is left open"
    shown = _UNDECODED.sub("?", name)
    return (
        f"the id {shown!r} has bytes of another encoding; save the file as UTF-8, or name its encoding, "
        "such as encoding='cp1252' for a Western Windows"
    )
