"""The results of recent calls. `ProcessGroup` replays them to the script of a worker that missed them."""

from collections import OrderedDict
from typing import Any

from edgefuse.core.formats import Format
from edgefuse.distributed import state

_MAX_BYTES = 64 << 20
_FORMAT = Format("edgefuse result")


class History:
    """An entry is a float, a packed result, or None for one that cannot travel."""

    def __init__(self) -> None:
        self._entries = OrderedDict[int, float | str | None]()
        self._bytes = 0

    def add(self, call: int, outcome: dict[str, Any]) -> None:
        """`outcome` holds a "result" or an "error"."""
        entry = outcome.get("result")
        if type(entry) is not float:
            try:
                entry = (
                    state.encoded(outcome, _FORMAT).decode("latin-1") if _keeps_its_types(outcome) else None
                )
            except TypeError:
                entry = None
        self.put(call, entry)

    def put(self, call: int, entry: float | str | None) -> None:
        self._entries[call] = entry
        self._bytes += _size(entry)
        while self._bytes > _MAX_BYTES and len(self._entries) > 1:
            self._bytes -= _size(self._entries.popitem(last=False)[1])

    def keep_from(self, call: int) -> None:
        while self._entries and next(iter(self._entries)) < call:
            self._bytes -= _size(self._entries.popitem(last=False)[1])

    def between(self, first: int, end: int) -> list[float | str] | None:
        entries = [self._entries.get(call) for call in range(first, end)]
        return None if None in entries or first > end else entries  # type: ignore[return-value]

    def outcome(self, call: int) -> dict[str, Any]:
        entry = self._entries[call]
        return (
            state.decoded(entry.encode("latin-1"), _FORMAT) if isinstance(entry, str) else {"result": entry}
        )


def _size(entry: float | str | None) -> int:
    return 100 + (len(entry) if isinstance(entry, str) else 0)


def _keeps_its_types(value: object) -> bool:
    """A named tuple, say, would come back as a plain one."""
    if not isinstance(value, list | tuple | dict):
        return True
    items = value.values() if isinstance(value, dict) else value
    return type(value) in (list, tuple, dict) and all(map(_keeps_its_types, items))
