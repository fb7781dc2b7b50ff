"""The results of recent calls. `ProcessGroup` replays them to the script of a worker that missed them."""

from collections import OrderedDict
from typing import Any

from torch import Tensor

from edgefuse.core.formats import Format
from edgefuse.distributed import errors, state
from edgefuse.distributed.comm.messages import as_payload

_MAX_BYTES = 64 << 20
_FORMAT = Format("edgefuse result")

Entry = float | Tensor | None  # a loss, the bytes of any other outcome, or None for one that cannot travel


class History:
    def __init__(self) -> None:
        self._entries = OrderedDict[int, Entry]()
        self._bytes = 0

    def add(self, call: int, outcome: dict[str, Any]) -> None:
        """`outcome` holds a "result" or an "error"."""
        entry = outcome.get("result")
        if type(entry) is not float:
            try:
                entry = as_payload(state.encoded(outcome, _FORMAT)) if _keeps_its_types(outcome) else None
            except TypeError:
                entry = None
        self.put(call, entry)

    def put(self, call: int, entry: Entry) -> None:
        self._entries[call] = entry
        self._bytes += _size(entry)
        while self._bytes > _MAX_BYTES and len(self._entries) > 1:
            self._bytes -= _size(self._entries.popitem(last=False)[1])

    def keep_from(self, call: int) -> None:
        while self._entries and next(iter(self._entries)) < call:
            self._bytes -= _size(self._entries.popitem(last=False)[1])

    def between(self, first: int, end: int) -> list[Entry] | None:
        entries = [self._entries.get(call) for call in range(first, end)]
        return None if first > end or any(entry is None for entry in entries) else entries

    def replay(self, call: int) -> Any:
        """Returns the call's result, or raises its error."""
        entry = self._entries[call]
        if not isinstance(entry, Tensor):
            return entry
        outcome = state.decoded(entry, _FORMAT)
        if "error" in outcome:
            raise errors.rebuilt(*outcome["error"])
        return outcome["result"]


def _size(entry: Entry) -> int:
    return 100 + (len(entry) if isinstance(entry, Tensor) else 0)


def _keeps_its_types(value: object) -> bool:
    """A named tuple, say, would come back as a plain one."""
    if not isinstance(value, list | tuple | dict):
        return True
    items = value.values() if isinstance(value, dict) else value
    return type(value) in (list, tuple, dict) and all(map(_keeps_its_types, items))
