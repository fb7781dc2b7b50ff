"""The ways to a tensor's values that bypass the dispatcher, and so the recorder."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from edgefuse.core.trees import tensors_in
from edgefuse.frontend.originals import original

_METHODS = (
    *("numpy", "tolist", "data_ptr", "apply_", "map_", "__array__", "__dlpack__", "__reduce_ex__"),
    *("__float__", "__int__", "__bool__", "__complex__"),
)
_READ_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__")


class Escapes(TorchFunctionMode):
    def __init__(self, on_read: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = original(func)
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _METHODS:
            self._on_read(name, args[0])
        elif name in _READ_LISTS:
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            for element in tensors_in(lists):
                self._on_read(name, element)
        return func(*args, **kwargs)
