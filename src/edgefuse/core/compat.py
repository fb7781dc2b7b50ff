"""What differs between the supported releases of torch, llvmlite and psutil.

`import edgefuse` reads this, perhaps before the program has imported torch, so they are imported only in functions.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from edgefuse.core.imports import during_import
from edgefuse.core.overrides import override

F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[..., Any], Callable[..., Any]]  # pack, then unpack


@functools.cache
def _release(package: str) -> tuple[int, ...]:
    """Such as (2, 7)."""
    module = sys.modules.get(package)
    version = module.__version__ if module else importlib.metadata.version(package)
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def hand_on_scripted_overloads(swaps: dict[Any, Any]) -> None:
    """From each function to the one that takes its place. TorchScript compiles them only for the first one."""
    compiled = getattr(sys.modules.get("torch.jit._state"), "_jit_function_overload_caching", {})
    compiled.update({new: compiled[old] for old, new in swaps.items() if old in compiled})


def let_pyg_import_without_torchscript() -> None:
    """Torch 2.16 has no `torch.jit.script`, and PyG up to 2.8.1 calls it on two dataclasses as it is imported."""
    during_import("torch_geometric.nn.pool", _script_as_identity)


@contextlib.contextmanager
def _script_as_identity() -> Iterator[None]:
    from torch import jit

    with contextlib.ExitStack() as undo:
        if not hasattr(jit, "script"):
            override(undo, jit, "script", lambda definition: definition)
        yield


def huge_pages_skip_small_tensors() -> bool:
    """Earlier releases align every tensor to a page once THP_MEM_ALLOC_ENABLE is set, however small it is."""
    return _release("torch") >= (2, 8)


def safe_globals_take_aliases() -> bool:
    """Whether `add_safe_globals` takes pairs of a class and the name that files know it by."""
    return _release("torch") >= (2, 6)


def softshrink_keeps_nan() -> bool:
    """Earlier releases turn it into 0."""
    return _release("torch") >= (2, 6)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`.

    Torch 2.5 stores the result in a global named after the function's code, which would replace the function itself.
    """
    from torch import compiler

    function.__code__ = function.__code__.replace(co_name=f"result_of_{function.__name__}")
    return compiler.assume_constant_result(function)


def exporting_test() -> Callable[[], bool]:
    """`torch.compiler.is_exporting`, which came in torch 2.7. That release traces it as always true."""
    from torch import compiler

    # Untraced, only `torch.export` counts as compiling.
    untraced = compiler.is_exporting if _release("torch") >= (2, 7) else compiler.is_compiling

    @constant_when_compiled
    def is_exporting() -> bool:
        return untraced()

    return is_exporting


def without_compiling() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly within it. `set_stance` came in torch 2.6."""
    import torch

    if _release("torch") >= (2, 6):
        return torch.compiler.set_stance("force_eager")
    return importlib.import_module("torch._dynamo.config").patch(disable=True)


def store_options_for_own_socket() -> dict[str, Any]:
    """In old releases, only the TCPStore without libuv takes a socket that is listening already."""
    return {} if _release("torch") >= (2, 9) else {"use_libuv": False}


def compiler_traces_fast_paths() -> bool:
    """Before 2.8, Dynamo breaks its graph inside them, and then fails in code that must not be traced."""
    return _release("torch") >= (2, 8)


def saved_tensor_hooks_tracker() -> Callable[[bool], SavedTensorHooks | None] | None:
    """Before 2.8, torch does not tell which saved-tensor hooks are in effect. This notes each pair as it is entered."""
    if _release("torch") >= (2, 8):
        return None
    from torch.autograd.graph import saved_tensors_hooks

    enter = saved_tensors_hooks.__enter__
    leave = saved_tensors_hooks.__exit__
    this_thread = threading.local()

    def entered() -> list[Any]:
        return vars(this_thread).setdefault("entered", [])

    @functools.wraps(enter)
    def tracking_enter(self: Any) -> None:
        enter(self)
        entered().append(self)

    @functools.wraps(leave)
    def tracking_exit(self: Any, *exception: Any) -> None:
        if entered():  # empty for hooks that were entered before this was installed
            entered().pop()
        leave(self, *exception)

    def innermost(_ignores_tracing: bool) -> SavedTensorHooks | None:
        return (entered()[-1].pack_hook, entered()[-1].unpack_hook) if entered() else unidentified_hooks()

    saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = tracking_enter, tracking_exit  # type: ignore[method-assign]
    return innermost


def _unidentified(tensor: Any) -> Any:
    raise AssertionError("this only marks hooks that cannot be identified")


UNIDENTIFIED_HOOKS: SavedTensorHooks = (_unidentified, _unidentified)


def unidentified_hooks() -> SavedTensorHooks | None:
    """UNIDENTIFIED_HOOKS if any hooks are in effect, which shows in torch's refusal to disable them."""
    from torch.autograd.graph import disable_saved_tensors_hooks

    try:
        with disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return UNIDENTIFIED_HOOKS


def storage_use_counter() -> Callable[[int], int] | None:
    """Counts the holders of the storage at an address. Up to torch 2.8, a build without CUDA may have no call for it.

    In those releases a storage starts with its virtual table, and a count of 32 bits follows.
    """
    if _release("torch") > (2, 8):
        return None
    return lambda address: ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def own_tcp_connections() -> list[Any]:
    """The method was renamed in psutil 6."""
    import psutil

    process = psutil.Process()
    return process.net_connections("tcp") if _release("psutil") >= (6, 0) else process.connections("tcp")


def llvm_context(binding: Any) -> Any:
    """A context in which pointers are opaque. Llvmlite 0.44 has only a global switch for that, which breaks numba."""
    if _release("llvmlite") >= (0, 45):
        return binding.create_context()
    return binding.context.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True))


def add_sroa_pass(binding: Any, passes: Any, module: Any) -> None:
    """Llvmlite 0.44 has this pass only in its legacy manager, so there it runs at once."""
    if _release("llvmlite") >= (0, 45):
        passes.add_sroa_pass()
    else:
        legacy = binding.create_module_pass_manager()
        legacy.add_sroa_pass()
        legacy.run(module)
