"""What fixed and dynamic plans share: each can be saved and pickled."""

import os
from pathlib import Path
from typing import Any

from edgefuse.core import files
from edgefuse.frozen import file
from edgefuse.frozen.steps import StepGraph


class Saved:
    _graph: StepGraph

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, which holds the weights and any fixed graph. It is replaced whole or not at all."""
        files.replace(Path(path), file.to_bytes(self._graph), durable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        from edgefuse.frozen.plan import _from_bytes

        return _from_bytes, (file.to_bytes(self._graph), "the pickled plan")
